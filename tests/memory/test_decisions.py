"""Saving, replacing, forgetting and recalling a decision."""

import pytest
from saved_decisions import remember
from support import UNTHROTTLED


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
        ("Wir verwenden Redis für den Cache", "Wir verwenden Redis nicht für den Cache", False),
        ("We use Redis for the session cache here", "We stopped using Redis for the session cache here", False),
        ("Use moment for dates in the frontend code", "Using moment for dates in the frontend code is banned", False),
        ("Compare values with == in the template code", "Compare values with === in the template code", False),
        ("不要使用制表符", "要使用制表符", False),
        ("The frontend calls the gateway", "The gateway calls the frontend", False),
        ("Kafka feeds the orders service", "Kafka feeds the orders and billing service", False),
        ("Run the linter before each commit to main", "Run the linter after each commit to main", False),
    ],
)
def test_only_a_rewording_counts_as_a_duplicate(first, second, same, server):
    remember(server, first)
    reply = remember(server, second)
    assert reply.startswith("Not stored twice: it matches #1" if same else "Remembered #2")


def test_replacing_keeps_history(user, server):
    remember(server, "Use library Alpha", type="constraint", reason="it is small")
    assert "#1 is now history" in remember(server, "Use library Beta", replaces="#1")
    start = user.started("startup")
    assert "Beta" in start
    assert "Alpha" not in start
    assert "replaced by #2] Use library Alpha Reason: it is small" in server.call("ctx_recall", query="library")
    assert "already replaced" in remember(server, "Use Gamma", replaces=1, error=True)


def test_forgetting_deletes(user, server):
    remember(server, "Use library Alpha", type="constraint", reason="it is small")
    remember(server, "Use library Beta", replaces="#1")
    user.started("startup")
    server.call("ctx_remember", forget=2)
    server.call("ctx_remember", forget=1)
    assert b"library" not in user.stored_bytes()
    assert "no decision #1" in server.call("ctx_remember", forget=1, error=True)


def test_forgetting_a_replacement_leaves_history_as_history(server):
    remember(server, "Use A")
    remember(server, "Use B", replaces=1)
    server.call("ctx_remember", forget=2)
    assert ", replaced] Use A" in server.call("ctx_recall", query="use")


def test_masking_in_a_decision_is_told(server):
    assert "was masked: “Log in with DB_PASSWORD=[masked]”" in remember(server, "Log in with DB_PASSWORD=Zq8vLm2xPw")


def test_a_type_is_guessed(server):
    assert "(constraint)" in remember(server, "Never commit generated files")


def test_a_type_is_changed_by_saving_again_or_by_an_import(user, server):
    remember(server, "Never commit generated files")
    assert "(pattern)" in user.cli("memory", "add", "--type", "pattern", "Indent with tabs")
    assert "#2 [convention" in remember(server, "Indent with tabs", type="convention")
    exported = user.cli("memory", "export")
    for text in exported.replace("tabs", "spaces"), exported, exported.replace("## convention", "## architecture"):
        assert "Imported 1" in user.cli("memory", "import", "-", stdin=text)
    recalled = server.call("ctx_recall")
    assert "architecture" in recalled
    assert "tabs" in recalled
    assert "spaces" not in recalled


@pytest.fixture(scope="module")
def crowded(new_user):
    """A user with 40 constraints and one other decision, and that user's server."""
    user = new_user()
    server = user.serve(**UNTHROTTLED)
    for n in range(40):
        remember(server, f"Rule {n} holds for module m{n}, since it was measured twice", type="constraint")
    remember(server, "Queues carry the events", type="architecture")
    return user, server


@pytest.mark.parametrize(
    ("arguments", "opening"),
    [
        ({}, "10 of 41 decisions:\n#41"),
        ({"type": "constraint", "limit": 99}, "40 of 40"),
        ({"query": "queue"}, "1 of 1"),
    ],
    ids=["the latest", "by type", "by a word"],
)
def test_recall_chooses(arguments, opening, crowded):
    _, server = crowded
    assert server.call("ctx_recall", **arguments).startswith(opening)


def test_the_list_at_the_start_keeps_its_budget_and_counts_the_rest(crowded):
    user, _ = crowded
    start = user.started("startup")
    assert len(start.encode()) <= 2000
    assert "Rule 39 " in start
    assert f"{40 - start.count('constraint: ')} more constraint" in start
