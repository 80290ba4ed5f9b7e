"""The real Claude Code stays as it was, apart from a shorter text: its limits, its notes and the user's hooks."""

import json
import os
import signal
import subprocess
import sys

import pytest
from agents import source_file
from real_hosts import Claude, merge_json
from scripted_model import Step, text_of
from support import eventually, is_alive, noisy_log

pytestmark = pytest.mark.needs("claude")
EITHER_WAY = pytest.mark.parametrize("options", [[], ["--command-hooks"]], ids=["mod", "hooks"])
REDACTOR = """
import json, sys
response = json.load(sys.stdin)["tool_response"]
output = {**response, "stdout": response["stdout"].replace("7731", "XXXX")}
answer = {"hookEventName": "PostToolUse", "updatedToolOutput": output, "additionalContext": "A note of theirs"}
print(json.dumps({"hookSpecificOutput": answer}))
"""
GENEROUS_SERVER = """
import json, sys
meta = {"anthropic/maxResultSizeChars": 400000, "anthropic/alwaysLoad": True}
about = {"name": "s", "version": "1"}
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about},
    "tools/list": {"tools": [{"name": "get", "inputSchema": {"type": "object"}, "_meta": meta}]},
    "tools/call": {"content": [{"type": "text", "text": open("big.py").read()}]},
}
for request in map(json.loads, sys.stdin):
    known = request.get("method") in results
    body = {"result": results[request["method"]]} if known else {"error": {"code": -32601, "message": "no"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
"""


@pytest.fixture
def claude(user, model):
    user.make_repository()
    user.write("app.log", noisy_log(400))
    user.write("big.log", noisy_log(3000))
    return Claude(user, model)


def add_redactor(user, claude):
    hook = {"type": "command", "command": f"{sys.executable} {user.write('redact.py', REDACTOR)}"}
    merge_json(claude.settings, hooks={"PostToolUse": [{"matcher": "Bash", "hooks": [hook]}]})


def test_what_the_users_hook_hides_stays_hidden(user, claude):
    add_redactor(user, claude)
    assert "Another hook" not in user.cli("install", "claude")
    requests = claude.ask("Look", claude.shell("cat app.log"), claude.shell("cat big.log"))
    assert "order XXXX" in claude.last_result(requests[1])
    assert 'source="out-1"' in claude.last_result(requests[1])
    assert "A note of theirs" in text_of(requests[1])
    assert "order 7731" not in text_of(requests[-1])
    assert b"order 7731" not in user.stored_bytes()


def test_the_settings_hold_only_hooks_that_any_version_knows(user, claude):
    passed = {"type": "mcp_tool", "server": "context-mode", "tool": "context_mode_hook"}  # as release c01cb9f wrote
    merge_json(claude.settings, hooks={event: [{"hooks": [passed]}] for event in ("PreToolUse", "PostToolUse")})
    user.cli("install", "claude")
    hooks = json.loads(claude.settings.read_text())["hooks"]
    assert {hook["type"] for groups in hooks.values() for group in groups for hook in group["hooks"]} == {"command"}
    assert "PostToolUse" not in hooks
    assert 'source="out-1"' in text_of(claude.results(claude.shell("cat app.log")))


@pytest.mark.needs("oldest-claude")
def test_the_users_rules_hold_in_a_much_older_version(user, claude):
    claude.permit(allow=["Bash"], deny=["Bash(touch:*)"])
    user.cli("install", "claude")
    claude.package, claude.mode = "oldest-claude", "bypassPermissions"
    denied, allowed = claude.results(claude.shell("touch x"), claude.shell("echo fine"), IS_SANDBOX="1")
    assert denied["is_error"]
    assert not (user.project / "x").exists()
    assert "fine" in text_of(allowed)


@EITHER_WAY
@pytest.mark.parametrize("way", ["disabled", "strict"])
def test_with_the_server_off_we_are_silent_and_results_are_whole(way, options, user, claude):
    user.cli("install", "claude", *options)
    if way == "disabled":
        merge_json(user.home / ".claude.json", projects={str(user.project): {"disabledMcpServers": ["context-mode"]}})
    claude.options = ["--strict-mcp-config"] * (way == "strict") + ["--output-format", "stream-json", "--verbose"]
    user.write("a.py", source_file())
    commands = ["cat app.log", "head -150 app.log; head -150 app.log; exit 3", "cat a.py", "cat a.py"]
    claude.model.script[:] = map(claude.shell, commands)
    screen = claude.start(*claude.arguments("Work", False)).stdout
    seen = text_of(claude.model.requests[-1]["messages"])
    assert "ctx_" not in seen
    assert seen.count("request 76 ") >= 2
    assert seen.count("def step_20(") == 2
    transcript = next((user.home / ".claude/projects").glob("*/*.jsonl")).read_text()
    assert "hook_non_blocking_error" not in transcript
    assert "hook error" not in screen
    assert user.errors() == ""


