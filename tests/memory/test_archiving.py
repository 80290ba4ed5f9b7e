"""Archiving goes by what is new, and gives the same archive however it is cut up or interrupted."""

import random
import shutil
import subprocess
import time

import pytest
from agents import Agent, archive, source_file
from support import START

import context_mode as cm


def busy(user, steps, seed=0):
    """An agent with parallel calls, calls that never end, steps back and compactions."""
    chance, agent, leaves = random.Random(seed), Agent(user), []
    for n in range(steps):
        if not n or chance.random() < 0.3:
            if leaves and chance.random() < 0.3:
                agent.leaf = chance.choice(leaves)
            leaves.append(agent.leaf)
            agent.write("user", f"Request {n}")
        agent.say(f"Remark {n}")
        calls = [f"call{n}_{k}" for k in range(chance.randint(1, 3))]
        for call in calls:
            agent.write("assistant", [{"type": "tool_use", "id": call, "name": "Read", "input": {"file_path": call}}])
        for call in chance.sample(calls, len(calls) - (chance.random() < 0.1)):
            agent.write("user", [{"type": "tool_result", "tool_use_id": call, "content": source_file(40, call)}])
        if chance.random() < 0.1:
            agent.take_rows(agent.rows[-2:])
    return agent


def archived_here(user):
    with cm.open_history(cm.project_at(str(user.project))) as history:
        path = user.home / ".claude/projects/p/s1.jsonl"
        found = cm.up_to_date(history, history.register(cm.Recording("claude", "s1", "", str(path))))
        return "".join(cm.exact_lines(history.text(found), 1, found.lines))


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 5])
def test_a_transcript_that_grows_by_any_bytes_gives_the_same_archive(seed, user, same_data):
    agent = busy(user, 25, seed)
    whole, at_once = agent.path.read_bytes(), archived_here(user)
    shutil.rmtree(user.data)
    for end in sorted(random.Random(seed).sample(range(len(whole)), 120)):
        agent.path.write_bytes(whole[:end])
        archived_here(user)
    agent.path.write_bytes(whole)
    assert archived_here(user) == at_once
    assert "#== rewind" in at_once


def test_what_is_archived_is_not_read_again(user):
    agent = busy(user, 40)
    agent.write("user", "Use PASSWORD=hunter2hunter2")
    agent.recap()
    size = agent.path.stat().st_size // 2
    with agent.path.open("r+b") as file:  # whoever reads this again meets a gap, and cannot compact
        file.write(b"x" * size)
    agent.did("Read", source_file(900), file_path="a.py")
    agent.say("The last remark")
    assert "PASSWORD=hunter2hunter2" in agent.ask_to_compact()["messages"][0]["text"]
    assert "The last remark" in user.cli("handoff")
    assert "#== gap" not in archive(user)


def changed(user, **limits):
    """The command for the product with other limits."""
    settings = "".join(f"context_mode.{name} = {value}; " for name, value in limits.items())
    return [*user.command[:-1], START.replace("sys.exit(", settings + "sys.exit(")]


def test_the_old_calls_of_a_very_long_conversation_are_counted_and_its_words_stay(user):
    agent = Agent(user)
    agent.did("TaskCreate", "Task #1 created", subject="Port the reader")
    for n in range(30):
        agent.write("user", f"Request {n}")
        for step in range(3):
            agent.say(f"Remark {n}")
            agent.did("Bash", source_file(20), command=f"probe {n} {step}")
        agent.say(f"Answer {n}")
    user.command = changed(user, STORY_BYTES=10_000)
    recap = user.cli("handoff")
    assert "Request 0\n## The agent\n- … 3 messages, 3 calls [8-85]\n> Answer 0" in recap
    for text in "Request 17", "`probe 29 2`", "Port the reader (#1, pending)":
        assert text in recap


@pytest.mark.slow
def test_a_first_compaction_that_runs_out_of_time_keeps_its_progress(user):
    agent = busy(user, 5000)
    agent.rows = agent.rows[-1:]
    payload = cm.to_json({"session_id": "s1", "cwd": str(user.project), "messages": agent.rows, **agent.fields})
    hurried = [*changed(user, RETELLING_SECONDS=0.5, BATCH_READ_BYTES=200_000), "hook", "claude", "compact"]
    counts = []
    for _ in range(3):
        assert user.run(hurried, payload).stdout == ""
        with cm.Database(str(next(user.data.glob("projects/*/history.db"))), cm.HISTORY) as db:
            counts.append(db.one("SELECT count(*) FROM messages"))
    assert counts == sorted(counts)
    assert counts[-1] > 0
    assert "TooSlow" in user.errors()


@pytest.mark.slow
def test_kills_and_a_full_disk_lose_nothing(user):
    busy(user, 1500)
    whole = archive(user)
    shutil.rmtree(user.data)
    command = [*changed(user, BATCH_READ_BYTES=50_000), "read", "conversation:s1", "--tail", "1"]
    for blocks in 300, 1000, 3000:  # no file may grow past this
        assert user.run(["sh", "-c", f'ulimit -f {blocks}; exec "$@"', "sh", *command]).returncode
    for n in range(15):
        process = subprocess.Popen(command, cwd=user.project, env=user.env, stdout=subprocess.DEVNULL)
        time.sleep(0.05 + n * 0.007)
        process.kill()
        process.wait()
    assert archive(user) == whole
    assert not list(user.data.glob("projects/*/*.damaged-*"))
