"""Nothing is left out where the agent might not have the text."""

import json
import sqlite3
from contextlib import closing

import pytest
from agents import Agent, source_file
from databases import database
from rereading import TEXT, is_whole, prompted_agent


@pytest.fixture
def agent(user):
    return prompted_agent(user)


def age(user, seconds):
    """Makes it seem that each agent was last heard of this much earlier."""
    with closing(sqlite3.connect(database(user, "sessions"))) as log, log:
        for name, text in log.execute("SELECT id, given FROM agents").fetchall():
            cursor, seen, rows = json.loads(text)
            log.execute("UPDATE agents SET given = ? WHERE id = ?", (json.dumps([cursor, seen - seconds, rows]), name))


def go_back(agent):
    """Goes on from the first entry of the transcript."""
    agent.leaf = "u0"
    agent.prompt()


LOSSES = {
    "compaction": Agent.compact,
    "compaction seen only in the transcript": lambda agent: agent.write("system", subtype="microcompact_boundary"),
    "resume": lambda agent: agent.event("SessionStart", source="resume"),
    "clear": lambda agent: agent.event("SessionStart", source="clear"),
    "rewind": lambda agent: agent.write("last-prompt", rewound=True),
    "rewind without a mark": go_back,
    "idle": lambda agent: age(agent.user, 31 * 60),
    "150 KB later": lambda agent: [agent.read(f"{n}.py", source_file(900, f"f{n}")) for n in range(6)],
}


@pytest.mark.parametrize("loss", LOSSES)
def test_the_text_comes_again_where_the_agent_may_have_lost_it(loss, agent):
    agent.read("a.py", TEXT)
    agent.bash("true", "")
    LOSSES[loss](agent)
    assert is_whole(agent.read("a.py", TEXT))
    assert not is_whole(agent.read("a.py", TEXT))


def test_a_prompt_or_a_short_pause_loses_nothing(agent):
    agent.read("a.py", TEXT)
    agent.prompt()
    age(agent.user, 20 * 60)
    assert not is_whole(agent.read("a.py", TEXT))


def test_a_result_that_the_host_has_cleared_is_sent_again(agent):
    agent.read("a.py", TEXT)
    call = agent.rows[-2]["toolUses"][0]["tool_use_id"]
    agent.bash("ls", "a.py")
    cleared = agent.main.with_suffix("") / "tool-results"
    cleared.mkdir(parents=True)
    (cleared / f"{call}.txt").write_text(TEXT)
    assert agent.read("a.py", TEXT).count("def step_") == 40


def test_a_result_that_the_host_did_not_deliver_does_not_count(agent):
    agent.read("a.py", TEXT, arrives="<persisted-output>\nOutput too large.")
    assert is_whole(agent.read("a.py", TEXT))


def test_what_another_agent_was_given_does_not_count(user, agent):
    agent.read("a.py", TEXT)
    assert is_whole(Agent(user, "helper").read("a.py", TEXT))
    assert is_whole(Agent(user, session="s2").read("a.py", TEXT))


def test_a_result_of_the_same_reply_does_not_count(agent):
    other = source_file(name="other")
    agent.read("b.py", other)
    assert is_whole(agent.bash("cat b.py", other, together=True), other)


def test_with_no_transcript_nothing_is_left_out(user):
    assert user.bash("cat a.py", TEXT) == {}
    assert user.bash("cat a.py", TEXT) == {}


def test_a_compaction_counts_though_the_log_was_locked(user, agent):
    agent.read("a.py", TEXT)
    with closing(sqlite3.connect(database(user, "sessions"), isolation_level=None)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        agent.event("PreCompact")
    assert is_whole(agent.read("a.py", TEXT))
