"""`memory export` and `memory import`."""

from saved_decisions import current, remember
from support import User


def test_export_then_import_loses_nothing(user, server):
    remember(server, "Use A", type="convention")
    remember(server, "To be forgotten")
    remember(server, "Two lines 😀\n\n- a bullet\n## a heading\n<!-- {} -->\n    indented", type="pattern")
    remember(server, "Use B", replaces=1)
    remember(server, "Use A", replaces=4)
    server.call("ctx_remember", forget=2)
    user.cli("memory", "export", "decisions.md")
    exported = (user.project / "decisions.md").read_text()

    other = User(user.folder, "empty home")
    user.write("saved.md", exported.replace("\n", "\r\n").encode("utf-16"))
    assert "Imported 4" in other.cli("memory", "import", "saved.md")
    assert other.cli("memory", "export") == exported
    assert other.cli("memory", "list") == user.cli("memory", "list")
    assert "Imported 0" in other.cli("memory", "import", "decisions.md")

    user.write("decisions.md", exported.replace("Two lines", "Three lines") + "- Added by a teammate\n")
    assert "Imported 2" in other.cli("memory", "import", "decisions.md")
    assert "replaced by #6] Two lines" in other.cli("memory", "list")


def test_a_bullet_under_no_heading_is_refused(user):
    assert "line 1 is not under" in user.cli("memory", "import", "-", stdin="- stray", code=1)


def test_what_is_forgotten_stays_so_through_exports(user):
    other = User(user.folder, "other")
    user.cli("memory", "add", "Use A")
    user.cli("memory", "add", "Use B", "--replaces", "1")
    user.cli("memory", "add", "Deploy on Mondays")
    user.cli("memory", "export", "DECISIONS.md")
    assert "- [replaced] Use A" in (user.project / "DECISIONS.md").read_text()
    assert "Mondays" in other.started("startup")
    stale = other.cli("memory", "export")
    user.cli("memory", "forget", "3")
    other.cli("memory", "import", "-", stdin=user.cli("memory", "export"))
    user.cli("memory", "import", "-", stdin=stale)
    assert current(user) == current(other) == ["Use B"]
