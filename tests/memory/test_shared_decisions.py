"""DECISIONS.md, through which a team shares decisions: merged by git and edited by hand."""

import re

import pytest
from saved_decisions import current
from support import User


@pytest.fixture
def shared(user):
    """The path of a committed DECISIONS.md with three decisions."""
    path = user.project / "DECISIONS.md"
    user.make_repository()
    for text in "Use tabs", "Queues carry the events", "Deploy on Mondays":
        user.cli("memory", "add", text)
    assert not path.exists()
    user.cli("memory", "share")
    user.git("add", ".")
    user.git("commit", "-qm", "Share")
    return path


@pytest.fixture
def mate(user, shared):
    """A teammate, with another home and a clone of the project."""
    mate = User(user.folder / "mate")
    mate.git("clone", "-q", user.project, ".")
    return mate


def test_two_clones_add_replace_and_forget_on_branches_and_agree(user, mate):
    assert "(from DECISIONS.md): Use tabs" in mate.started("startup")
    assert mate.git("status", "--porcelain") == ""
    mate.git("switch", "-qc", "side")
    mate.cli("memory", "add", "Invoices are immutable")
    mate.cli("memory", "forget", re.search(r"#(\d+).*Mondays", mate.cli("memory"))[1])
    user.cli("memory", "add", "Prices include VAT")
    user.cli("memory", "add", "Indent with spaces", "--replaces", "1")
    for person in user, mate:
        person.git("commit", "-qam", "Decide")
    user.git("pull", "-q", "--no-rebase", mate.project, "side")
    mate.git("pull", "-q", "--no-rebase", user.project, "main")
    agreed = ["Indent with spaces", "Invoices are immutable", "Prices include VAT", "Queues carry the events"]
    assert current(user) == agreed
    assert current(mate) == agreed
    assert "Mondays" not in user.cli("memory")
    assert user.git("status", "--porcelain") == ""
    assert mate.git("status", "--porcelain") == ""


def test_an_edit_beside_an_addition_survives_a_merge(user, mate):
    mate.write("DECISIONS.md", (mate.project / "DECISIONS.md").read_text().replace("Mondays", "Tuesdays"))
    user.cli("memory", "add", "Prices include VAT")
    for person in user, mate:
        person.git("commit", "-qam", "Decide")
    user.git("pull", "-q", "--no-rebase", mate.project, "main")
    assert current(user) == ["Deploy on Tuesdays", "Prices include VAT", "Queues carry the events", "Use tabs"]


def test_a_change_on_a_branch_without_the_file_waits_for_it(user, shared):
    user.git("switch", "-qc", "old", "HEAD~")
    user.cli("memory", "add", "Indent with spaces", "--replaces", "1")
    user.git("switch", "-q", "main")
    before = shared.read_text()
    assert "Use tabs" not in current(user)
    assert "Indent with spaces" in user.started("startup")
    assert shared.read_text() == before  # neither a list nor a hook writes to it
    user.cli("memory", "add", "Wrap at 100")
    assert "Indent with spaces" in shared.read_text()
    assert "Imported 0" in user.cli("memory", "import", "DECISIONS.md")


def test_the_file_is_edited_by_hand_and_left_alone_when_damaged(user, mate, shared):
    odd = "~~Two lines~~ & &lt; <br>\n<!-- 2026-01-01 -->"
    user.cli("memory", "add", odd)
    edited = shared.read_text().replace("Use tabs", "Use wide tabs")
    edited += "\nA remark.\n\n* Written by hand,\n  at length\n"
    shared.write_bytes(b"\xef\xbb\xbf" + edited.replace("\n", "\r\n").encode())
    listed = user.cli("memory")
    assert "replaced] Use tabs" in listed
    assert "] Use wide tabs" in listed
    assert "hand,\nat length" in listed
    mate.write("DECISIONS.md", edited)
    assert f"] {odd}\n" in mate.cli("memory")

    damaged = edited + "<<<<<<< HEAD\n- Ours\n=======\n- Theirs\n>>>>>>> side\n"
    shared.write_text(damaged)
    assert "conflict marker" in user.cli("memory", "add", "Made meanwhile")
    assert shared.read_text() == damaged

    shared.write_text(edited)
    user.cli("memory", "share")
    assert "Made meanwhile" in current(user)
    assert "Made meanwhile" in shared.read_text()
    assert "A remark." in shared.read_text()


def test_markdown_as_people_write_it(user, shared):
    more = "\n## Constraints:\n\n1. Numbered and\nwrapped\n- ~~Old~~ (dropped)\n"
    more += "\n<!--\n- Hidden\n-->\n```\n- name: x\n```\n"
    before = current(user)
    shared.write_text(shared.read_text() + more)
    assert set(current(user)) - set(before) == {"Numbered and"}
    assert "Numbered and\nwrapped" in user.cli("memory", "--type", "constraint")


@pytest.mark.parametrize(
    "heading", ["## Don't", "## Open questions", "## Anti-patterns", "## pattern\n### Avoid", "# Never"]
)
def test_a_bullet_comes_with_a_heading_that_changes_its_sense(heading, user, shared):
    shared.write_text(shared.read_text() + f"\n{heading}\n\n- Force-push to main\n")
    wanted = heading.rpartition("# ")[2] + ": Force-push to main"
    assert wanted in user.started("startup")
    user.cli("memory", "add", "Retry with backoff", "--type", "pattern")
    assert {wanted, "Retry with backoff"} <= set(current(user))


def test_bullets_edited_by_hand_are_read_as_written(user, shared):
    user.cli("memory", "forget", "2")
    text = re.sub(r"(Mondays <!--.*-->)", r"\1\n  except on holidays", shared.read_text())
    text += "\n## Conventions\n\n### Releases\n\n- Steps:\n\n  1. Tag it\n- ~~Python 3.9~~ Python 3.12 at least\n"
    text += "- Queues carry the events\n\n## Rejected ideas\n\n### Stores\n\n- Move to MongoDB\n"
    text += "\n## Deprecated APIs\n\n- Never call v1\n- ~~Use Redis~~ no longer true\n"
    shared.write_text(text)
    listed = user.cli("memory")
    assert "replaced] Deprecated APIs: Use Redis" in listed
    assert "] Deploy on Mondays\nexcept on holidays" in listed
    assert "replaced] Move to MongoDB" in listed
    assert "Steps:\n\n1. Tag it" in user.cli("memory", "--type", "convention")
    in_force = current(user)
    assert "Deprecated APIs: Never call v1" in in_force
    assert "Releases: Queues carry the events" in in_force
    assert "Releases: ~~Python 3.9~~ Python 3.12 at least" in in_force


def test_a_file_in_another_encoding_is_not_rewritten(user, shared):
    data = shared.read_bytes() + "\n- Не удаляйте логи\n".encode("cp1251")
    shared.write_bytes(data)
    assert "not saved as UTF-8" in user.cli("memory", "add", "Keep logs for a year")
    assert shared.read_bytes() == data


def test_a_file_of_that_name_that_is_not_ours_stays(user):
    path = user.write("DECISIONS.md", text := "# Ours\n\nWe took up context-mode in May.\n- We meet on Mondays\n")
    user.cli("memory", "add", "Use tabs")
    assert "another file" in user.cli("memory", "share", code=1)
    assert current(user) == ["Use tabs"]
    assert "by hand" in user.cli("memory", "export", "DECISIONS.md", code=1)
    assert path.read_text() == text
