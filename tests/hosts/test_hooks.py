"""The hook command: digests, routing, every host's recorded payloads, and its own failures."""

import json
import re
import sqlite3
import subprocess

import pytest
from support import ROOT, handle, noisy_log

import context_mode

PAYLOADS = ROOT / "tests/payloads"
LOG = noisy_log(400)
SOURCE = (ROOT / "tests/helpers/support.py").read_text()


def replaced(answer):
    output = answer.get("updatedToolOutput")
    return output and (output["stdout"] if isinstance(output, dict) else output[0]["text"])


def test_a_large_result_is_stored_and_replaced(user, server):
    answer = user.bash("make logs", LOG)
    assert set(answer["updatedToolOutput"]) == {"stdout", "stderr", "interrupted"}
    assert "order 7731" in replaced(answer)
    assert server.read_all(handle(replaced(answer))) + "\n" == LOG
    assert user.bash("make logs", LOG[:7000]) == {}


@pytest.mark.parametrize(
    ("command", "output", "whole"),
    [
        ("cat src/app.py", SOURCE, True),
        ("cd src && sed -n 1,400p 'my app.py' | head -300", SOURCE, True),
        ("cat bin/deploy", SOURCE, True),
        ("git -C x diff main", SOURCE, True),
        ("grep -rn served src", SOURCE, True),
        ("find . -name '*.py' | xargs cat", SOURCE, True),
        ("cat app.log", LOG, False),
        ("tail -400 notes.txt", LOG, False),
        ("grep served app.log", LOG, False),
        ("cat rows.json", json.dumps(list(range(3000))), False),
        ("make test | head -500", LOG, False),
        ("cat a.py > b.py; make", LOG, False),
        ("echo cat a.py", LOG, False),
        ("sed -i s/a/b/ a.py && git diff --stat && pytest -v; head -3 a.py", LOG, False),
        ("pytest -v | grep -v WARN", LOG, False),
        ("cat a.py; make", SOURCE, True),
        ("rg -A 3 package.json src -g '!*.json'", SOURCE, True),
        ("cat src/file-lock.ts src/audit.log.ts", SOURCE, True),
        ("docker exec app cat /app/a.py", SOURCE, True),
        ("gh issue view 3", SOURCE, True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_the_agent_asked_to_read_stays_whole(command, output, whole, user):
    assert (user.bash(command, output) == {}) == whole


def mcp(user, tool, content, **arguments):
    return user.claude("PostToolUse", tool_name=tool, tool_input=arguments, tool_response=content)


def test_other_servers_results(user):
    image = {"type": "image", "source": {"data": "AAAA"}}
    assert mcp(user, "mcp__browser__snapshot", [{"type": "text", "text": LOG}, image])["updatedToolOutput"][1] == image
    assert mcp(user, "mcp__fs__read_file", SOURCE, path="a.py") == {}
    assert mcp(user, "mcp__ide__getFileText", SOURCE) == {}
    assert mcp(user, "mcp__ide__search_for_pattern", SOURCE) == {}
    assert replaced(mcp(user, "mcp__fs__read_file", LOG, path="a.log"))
    assert mcp(user, "mcp__context-mode__ctx_read", LOG) == {}
    assert mcp(user, "Read", {"file": {"content": LOG}}) == {}


def test_the_setting_that_keeps_more_whole(user):
    user.data.mkdir()
    (user.data / "config.toml").write_text('keep_whole = ["make logs", "snapshot"]\n', encoding="utf-16")
    assert user.bash("CI=1 make logs -j2", LOG) == {}
    assert mcp(user, "mcp__browser__snapshot", LOG) == {}
    assert replaced(user.bash("make other", LOG))


def test_the_hosts_overflow_file_is_used_only_in_its_own_form(user):
    path = user.write("tool-results/mcp-x.txt", noisy_log(9000))
    response = {"stdout": "start", "persistedOutputPath": str(path)}
    answer = user.claude("PostToolUse", tool_name="Bash", tool_input={"command": "cat a.py"}, tool_response=response)
    assert "9,000 lines" in replaced(answer)
    notice = "Error: result (500,000 characters) exceeds maximum allowed tokens. Output has been saved to {}.\nMore."
    assert "9,000 lines" in replaced(mcp(user, "mcp__x__y", notice.format(path)))
    assert mcp(user, "mcp__x__y", notice.format(user.write("private.txt", LOG))) == {}


def test_a_failing_command_gets_a_line_only_if_its_ending_was_lost(user):
    assert "ctx_execute" in user.bash("make", "a\n\n... [20011 characters truncated] ...\n\nb", 2)["additionalContext"]
    assert user.bash("make", "a\n\n... [15000 characters truncated] ...\n\nb", 2) == {}


@pytest.mark.parametrize(
    ("command", "redirected"),
    [
        ("curl -s https://example.com", True),
        ("cd x && sudo curl example.com", True),
        ("wget -qO- https://example.com", True),
        ("curl -sSLo out.zip https://example.com", False),
        ("curl https://example.com > page", False),
        ("curl https://example.com | jq .name", False),
        ("v=$(curl https://example.com)", False),
        ("curl -I https://example.com", False),
        ("wget https://example.com/a.zip", False),
        ("curl --version", False),
        ("(curl example.com) > out", False),
        ("for u in a b; do curl $u; done | jq .", False),
        ("{ curl example.com; }; ls > out", True),
        ("grep -rn curl .", False),
        ("echo 'curl https://example.com' # curl x", False),
    ],
)
def test_auto_routing_where_results_cannot_be_replaced(command, redirected, user):
    payload = {"session_id": "s", "tool_name": "run_in_terminal", "tool_input": {"command": command}}
    assert ("ctx_execute" in json.dumps(user.hook("pretooluse", payload, "vscode-copilot"))) == redirected
    assert user.claude("PreToolUse", tool_name="Bash", tool_input={"command": command}) == {}


def test_strict_routing_and_off(user):
    def before(tool, fields=None, **arguments):
        return user.claude("PreToolUse", tool_name=tool, tool_input=arguments, **fields or {})

    user.env["CONTEXT_MODE_ROUTING"] = "strict"
    assert before("WebFetch", url="https://example.com")["permissionDecision"] == "deny"
    assert before("Bash", command="node -e 'fetch(u).then(console.log)'")["permissionDecision"] == "deny"
    assert before("Bash", {"agent_id": "a", "agent_type": "Bash"}, command="curl example.com") == {}
    assert before("Agent", prompt="p", subagent_type="Bash")["updatedInput"] == {
        "prompt": "p",
        "subagent_type": "general-purpose",
    }
    large = str(user.write("large.txt", "x" * 60_000))
    assert "ctx_execute_file" in before("Read", file_path=large)["additionalContext"]
    assert before("Read", file_path=large) == {}
    user.env["CONTEXT_MODE_ROUTING"] = "off"
    assert before("WebFetch", url="https://example.com") == {}
    assert user.claude("SubagentStart", agent_id="a", agent_type="x") == {}


def test_subagents_without_our_tools_are_left_alone(user):
    user.write(".claude/agents/linter.md", "---\nname: linter\ntools: Bash, Read\n---\nLint.")
    assert "ctx_execute" in user.claude("SubagentStart", agent_id="a", agent_type="Explore")["additionalContext"]
    assert user.claude("SubagentStart", agent_id="b", agent_type="linter") == {}
    assert user.bash("make", LOG, agent_id="b", agent_type="linter") == {}


@pytest.mark.parametrize(
    "stdin",
    ["", "{nope", "[]", "[" * 100_000, '{"tool_name": 3, "tool_input": [], "session_id": {}}', b"\xff"],
    ids=range(6),
)
def test_bad_input_lets_the_host_go_on(stdin, user):
    assert user.hook("posttooluse", stdin) == ""
    assert user.hook("nonsense", stdin) == ""
    assert user.hook("pretooluse", stdin, "nobody") == ""
    assert user.cli("hook") == ""


def test_errors_reach_the_doctor(user):
    user.hook("posttooluse", "{nope")
    assert "JSONDecodeError" in user.cli("doctor")


def test_input_that_never_closes(user):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": user.env | {"USER_PROMPT": "Add a cache"}}
    with subprocess.Popen([*user.command, "hook", "kiro", "userpromptsubmit"], cwd=user.project, **options) as hook:
        assert hook.wait(60) == 0


def test_a_locked_store_costs_one_notice_and_no_event(user):
    user.bash("make", LOG)
    locks = [sqlite3.connect(path, isolation_level=None) for path in user.data.glob("projects/*/*.db")]
    for lock in locks:
        lock.execute("BEGIN IMMEDIATE")
    payload = {
        "session_id": "s1",
        "tool_name": "Bash",
        "tool_input": {"command": "touch a; make"},
        "tool_response": {"stdout": LOG},
    }
    assert list(user.hook("posttooluse", payload)) == ["systemMessage"]
    assert user.hook("userpromptsubmit", {"session_id": "s1", "prompt": "Rename the parser"}) == ""
    for lock in locks:
        lock.close()
    assert "## The user\nRename the parser" in user.started("compact")
    assert "Files changed: a" in user.started("resume")


def test_an_unwritable_store_leaves_the_result_alone(user):
    user.env["CONTEXT_MODE_DIR"] = str(user.write("a-file", "") / "data")
    assert user.bash("make", LOG) == {}
    assert user.started("startup") == ""


def test_a_hook_that_two_configurations_fire_runs_once(user):
    prompt = json.dumps({"session_id": "s1", "prompt": "Add a cache"})
    for scope in [], ["project"], [], ["plugin"]:
        user.cli("hook", "claude", "userpromptsubmit", *scope, stdin=prompt)
    assert json.loads(user.cli("stats", "--json"))["conversation"]["events"]["prompt"] == 2
    assert replaced(user.bash("make", LOG, tool_use_id="same"))
    assert user.bash("make", LOG, tool_use_id="same") == {}


def recorded(host, name):
    return json.loads((PAYLOADS / host / f"{name}.json").read_text())


EVENT_BY_FILE_NAME = {
    "PostToolUseFailure failure event-tool-error": "posttoolusefailure",
    "PreCompact pre-comp compacting after_compaction": "precompact",
    "PostToolUse post- after- tool_result middleware": "posttooluse",
    "UserPromptSubmit user-prompt before-agent chat.message prompt input before_prompt": "userpromptsubmit",
    "PreToolUse pre- before tool_call": "pretooluse",
    "SessionStart session-start session_start": "sessionstart",
    "SubagentStart": "subagentstart",
}


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted(path.name for path in PAYLOADS.iterdir()))
def test_every_recorded_payload_is_understood(folder, user):
    for path in sorted((PAYLOADS / folder).glob("*.json")):
        if path.stem != "statusline":
            name = path.stem.removeprefix("pascal-case-")
            event = next(
                event for starts, event in EVENT_BY_FILE_NAME.items() if name.startswith(tuple(starts.split()))
            )
            text = path.read_text().replace("/home/user/project", str(user.project))
            host = context_mode.host_named(folder.rstrip("2"))
            assert "allow" not in json.dumps(user.hook(event, text, host.id))
            if event.startswith(("pretool", "posttool")) and re.search("bash|shell|exec", name):
                understood = context_mode.normalise(host, event, "pre", json.loads(text))
                assert understood.role == "shell", path
                assert understood.command, path
    # The overflow files that some recordings name do not exist here.
    assert all("FileNotFoundError" in line for line in user.errors().splitlines())
    if folder != "pi":  # whose shim adds the conversation's id
        assert json.loads(user.cli("stats", "--json"))["project"]["events"]["error" if folder != "codex" else "changed"]


def test_codex_is_digested_only_where_the_exit_code_survives(user):
    item = {"type": "CommandExecution", "id": "call_1", "exit_code": 2}
    transcript = user.write("rollout.jsonl", json.dumps({"payload": {"item": item}}) + "\n")
    payload = recorded("codex", "post-shell-ok") | {
        "cwd": str(user.project),
        "transcript_path": str(transcript),
        "tool_response": LOG,
    }
    assert user.hook("posttooluse", payload | {"tool_use_id": "call_1"}, "codex")["stopReason"].startswith("exit 2 ·")
    assert user.hook("posttooluse", payload | {"tool_use_id": "call_2"}, "codex") == ""
    cut = {"tool_use_id": "call_1", "tool_response": "Warning: truncated output\n" + LOG}
    assert "the host cut out the middle" in user.hook("posttooluse", payload | cut, "codex")["stopReason"]
    in_script = {"tool_use_id": "exec-1", "tool_name": "mcp__x__y"}
    assert user.hook("posttooluse", payload | in_script, "codex") == ""


def test_codex_gets_the_state_once_when_a_resume_compacts(user):
    user.hook("userpromptsubmit", {"session_id": "s", "prompt": "Add a cache"}, "codex")
    answers = [
        user.hook("sessionstart", {"session_id": "s", "source": source}, "codex") for source in ("resume", "compact")
    ]
    assert "Add a cache" in json.dumps(answers[0])
    assert answers[1] == ""


@pytest.mark.parametrize("marks", [b"", b"\xef\xbb\xbf", b"\xef\xbb\xbf" * 2], ids=["plain", "BOM", "two BOMs"])
class TestEditors:
    """Payloads in the shapes that the editors document; none was recorded from a real one."""

    @pytest.fixture
    def send(self, user, marks):
        def send(host, event, code=0, **payload):
            done = user.run(
                [*user.command, "hook", host, event],
                marks + json.dumps(payload, ensure_ascii=False).encode(),
                cwd=user.home,
            )
            assert done.returncode == code
            assert user.errors() == ""
            return json.loads(done.stdout) if done.stdout.startswith("{") else done.stdout + done.stderr

        return send

    def test_cursor(self, send, user):
        common = {"conversation_id": "c", "cursor_version": "3", "workspace_roots": [str(user.project)]}
        assert "ctx_execute" in send("cursor", "sessionStart", **common)["additional_context"]
        assert send("cursor", "beforeSubmitPrompt", prompt="Add a café", **common) == ""
        shell = {"tool_name": "Shell", "tool_input": {"command": "curl example.com"}, **common}
        assert send("cursor", "preToolUse", **shell)["permission"] == "deny"
        assert send("claude", "pretooluse", **shell)["permission"] == "deny"
        output = json.dumps({"content": [{"type": "text", "text": LOG}]})
        call = {"tool_name": "MCP:snapshot", "tool_use_id": "t", "tool_output": output, **common}
        assert "order 7731" in send("cursor", "postToolUse", **call)["updated_mcp_tool_output"]["content"][0]["text"]
        assert send("claude", "posttooluse", **call) == ""
        assert send("cursor", "preCompact", **common) == ""
        assert (
            "## The user\nAdd a café"
            in send("cursor", "beforeSubmitPrompt", prompt="go on", **common)["additional_context"]
        )

    def test_vscode(self, send, user):
        common = {"sessionId": "v", "cwd": str(user.project)}
        send("vscode-copilot", "UserPromptSubmit", prompt="Add a café", **common)
        assert send("vscode-copilot", "PreCompact", **common) == ""
        edit = {"tool_name": "create_file", "tool_input": {"filePath": "a.py"}, "tool_response": LOG, **common}
        answer = send("vscode-copilot", "PostToolUse", tool_use_id="1", **edit)["hookSpecificOutput"]
        assert answer["hookEventName"] == "PostToolUse"
        assert "Files changed: a.py" in answer["additionalContext"]
        assert send("vscode-copilot", "PostToolUse", tool_use_id="2", **edit) == ""

    def test_kiro(self, send, user):
        common = {"session_id": "k", "cwd": str(user.project)}
        assert send("kiro", "SessionStart", **common).startswith("For commands")
        assert "ctx_execute" in send(
            "kiro", "PreToolUse", 2, tool_name="execute_bash", tool_input={"command": "curl x"}, **common
        )
        assert send("kiro", "PostToolUse", tool_name="fs_write", tool_input={"path": "café.py"}, **common) == ""
        assert "changed] café.py" in user.cli("search", "café", "--source", "session")

    def test_antigravity(self, send, user):
        common = {"conversationId": "a", "workspacePaths": [str(user.project)]}
        assert (
            "ctx_execute"
            in send("antigravity", "SessionStart", **common)["injectSteps"][0]["systemMessage"]["systemMessage"]
        )
        user.cli("memory", "add", "The café uses SQLite because it needs no server")
        asking = {"lastUserInput": "Why SQLite?", **common}
        assert "no server" in send("antigravity", "PreInvocation", **asking)["injectSteps"][0]["ephemeralMessage"]
        assert send("antigravity", "PreInvocation", **asking) == ""
        assert (
            send(
                "antigravity", "PostToolUse", toolCall={"name": "write_to_file", "args": {"TargetFile": "a"}}, **common
            )
            == {}
        )

    def test_zed_has_no_hooks_but_has_the_tools(self, send, user):
        assert send("zed", "pretooluse") == ""
        server = user.serve()
        server.initialize("2025-03-26", "Zed")
        assert server.shell("echo hi") == "exit 0\nhi"


def test_replies_fit_a_host_that_cuts_them(user):
    server = user.serve()
    server.initialize(name="Visual Studio Code")
    assert len(server.call("ctx_read", source=handle(server.shell("seq 9000", budget=50_000)))) < 8000


def test_stats_are_net_and_count_only_what_was_withheld(user, server):
    def numbers():
        return json.loads(user.cli("stats", "--json"))["conversation"]

    user.started("startup")
    user.write("big.txt", "x" * 500_000)
    server.call("ctx_execute_file", path="big.txt", language="shell", code="wc -c < $file_path")
    assert "a loss" in server.call("ctx_stats")
    assert numbers()["processed_bytes"] == 500_000
    assert not numbers()["withheld_bytes"]
    digest = replaced(user.bash("make", LOG))
    page = server.call("ctx_read", source=handle(digest), lines="1-50")
    now = numbers()
    assert now["withheld_bytes"] == len(LOG) - len(digest.encode())
    assert now["read_bytes"] == len(page.encode())
    assert now["net_bytes"] == now["withheld_bytes"] - now["read_bytes"] - now["fixed_bytes"]
    assert now["fixed_bytes"] > 1000
    status = recorded("claude", "statusline") | {"session_id": "s1", "workspace": {"project_dir": str(user.project)}}
    assert user.cli("stats", "--line", stdin=json.dumps(status), cwd=user.home).endswith("KB kept out of context\n")
    huge = server.shell("seq 100000")  # of which Claude Code would have shown only a preview
    assert numbers()["withheld_bytes"] - now["withheld_bytes"] == context_mode.CLAUDE_PREVIEW_BYTES - len(huge.encode())
    server.call("ctx_stats", reset=True)
    assert numbers()["withheld_bytes"] == 0 < json.loads(user.cli("stats", "--json"))["project"]["withheld_bytes"]


def test_a_mistake_in_the_settings_is_reported_and_costs_no_digest(user):
    user.env["CONTEXT_MODE_ROUTING"] = "strcit"
    assert replaced(user.bash("make", LOG))
    assert "choose from auto, strict, off" in user.errors()


def test_the_command_line_is_charged_no_tool_list_and_warns_of_nothing(user):
    user.cli("run", stdin=LOG)
    done = user.run([user.command[0], "-W", "error", ROOT / "context_mode.py", "stats"])
    assert "kept out of context" in done.stdout
    assert "tool list" not in done.stdout
    assert done.stderr == ""
