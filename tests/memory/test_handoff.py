"""The handoff: the recap of one conversation, from which another goes on."""

import re

import pytest
from agents import Agent, agent_with_a_request
from hook_events import say
from support import addressed_calls, handle


@pytest.fixture
def monday(user):
    """A conversation that has ended, with a long request and an answer."""
    say(user, "hi", "Port the exporter to parquet " + "é" * 300, session="monday")
    user.claude("Stop", "monday", last_assistant_message="The writer is done; the reader is next.")


def test_the_next_conversation_is_offered_it_and_can_ask_for_it(monday, user, server):
    line = user.started("startup", "tuesday").partition("\n")[0]
    assert "Port the exporter" in line
    assert 'conversation="last"' in line
    assert len(line.encode()) <= 200
    say(user, "Go on from yesterday", session="tuesday")
    for recap in server.call("ctx_recall", conversation="last"), user.cli("handoff", "mon"):
        assert "## The user\nPort the exporter" in recap
        assert "the reader is next" in recap
        assert "yesterday" not in recap


def test_the_command_takes_the_latest_conversation_and_lists_the_others(monday, user):
    say(user, "Go on from yesterday", session="tuesday")
    assert [row.split()[0] for row in user.cli("handoff", "--list").splitlines()] == ["tuesday", "monday"]
    assert "yesterday" in user.cli("handoff")
    assert "--list" in user.cli("handoff", "sunday", code=1)


def test_it_is_not_offered_after_eight_days(user):
    agent = Agent(user)
    agent.prompt("Port the exporter")
    assert "Last conversation" in user.started("startup", "later")
    agent.last_wrote(days_ago=8)
    assert "Last conversation" not in user.started("startup", "later still")


@pytest.fixture
def agent(user):
    return agent_with_a_request(user)


def test_a_handoff_carries_on_over_many_hops(user):
    for n in range(4):
        agent = Agent(user, session=f"day{n}")
        agent.prompt(f"This is the request of day {n}")
        if n:
            reply = user.serve(CLAUDE_CODE_SESSION_ID=agent.session).call("ctx_recall", conversation="last")
            agent.did("mcp__context-mode__ctx_recall", reply, conversation="last")
        agent.did("Bash", f"result {n}", command=f"probe {n}")
    recap = user.cli("handoff")
    assert re.findall(r"request of day (\d)", recap) == ["0", "1", "2", "3"]
    assert recap.count("recap of") == 1
    first = recap.partition("# The conversation in ")[2]
    assert "result 0" in user.cli("read", handle(first), addressed_calls(first)["probe 0"])
    assert "request of day 0" in user.started("startup", "day4")


def test_a_recap_that_was_picked_up_is_not_quoted_as_a_result(user):
    Agent(user, session="day0").prompt("Use pyarrow")
    later = Agent(user, session="day1")
    later.prompt("Go on")
    later.did("mcp__context-mode__ctx_recall", user.cli("handoff", "day0"), conversation="last")
    assert user.cli("handoff", "day1").count("Use pyarrow") == 1


def test_a_recap_that_was_only_looked_at_is_named_and_not_copied(user):
    Agent(user, session="day0").prompt("Use pyarrow")
    later = Agent(user, session="day1")
    later.prompt("What is in my notes?")
    later.did("Bash", user.cli("handoff", "day0"), command="./print-notes")
    recap = user.cli("handoff", "day1")
    assert '\n> [A recap of source="conversation:day0" came with this.]' in recap
    assert "pyarrow" not in recap


def test_a_pasted_handoff_is_not_the_users_words(user, agent):
    agent.prompt("Use pyarrow")
    later = Agent(user, session="s2")
    later.prompt(user.cli("handoff") + "Now do the reader")
    words = re.findall(r"## The user\n(.*)", user.cli("handoff"))
    assert words == ["Port the exporter to parquet", "Use pyarrow", "Now do the reader"]


def test_a_handoff_that_is_only_looked_at_is_not_picked_up(user, agent):
    agent.prompt("Use pyarrow")
    later = Agent(user, session="s2")
    later.prompt("What is in my notes?")
    later.did("Bash", user.cli("handoff", "s1"), command="cat notes/handoff.md")
    assert "\n## The user\nUse pyarrow" not in user.cli("handoff", "s2")
