"""What only one host needs of us, played without the host itself."""

import json

import pytest
from hook_events import LOG, recorded
from support import handle


@pytest.fixture
def codex_result(user):
    """Gives the hook's answer to a large result. Codex's transcript has exit code 2 for call_1, and no other."""
    item = {"type": "CommandExecution", "id": "call_1", "exit_code": 2}
    transcript = user.write("rollout.jsonl", json.dumps({"payload": {"item": item}}) + "\n")
    payload = recorded("codex", "post-shell-ok")
    payload |= {"cwd": str(user.project), "transcript_path": str(transcript), "tool_response": LOG}
    return lambda **fields: user.hook("posttooluse", payload | fields, "codex")


def test_codex_is_digested_only_where_the_exit_code_survives(codex_result):
    assert codex_result(tool_use_id="call_1")["stopReason"].startswith("exit 2 ·")
    assert codex_result(tool_use_id="call_2") == ""


def test_a_digest_says_that_codex_has_cut_the_result(codex_result):
    answer = codex_result(tool_use_id="call_1", tool_response="Warning: truncated output\n" + LOG)
    assert "the host cut out the middle" in answer["stopReason"]


def test_a_result_that_goes_to_a_script_of_codexs_stays_whole(codex_result):
    assert codex_result(tool_use_id="exec-1", tool_name="mcp__x__y") == ""


def test_codex_gets_the_state_once_when_a_resume_compacts(user):
    user.hook("userpromptsubmit", {"session_id": "s", "prompt": "Add a cache"}, "codex")
    user.hook("stop", {"session_id": "s"}, "codex")
    resumed = user.hook("sessionstart", {"session_id": "s", "source": "resume"}, "codex")
    assert "Add a cache" in json.dumps(resumed)
    assert user.hook("sessionstart", {"session_id": "s", "source": "compact"}, "codex") == ""


@pytest.mark.parametrize("subtype", ["chat_compression", "ui_telemetry"])
def test_a_resume_in_qwen_brings_the_recap_only_after_a_summary(subtype, user):
    transcript = user.write("chat.jsonl", f'{{"type":"system","subtype":"{subtype}"}}\n')
    payload = {"session_id": "q", "cwd": str(user.project), "transcript_path": str(transcript)}
    user.hook("userpromptsubmit", {**payload, "prompt": "Work on apples"}, host="qwen-code")
    user.hook("stop", payload, host="qwen-code")
    answer = user.hook("sessionstart", {**payload, "source": "resume"}, host="qwen-code")
    assert ("Work on apples" in str(answer)) == (subtype == "chat_compression")


def test_commands_follow_claude_code_into_a_worktree(user):
    tree = user.folder / "tree"
    user.make_repository()
    user.git("worktree", "add", "-q", "-b", "side", tree)
    server = user.serve()
    assert server.shell("git branch --show-current") == "exit 0\nmain"
    user.env["CLAUDE_PROJECT_DIR"] = str(user.project)
    user.claude("PreToolUse", cwd=str(tree), tool_name="mcp__context-mode__ctx_execute", tool_input={})
    assert server.shell("git branch --show-current") == "exit 0\nside"
    assert server.call("ctx_execute", language="python", code="import os; print(os.getcwd())") == f"exit 0\n{tree}"


def test_replies_fit_a_host_that_cuts_them(user):
    server = user.serve()
    server.initialize(name="Visual Studio Code")
    source = handle(server.shell("seq 9000", budget=50_000))
    assert len(server.call("ctx_read", source=source)) < 8000
