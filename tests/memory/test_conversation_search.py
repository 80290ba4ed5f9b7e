"""Searching conversations: their archives, and the events that are read from those."""

import re

import pytest
from agents import Agent, agent_with_some_work, archive, searched, source_file
from hook_events import say
from support import ROOT, UNTHROTTLED, User, eventually


@pytest.fixture
def agent(user):
    return agent_with_some_work(user)


def test_a_hit_says_when_it_was_and_who_spoke(user, agent):
    for query, who in ("parquet", "the user"), ("rounds half", "the agent"), ("quota_limit", "a call of Bash"):
        title, line = searched(user, query).split("\n")[:2]
        assert re.fullmatch(rf'\[source="conversation:s1" lines \d+-\d+ · \d{{4}}-\d\d-\d\d \d\d:\d\d · {who}\]', title)
        assert line in user.cli("read", "conversation:s1", line.partition(":")[0])


def test_subagents_are_archived_and_other_projects_are_not(user, agent):
    Agent(user, "helper").write("user", "Count the walruses")
    elsewhere = User(user.folder)
    elsewhere.project = user.folder / "other"
    Agent(elsewhere, session="s2").write("user", "Feed the penguins")
    assert re.search("conversation:s1/helper.*the agent, to a subagent", searched(user, "walruses"))
    assert "Feed the" not in searched(user, "penguins")


def test_a_plain_search_covers_only_what_has_left_the_context(user, agent, server):
    agent.prompt("Go on")
    assert "7731" not in server.search("quota_limit")
    agent.did("Read", source_file(400), file_path="a.py")
    agent.say("Read.")
    agent.recap()
    agent.did("Bash", "later_name is 12", command="cat other")
    archive(user)
    assert "quota_limit is 7731" in server.search("quota_limit")
    assert "is 12" not in server.search("later_name")
    assert "conversation:" not in server.call("ctx_read")


def test_a_search_does_not_find_an_earlier_search(user, agent):
    agent.did("mcp__context-mode__ctx_search", "No match for walrus_count.", queries=["walrus_count"])
    assert "conversation:" not in searched(user, "walrus_count")


def test_an_exact_line_is_shown_among_many_like_it(user, agent):
    for n in range(40):
        agent.did("Bash", "".join(f"return order total for row {row} of {n}\n" for row in range(60)), command="cat f")
    agent.say("A long answer. " * 90 + "return order total for every row at once. " + "And more. " * 90)
    for query in "return order total for row 17 of 23", "total for every row at once":
        assert query in searched(user, query).partition("\n\n")[0]


def test_a_search_says_what_it_has_not_covered_and_the_server_goes_on(user, agent):
    """With no time at all for archiving, only the server's other process can do it."""
    start = f"import sys; sys.path.append({str(ROOT)!r}); import context_mode as c; c.ARCHIVING_SECONDS = 0; c.main()"
    server = user.serve(command=[*user.command[:-1], start, "serve"], **UNTHROTTLED)
    assert server.search("parquet", source="conversations").startswith("Not covered yet: ")
    eventually(lambda: "Port the exporter" in server.search("parquet", source="conversations"))


def test_events_are_found_in_any_script_and_by_their_old_kinds(user):
    say(user, "Update the RÉSUMÉ page", "Никогда не трогай Базу", "修改数据库连接")
    for query, text in ("résumé", "RÉSUMÉ"), ("базу", "Базу"), ("数据库", "修改"):
        for source in "session", "decision":
            assert text in user.cli("search", query, "--source", source)


def test_a_word_that_only_an_event_has_is_not_said_to_be_nowhere(user):
    user.cli("index", "-", "--source", "notes", stdin="Parcels leave on working days.")
    say(user, "Shall we use Decimal?")
    assert user.cli("search", "Decimal zebra").startswith("Nowhere in the text searched: zebra\n")


def test_events_are_searched_with_date_and_conversation(user, server):
    say(user, "Look at the cache eviction", session="first")
    say(user, "The cache cache cache is slow", session="second")
    lines = server.search("cache", sort="timeline").split("\n\n")
    assert [line.split(" · ")[1] for line in lines] == ["conversation first", "conversation second"]
    assert lines[0].startswith("[20")
    assert "eviction" in server.search("eviction", source="user-prompt")