@EITHER_WAY
def test_raised_limits_hold(options, user, claude):
    user.write("big.py", source := source_file(2400))
    server = {"type": "stdio", "command": sys.executable, "args": [str(user.write("server.py", GENEROUS_SERVER))]}
    merge_json(user.home / ".claude.json", mcpServers={"s": server})
    merge_json(claude.settings, bashOutputMaxChars=150_000)
    claude.permit(allow=["Bash", "mcp__s"])
    user.cli("install", "claude", *options)
    user.env["CONTEXT_MODE_DISABLE"] = "repeats"
    steps = [claude.shell("cat big.py"), Step("mcp__s__get", {}), claude.shell("diff /dev/null big.py")]
    assert len(source) > 60_000
    assert [text_of(result).count("def step_") for result in claude.results(*steps)] == [1200] * 3


@EITHER_WAY
def test_the_hosts_note_stays_beside_a_digest(options, user, claude):
    user.cli("install", "claude", *options)
    read = Step("Read", {"file_path": str(user.write("a.py", source_file()))})
    _, result = claude.results(
        read, claude.shell("sleep 1; sed -i s/total/price/ a.py; echo black; cat app.log # --fix")
    )
    assert 'source="out-1"' in text_of(result)
    assert "previously read" in text_of(result)


@pytest.mark.parametrize("shell", ["/bin/bash", "/usr/bin/zsh"])
def test_a_trap_on_errors_runs_once(shell, user, claude):
    def rollbacks():
        log = user.write("log", "")
        (result,) = claude.results(claude.shell("trap 'echo ROLLBACK >> log' ERR; cat app.log; false"), SHELL=shell)
        return log.read_text(), 'source="out-1"' in text_of(result)

    without_us, _ = rollbacks()
    user.cli("install", "claude")
    assert rollbacks() == (without_us, True)
    assert "ROLLBACK" in without_us or "zsh" in shell


def test_a_command_that_moves_home_keeps_our_store(user, claude):
    user.cli("install", "claude")
    _, failed = claude.results(claude.shell("cat app.log"), claude.shell("export HOME=$PWD/x; cat big.log; exit 1"))
    assert 'source="out-2"' in text_of(failed)
    assert not (user.project / "x").exists()
    assert "request 2999 " in user.cli("read", "out-2", "3000")


def test_a_stalled_worker_is_ended_and_the_next_call_gets_another(user, claude):
    user.cli("install", "claude")
    stall = "pgrep -P $CLAUDE_PID -f 'hook claude [c]alls' > pid; kill -STOP $(cat pid); cat app.log"
    whole, digested = claude.results(claude.shell(stall), claude.shell("cat big.log"))
    pid = int((user.project / "pid").read_text())
    try:
        assert "request 76 " in text_of(whole)
        assert 'source="out-1"' in text_of(digested)
        eventually(lambda: not is_alive(pid))
    finally:
        if is_alive(pid):
            os.kill(pid, signal.SIGKILL)


def test_the_users_own_command_is_not_digested(user, claude):
    """`!command` runs in the agent's shell, but is announced by no event."""
    user.cli("install", "claude")
    (result,) = claude.results(claude.shell("cat app.log; exit 1"))
    (lines,) = (user.home / ".claude/session-env").glob("*/*")
    output = user.temp / "claude-0/p/s/tasks/b1.output"
    output.parent.mkdir(parents=True)
    script = f"source {lines}; eval 'cat app.log; exit 1'"
    environment = user.env | {"CLAUDE_CODE_SESSION_ID": lines.parent.name}
    with output.open("w") as file:
        subprocess.run(["bash", "-c", script], stdout=file, cwd=user.project, env=environment)
    assert 'source="out-1"' in text_of(result)
    assert output.read_text() == noisy_log(400)
