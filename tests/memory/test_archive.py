"""The archive: what it holds, what it must not, and how it is searched."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from agents import Agent, source_file
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, UNTHROTTLED, User, eventually

import context_mode as cm

KEY = "ghp_" + "aB3x" * 9


@pytest.fixture
def agent(user):
    agent = Agent(user)
    agent.write("user", "Port the exporter to parquet")
    agent.did("Bash", "quota_limit is 7731", command="cat limits")
    agent.say("The ledger rounds half to even.")
    return agent


def everywhere(user, *words):
    return user.cli("search", *words, "--source", "conversations")


def archive(user, session="s1"):
    return user.cli("read", f"conversation:{session}", "--raw")


LINES = st.sampled_from(["#== user | now", "#-- result", " #-- a: b", "", "é ─ x", "a\rb", "#==", "x = 1"])
TEXTS = st.lists(LINES, max_size=5).map("\n".join)


@pytest.mark.slow
@given(st.lists(st.tuples(TEXTS, st.dictionaries(st.sampled_from(["a", "result", "b_c"]), TEXTS | st.lists(TEXTS)))))
def test_any_text_reads_back_and_none_can_pose_as_a_heading(parts):
    messages = [cm.Message("call", text, "id", "Bash", args, "exit 1") for text, args in parts]
    messages += [cm.Message("user", text) for text, _ in parts]
    whole = "".join(map(cm.archive_text, messages))
    parsed = cm.parse_archive(whole, "")
    assert [item.message for item in parsed] == messages
    for item in parsed:
        assert "\n".join(whole.split("\n")[item.first - 1 : item.last]) + "\n" == cm.archive_text(item.message)


def test_a_hit_says_when_it_was_and_who_spoke(user, agent):
    for query, who in ("parquet", "the user"), ("rounds half", "the agent"), ("quota_limit", "a call of Bash"):
        title, line = everywhere(user, query).split("\n")[:2]
        assert re.fullmatch(rf'\[source="conversation:s1" lines \d+-\d+ · \d{{4}}-\d\d-\d\d \d\d:\d\d · {who}\]', title)
        assert line in user.cli("read", "conversation:s1", line.partition(":")[0])


def test_subagents_are_archived_and_other_projects_are_not(user, agent):
    Agent(user, "helper").write("user", "Count the walruses")
    elsewhere = User(user.folder)
    elsewhere.project = user.folder / "other"
    Agent(elsewhere, session="s2").write("user", "Feed the penguins")
    assert re.search("conversation:s1/helper.*the agent, to a subagent", everywhere(user, "walruses"))
    assert "Feed the" not in everywhere(user, "penguins")


def test_lines_keep_their_numbers_as_it_grows_and_when_it_is_made_again(user, agent):
    first = archive(user)
    agent.did("Read", source_file(400), file_path="a.py")
    agent.recap()
    agent.write("user", "Go on")
    grown = archive(user)
    assert grown.startswith(first)
    assert grown.count("Port the exporter") == 1
    assert grown.count("def step_7(") == 1
    shutil.rmtree(user.data)
    assert archive(user) == grown


def test_it_outlasts_the_hosts_transcript(user, agent):
    agent.prompt("Go on")
    before = archive(user)
    agent.path.unlink()
    assert archive(user) == before
    assert "rounds half to even" in user.cli("handoff")


def test_a_rewritten_transcript_is_archived_afresh(user, agent):
    archive(user)
    agent.path.write_text("")
    agent.write("user", "Something else")
    assert re.findall(r"(?m)^\w.*", archive(user)) == ["Something else"]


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
    assert "conversation:" not in everywhere(user, "walrus_count")


def test_an_exact_line_is_shown_among_many_like_it(user, agent):
    for n in range(40):
        agent.did("Bash", "".join(f"return order total for row {row} of {n}\n" for row in range(60)), command="cat f")
    agent.say("A long answer. " * 90 + "return order total for every row at once. " + "And more. " * 90)
    for query in "return order total for row 17 of 23", "total for every row at once":
        assert query in everywhere(user, query).partition("\n\n")[0]


def test_secrets_and_private_text_are_never_stored(user, agent):
    agent.prompt(f"Use {KEY} here. <private>My salary\nis 9000</private> Thanks.")
    agent.did("Bash", f"token={KEY}\n<private>her address</private>", command=f"echo <private>a plan</private> {KEY}")
    user.claude(
        "PostToolUse",
        "logged",
        tool_name="Bash",
        tool_input={"command": "ls"},
        tool_response={"stdout": f"<private>her address</private> {KEY}"},
    )
    assert "Use [masked] here. [private] Thanks." in archive(user)
    assert [text for text in (KEY, "salary", "her address", "a plan") if text.encode() in user.stored_bytes()] == []


@pytest.mark.parametrize("scope", [[], *(["--session", name] for name in ("s1", "s", "conversation:s1"))], ids=str)
def test_a_purge_is_for_good(scope, user, agent):
    lines = archive(user).count("\n")
    user.cli("purge", "--yes", *scope)
    assert "Port the" not in everywhere(user, "exporter")
    agent.write("user", "A later request")
    assert "Port the" not in everywhere(user, "exporter")
    assert b"exporter" not in user.stored_bytes()
    assert archive(user).split("\n")[lines + 1] == "A later request"
    assert "exporter" in agent.path.read_text()


def test_it_can_be_turned_off(user, agent):
    user.env["CONTEXT_MODE_DISABLE"] = "sessions"
    agent.prompt("Go on")
    agent.compact()
    assert agent.ask_to_compact() == {}
    assert "`disable`" in user.cli("search", "exporter", "--source", "conversations", code=1)
    assert "No source" in user.cli("read", "conversation:s1", code=1)
    assert b"exporter" not in user.stored_bytes()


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
    assert "Port the exporter" in everywhere(user, "parquet")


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


def test_processes_that_archive_at_once_store_each_message_once(user, agent):
    for n in range(300):
        agent.did("Read", source_file(300, f"part{n}"), file_path="a.py")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: everywhere(user, "parquet"), range(4)))
    assert archive(user).count("#== call") == 301


def test_a_search_says_what_it_has_not_covered_and_the_server_goes_on(user, agent):
    """With no time at all for archiving, only the server's other process can do it."""
    start = f"import sys; sys.path.append({str(ROOT)!r}); import context_mode as c; c.ARCHIVING_SECONDS = 0; c.main()"
    server = user.serve(command=[*user.command[:-1], start, "serve"], **UNTHROTTLED)
    assert server.search("parquet", source="conversations").startswith("Not covered yet: conversations last active")
    eventually(lambda: "Port the exporter" in server.search("parquet", source="conversations"))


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
    assert "a call of exec_command" in everywhere(user, "no rule")
    recap = user.cli("handoff", "abc")
    assert "## The user\nPort the exporter\n## The agent\n- `make` → exit 2" in recap
    assert "Drop the table" not in recap
    assert "zsh" not in recap
