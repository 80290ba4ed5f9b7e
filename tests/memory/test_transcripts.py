"""Reading the hosts' transcripts, sound or damaged, into an archive."""

import json
import os
import re
import shutil

import pytest
from agents import agent_with_some_work, archive, searched


@pytest.fixture
def agent(user):
    return agent_with_some_work(user)


DAMAGED = {
    "binary": os.urandom(5000),
    "empty": b"",
    "other JSON": b'[1, 2]\n{"type": "user", "message": 7, "cwd": 3}\n"text"\n',
    "odd fields": b'{"type": "user", "cwd": "CWD", "message": {"content": [7, {"type": "tool_result"}]},'
    b' "timestamp": 5}\n'
    b'{"type": "assistant", "message": {"content": [{"type": "tool_use", "input": []}]}, "timestamp": "0001-01-01"}\n'
    b'{"type": "user", "message": {"content": "\\ud800"}, "timestamp": "9999-12-31T23:59:59-23:00"}\n',
    "nested": b"[" * 100_000 + b"\n",
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_transcript_costs_only_itself(damage, user, agent):
    agent.path.with_name("bad.jsonl").write_bytes(DAMAGED[damage].replace(b"CWD", bytes(user.project)))
    agent.path.with_name("gone.jsonl").symlink_to("nowhere")
    assert "Port the exporter" in searched(user, "parquet")


def test_a_torn_line_costs_only_itself(user, agent):
    with agent.path.open("a") as file:
        file.write('{"type": "user", "mess\n')
    agent.write("user", "After the tear")
    assert re.search("(?s)Port the exporter.*could not be read.*After the tear", archive(user))


@pytest.mark.parametrize("saved", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n\r\n")])
def test_a_transcript_that_an_editor_has_saved_reads_the_same(saved, user, agent):
    clean = archive(user)
    shutil.rmtree(user.data)
    agent.path.write_bytes(saved(agent.path.read_text()).encode())
    assert archive(user) == clean


def test_codex_transcripts_are_archived(user):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"text": text}]}

    items = [
        said("user", "<environment_context>zsh</environment_context>"),
        said("user", "Port the exporter"),
        {"type": "function_call", "name": "exec_command", "arguments": '{"cmd": "make"}', "call_id": "c1"},
        {"type": "function_call_output", "call_id": "c1", "output": "Process exited with code 2\nOutput:\nno rule"},
        said("assistant", "There is no rule."),
        said("user", "Drop the table"),
        {"type": "thread_rolled_back", "num_turns": 1},
    ]
    lines = [{"type": "session_meta", "payload": {"id": "abc", "cwd": str(user.project)}}]
    lines += [{"type": "response_item", "payload": item} for item in items]
    (path := user.home / ".codex/sessions/2026/rollout-abc.jsonl").parent.mkdir(parents=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert "a call of exec_command" in searched(user, "no rule")
    recap = user.cli("handoff", "abc")
    assert "## The user\nPort the exporter\n## The agent\n- `make` → exit 2" in recap
    assert "Drop the table" not in recap
    assert "zsh" not in recap
