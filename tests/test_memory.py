"""Decisions, and the facts that start them."""

import json

import pytest
from support import User


def remember(server, content, **arguments):
    return server.call("ctx_remember", content=content, **arguments)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("Always use pnpm to install packages here", "always use pnpm to install the packages here.", True),
        ("Run the linter before each commit", "Always run the linter before each commit please", True),
        ("Always squash commits before merging to main", "Never squash commits before merging to main", False),
        ("The request timeout for the API is 30 seconds", "The request timeout for the API is 60 seconds", False),
        ("We use PostgreSQL for the main orders database", "We use MySQL for the main orders database", False),
        ("Prefer tabs over spaces in all source files", "Prefer spaces over tabs in all source files", False),
        ("Workers can write to the primary database", "Workers can't write to the primary database", False),
        ("The frontend calls the gateway", "The gateway calls the frontend", False),
        ("Kafka feeds the orders service", "Kafka feeds the orders and billing service", False),
        ("Run the linter before each commit to main", "Run the linter after each commit to main", False),
    ],
)
def test_duplicates(first, second, same, server):
    remember(server, first)
    reply = remember(server, second)
    assert reply.startswith("Not stored twice: it matches #1" if same else "Remembered #2")


def test_replacing_keeps_history_and_forgetting_deletes(user, server):
    remember(server, "Use library Alpha", type="constraint", reason="it is small")
    assert "#1 is now history" in remember(server, "Use library Beta", replaces="#1")
    assert "Beta" in (start := user.started("startup")) and "Alpha" not in start
    assert "replaced by #2] Use library Alpha Reason: it is small" in server.call("ctx_recall", query="library")
    assert "already replaced" in remember(server, "Use Gamma", replaces=1, error=True)
    for number in 2, 1:
        server.call("ctx_remember", forget=number)
    assert b"library" not in user.stored_bytes()
    assert "no decision #1" in server.call("ctx_remember", forget=1, error=True)


def test_recall_and_the_budget_at_start(user, server):
    for n in range(40):
        remember(server, f"Rule {n} holds for module m{n}, since it was measured twice", type="constraint")
    remember(server, "Queues carry the events", type="architecture")
    assert server.call("ctx_recall").startswith("10 of 41 decisions:\n#41")
    assert server.call("ctx_recall", type="constraint", limit=99).startswith("25 of 40")
    assert server.call("ctx_recall", query="queue").startswith("1 of 1")
    start = user.started("startup")
    assert len(start.encode()) <= 2000 and "Queues" not in start
    assert f"{40 - start.count('- #')} more constraint, 1 architecture" in start


def test_only_a_prompt_that_asks_why_brings_decisions(user, server):
    remember(server, "We chose SQLite because it needs no server")
    remember(server, "Queues carry the events")

    def added(prompt):
        return user.claude("UserPromptSubmit", prompt=prompt).get("additionalContext", "")

    assert "no server" in added("Why do we use sqlite?") and "Queues" not in added("Why do we use sqlite?")
    assert "Queues" in added("What was decided so far?")
    assert added("Add an index to the SQLite table") == added("Why is the sky blue?") == ""


def test_the_offer_comes_once_a_project(user):
    assert "ctx_bootstrap" in user.started("startup") and user.started("startup", "s2") == ""


def test_worktrees_share_and_namesakes_do_not(user):
    user.make_repository()
    user.git("worktree", "add", "-q", tree := user.folder / "tree")
    user.cli("memory", "add", "Saved in a worktree", cwd=tree)
    user.git("worktree", "remove", tree)
    assert "Saved in a worktree" in user.cli("memory", "list")
    (namesake := user.folder / "other/project").mkdir(parents=True)
    user.make_repository(namesake)
    assert "No decisions" in user.cli("memory", "list", cwd=namesake)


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
    assert other.cli("memory", "export") == exported and other.cli("memory", "list") == user.cli("memory", "list")
    assert "Imported 0" in other.cli("memory", "import", "decisions.md")
    user.write("decisions.md", exported.replace("Two lines", "Three lines") + "- Added by a teammate\n")
    assert "Imported 2" in other.cli("memory", "import", "decisions.md")
    assert "replaced by #6] Two lines" in other.cli("memory", "list")
    assert "line 1 is not under" in other.cli("memory", "import", "-", stdin="- stray", code=1)


def test_contexers_file_and_tool_names(user, server):
    entry = {
        "id": "a-1",
        "type": "decision",
        "subtype": "constraint",
        "session_id": "old",
        "timestamp": "2026-01-05T12:00:00+00:00",
    }
    entries = [{**entry, "content": "Never log tokens"}, {**entry, "type": "task", "content": "Fix the bug"}]
    assert "Imported 1" in user.cli("memory", "import", user.write("old.json", {"entries": entries}))
    assert "#1 [constraint, 2026-01-05] Never log tokens" in server.call("get_context", entry_type="constraint")
    assert "(pattern)" in server.call(
        "update_context", content="Handlers are thin", subtype="pattern", repo_path=str(user.project)
    )
    assert "Handlers" in server.call("get_context_for_prompt", prompt="why are handlers thin?")
    server.call("capture_context", description="Port the exporter")
    assert "Port the exporter" in server.search("exporter") and "Port" not in server.call("get_context")
    assert server.call("bootstrap_context") == server.call("ctx_bootstrap")
    assert "get_context" not in json.dumps(server.request("tools/list"))


def test_bootstrap_states_facts_with_evidence_and_stores_nothing(user, server):
    user.write(
        "package.json", {"name": "shop", "scripts": {"test": "vitest"}, "dependencies": {"jpg": "1", "express": "5"}}
    )
    user.write("pyproject.toml", '[project]\nname = "tool"\ndependencies = ["flask-cors", "Django>=5"]')
    user.write(
        "go.mod",
        "module x/y\n\ngo 1.22\n\nrequire (\n\tgithub.com/jackc/pgx/v5 v5.1.0\n\tx/gin v1.0.0 // indirect\n)\n",
    )
    user.write("Cargo.toml", "[package")
    user.write(".github/workflows/ci.yml", "")
    reply = server.call("ctx_bootstrap")
    for fact in (
        "Lists express (web framework)",
        "`vitest` [package.json]",
        "Lists django",
        "Needs Go 1.22 [go.mod]",
        "Lists pgx",
        "Could not be read",
        "GitHub Actions",
    ):
        assert fact in reply
    assert not any(f"Lists {name} " in reply for name in ("pg", "flask", "gin")) and "No decisions" in server.call(
        "ctx_recall"
    )


def test_types_can_be_guessed_and_changed(user, server):
    assert "(constraint)" in remember(server, "Never commit generated files")
    assert "(pattern)" in user.cli("memory", "add", "--type", "pattern", "Indent with tabs")
    assert "#2 [convention" in remember(server, "Indent with tabs", type="convention")
    exported = user.cli("memory", "export")
    for text in exported.replace("tabs", "spaces"), exported, exported.replace("## convention", "## architecture"):
        assert "Imported 1" in user.cli("memory", "import", "-", stdin=text)
    assert "architecture" in (current := server.call("ctx_recall")) and "tabs" in current and "spaces" not in current


def test_forgetting_a_replacement_leaves_history_as_history(server):
    remember(server, "Use A")
    remember(server, "Use B", replaces=1)
    server.call("ctx_remember", forget=2)
    assert ", replaced] Use A" in server.call("ctx_recall", query="use")
