"""The editors' hooks, with payloads in the shapes that they document; none was recorded from a real one."""

import json

import pytest
from hook_events import LOG


@pytest.fixture(params=[b"", b"\xef\xbb\xbf", b"\xef\xbb\xbf" * 2], ids=["plain", "BOM", "two BOMs"])
def send(user, request):
    """Sends an event from outside the project, after none, one or two byte order marks, and gives the answer."""

    def send(host, event, code=0, **payload):
        stdin = request.param + json.dumps(payload, ensure_ascii=False).encode()
        done = user.run([*user.command, "hook", host, event], stdin, cwd=user.home)
        assert done.returncode == code
        assert user.errors() == ""
        return json.loads(done.stdout) if done.stdout.startswith("{") else done.stdout + done.stderr

    return send


@pytest.fixture
def cursor(user):
    """The fields that each of Cursor's events has."""
    return {"conversation_id": "c", "cursor_version": "3", "workspace_roots": [str(user.project)]}


def test_cursor_gets_the_guidance_and_then_the_recap_with_the_next_prompt(send, cursor):
    assert "ctx_execute" in send("cursor", "sessionStart", **cursor)["additional_context"]
    assert send("cursor", "beforeSubmitPrompt", prompt="Add a café", **cursor) == ""
    assert send("cursor", "preCompact", **cursor) == ""
    answer = send("cursor", "beforeSubmitPrompt", prompt="go on", **cursor)
    assert "## The user\nAdd a café" in answer["additional_context"]


def test_cursor_is_denied_a_fetch_also_through_claude_codes_hook(send, cursor):
    shell = {"tool_name": "Shell", "tool_input": {"command": "curl example.com"}, **cursor}
    assert send("cursor", "preToolUse", **shell)["permission"] == "deny"
    assert send("claude", "pretooluse", **shell)["permission"] == "deny"


def test_cursor_gets_one_digest_though_it_also_runs_claude_codes_hook(send, cursor):
    output = json.dumps({"content": [{"type": "text", "text": LOG}]})
    call = {"tool_name": "MCP:snapshot", "tool_use_id": "t", "tool_output": output, **cursor}
    assert "order 7731" in send("cursor", "postToolUse", **call)["updated_mcp_tool_output"]["content"][0]["text"]
    assert send("claude", "posttooluse", **call) == ""


def test_vscode_gets_the_recap_once_with_the_next_result(send, user):
    common = {"sessionId": "v", "cwd": str(user.project)}
    send("vscode-copilot", "UserPromptSubmit", prompt="Add a café", **common)
    assert send("vscode-copilot", "PreCompact", **common) == ""
    edit = {"tool_name": "create_file", "tool_input": {"filePath": "a.py"}, "tool_response": LOG, **common}
    answer = send("vscode-copilot", "PostToolUse", tool_use_id="1", **edit)["hookSpecificOutput"]
    assert answer["hookEventName"] == "PostToolUse"
    assert "Files changed: a.py" in answer["additionalContext"]
    assert send("vscode-copilot", "PostToolUse", tool_use_id="2", **edit) == ""


@pytest.fixture
def kiro(user):
    """The fields that each of Kiro's events has."""
    return {"session_id": "k", "cwd": str(user.project)}


def test_kiro_gets_the_guidance_as_plain_text(send, kiro):
    assert send("kiro", "SessionStart", **kiro).startswith("For commands")


def test_kiro_is_denied_a_fetch_by_the_exit_code(send, kiro):
    shell = {"tool_name": "execute_bash", "tool_input": {"command": "curl x"}, **kiro}
    assert "ctx_execute" in send("kiro", "PreToolUse", code=2, **shell)


def test_kiros_edit_is_logged(send, kiro, user):
    assert send("kiro", "PostToolUse", tool_name="fs_write", tool_input={"path": "café.py"}, **kiro) == ""
    assert "changed] café.py" in user.cli("search", "café", "--source", "session")


@pytest.fixture
def antigravity(user):
    """The fields that each of Antigravity's events has."""
    return {"conversationId": "a", "workspacePaths": [str(user.project)]}


def test_antigravity_gets_the_guidance_and_then_a_decision_once(send, antigravity, user):
    step = send("antigravity", "SessionStart", **antigravity)["injectSteps"][0]
    assert "ctx_execute" in step["systemMessage"]["systemMessage"]
    user.cli("memory", "add", "The café uses SQLite because it needs no server")
    asking = {"lastUserInput": "Why SQLite?", **antigravity}
    assert "no server" in send("antigravity", "PreInvocation", **asking)["injectSteps"][0]["ephemeralMessage"]
    assert send("antigravity", "PreInvocation", **asking) == ""


def test_antigravity_gets_an_empty_object_after_a_call(send, antigravity):
    call = {"name": "write_to_file", "args": {"TargetFile": "a"}}
    assert send("antigravity", "PostToolUse", toolCall=call, **antigravity) == {}


def test_zed_has_no_hooks(send):
    assert send("zed", "pretooluse") == ""


def test_zed_has_the_tools(user):
    server = user.serve()
    server.initialize("2025-03-26", "Zed")
    assert server.shell("echo hi") == "exit 0\nhi"
