"""The real Claude Code against a scripted model."""

import json
import re
import shutil
import subprocess
import uuid

import pytest
from agents import source_file
from real_hosts import Claude
from scripted_model import Step, text_of
from support import ROOT, eventually, noisy_log, tool_folder

pytestmark = pytest.mark.needs("claude")
FAILING = "cat big.log; echo '3 failed, 9 passed'; exit 7"


@pytest.fixture
def claude(user, model):
    user.make_repository()
    user.write("app.log", noisy_log(400))
    user.write("big.log", noisy_log(3000))
    return Claude(user, model)


def size(value):
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def test_the_first_request_grows_little_and_every_tool_can_be_called(user, claude):
    bare = claude.ask("Hello")[0]
    user.cli("install", "claude")
    first = claude.ask("Hello")[0]
    assert size(first) - size(bare) <= 1800
    assert [tool["name"] for tool in first["tools"] if "ctx_" in tool["name"]] == ["mcp__context-mode__ctx_read"]
    assert all(
        f"context-mode__{tool['name']}" in text_of(first)
        for tool in user.serve().request("tools/list")["result"]["tools"]
    )
    found, ran = claude.results(
        Step("ToolSearch", {"query": "select:mcp__context-mode__ctx_execute"}),
        claude.ours("ctx_execute", language="shell", code="echo hi"),
    )
    assert "ctx_execute" in text_of(found)
    assert "exit 0\nhi" in text_of(ran)


def test_repeated_reads(user, claude):
    user.cli("install", "claude")
    path = str(user.write("a.py", source_file()))
    user.write("big.py", source_file(1400, "big"))
    read = Step("Read", {"file_path": path})
    task = {"description": "Look", "prompt": "SUBTASK", "subagent_type": "general-purpose", "run_in_background": False}
    requests = claude.ask(
        "Work",
        read,
        read,
        read,
        claude.shell("sed -i 's/total . 20 /price * 20 /' a.py"),
        read,
        Step("Edit", {"file_path": path, "old_string": "def step_3(", "new_string": "def third("}),
        Step("Agent", task),
        read,
        Step(text="seen"),
        claude.shell("cat big.py"),
        claude.shell("sed -n 900,990p big.py"),
        Step("Glob", {"pattern": "*.py"}),
    )
    first, second, third, _, changed, _, _, helper, _, cut, rest, _ = map(claude.last_result, requests[1:])
    assert "step_30" in first
    assert "step_30" not in second
    assert len(second) < 250
    assert third.count("\t") == 81
    assert "42\t    return order.price * 20" in changed
    assert changed.count("\t") == 7
    assert "Lines 1-38" in text_of(requests[5])
    assert "def third(" in (user.project / "a.py").read_text()
    assert helper.count("\t") == 81
    assert "(the first page)" in cut
    assert "big_470" in rest


def test_the_hosts_grep_and_glob_take_a_tidied_result(user, claude):
    user.cli("install", "claude")
    for n in range(30):
        user.write(f"services/billing/exporters/file{n}.py", "total = 1\ntotal = 2\n")
    claude.options = ["--allowedTools", "Grep", "Glob"]
    glob, files, hits = claude.results(
        Step("Glob", {"pattern": "**/*.py"}),
        Step("Grep", {"pattern": "total"}),
        Step("Grep", {"pattern": "total", "output_mode": "content"}),
    )
    for result in glob, files, hits:
        assert "services/billing/exporters/" in result["content"]
        assert "file29.py" in result["content"]
    assert glob["content"].count("services/") == 1
    assert files["content"].count("services/") == 1
    assert hits["content"].count("\n2:total = 2") == 30


def test_after_a_rewind_the_text_comes_in_full(user, claude):
    user.cli("install", "claude")
    read = Step("Read", {"file_path": str(user.write("a.py", source_file()))})
    claude.model.script[:] = [Step(), read, Step(), read, Step(), read, Step(), read, Step()]
    streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": user.project}
    with subprocess.Popen(
        [tool_folder("claude") / "claude", "-p", *streams], env=user.env | claude.env, **pipes
    ) as host:

        def send(message, awaited):
            print(json.dumps(message), file=host.stdin, flush=True)
            return next(reply for reply in map(json.loads, host.stdout) if reply["type"] == awaited)

        def prompt():
            key = str(uuid.uuid4())
            send({"type": "user", "uuid": key, "message": {"role": "user", "content": "Look"}}, "result")
            return key, claude.last_result(claude.model.requests[-1])

        prompt()
        (second, _), (third, short) = prompt(), prompt()
        for target in third, second:
            request = {"subtype": "rewind_conversation", "target_message_uuid": target}
            message = {"type": "control_request", "request_id": target, "request": request}
            # It refuses until the turn has quite ended.
            eventually(lambda message=message: send(message, "control_response")["response"]["response"]["rewound"])
        _, whole = prompt()
        host.stdin.close()
    assert "step_30" not in short
    assert text_of(claude.model.requests[-1]).count("step_30") == 1
    assert "step_30" in whole


@pytest.mark.parametrize("route", ["Bash", "ctx_execute"])
def test_an_unchanged_failing_suite_costs_under_half(route, user, claude):
    user.cli("install", "claude")
    code = f"cat {ROOT}/tests/outputs/mocha.txt; exit 1"
    run = claude.shell(code) if route == "Bash" else claude.ours(route, language="shell", code=code)
    first, again = (text_of(result["content"]) for result in claude.results(run, run))
    assert "0 fixed, 0 new, 26 still failing" in again
    assert len(again) < len(first) / 2


@pytest.mark.parametrize("shell", ["/bin/bash", "/usr/bin/zsh"])
def test_a_trap_of_the_users_still_runs(shell, user, claude):
    user.cli("install", "claude")
    own = user.write("env.sh", f"trap 'echo $? >> {user.project}/codes' EXIT\n")
    failing, _ = claude.results(claude.shell(FAILING), claude.shell("true"), CLAUDE_ENV_FILE=str(own), SHELL=shell)
    assert failing["content"].startswith("Exit code 7\nexit 7 · 3,001 lines")
    assert (user.project / "codes").read_text().split()[-2:] == ["7", "0"]


def test_a_failure_stays_whole_for_an_agent_without_our_tools(user, claude):
    user.cli("install", "claude")
    user.write(".claude/agents/team/runner.md", "---\nname: runner\ndescription: Runs\ntools: Bash\n---\nRun.")
    task = {"description": "Run", "prompt": "SUBTASK", "subagent_type": "runner", "run_in_background": False}
    requests = claude.ask("Delegate", Step("Agent", task), claude.shell("cat app.log; exit 4"), Step(text="failed"))
    assert "Exit code 4\n2026-01-05" in claude.last_result(requests[2])
    claude.options = ["--strict-mcp-config"]
    results = claude.results(claude.shell("cat app.log; exit 4"), claude.shell("cat app.log"))
    assert "ctx_read" not in text_of(results)


def test_a_file_that_the_shell_writes_to_is_never_touched(user, claude):
    user.cli("install", "claude")
    claude.results(claude.shell("exec > saved.output; cat app.log; exit 4"))
    assert (user.project / "saved.output").read_text() == noisy_log(400)


def test_without_the_capture_a_lost_ending_is_pointed_out(user, claude):
    user.cli("install", "claude", "--no-capture-failures")
    user.cli("install", "claude")
    seen = text_of(claude.ask("Test it", claude.shell(FAILING))[-1])
    assert "The host dropped the end" in seen
    assert "3 failed, 9 passed\n" not in seen


def test_captured_failures_behave_as_before(user, claude):
    user.cli("install", "claude")
    user.write("sub/file", "")
    failing, small, _, where, served, *_ = claude.results(
        claude.shell(FAILING),
        claude.shell("echo out; echo err >&2; exit 3"),
        claude.shell("cd sub"),
        claude.shell("pwd; cd .."),
        claude.ours("ctx_read", source="out-1", lines="2000"),
        Step("Bash", {"command": "cat app.log; touch first; exit 1", "run_in_background": True}),
        Step(
            "Bash",
            {"command": "until [ -e go ]; do sleep 0.1; done; cat app.log; touch second; exit 1", "timeout": 500},
        ),
        claude.shell("touch go"),
    )
    assert failing["is_error"]
    assert failing["content"].startswith("Exit code 7\nexit 7 · 3,001 lines")
    assert "order 7731" in failing["content"]
    assert "3 failed, 9 passed" in failing["content"]
    assert small["is_error"]
    assert small["content"] == "Exit code 3\nout\nerr"
    assert where["content"] == str(user.project / "sub")
    assert "served request 1999" in text_of(served)
    assert (user.project / "first").exists()
    assert (user.project / "second").exists()
    assert "out-2" not in user.cli("read")
    assert user.errors() == ""


@pytest.mark.parametrize("routing", ["auto", "strict", "off"])
@pytest.mark.parametrize("options", [[], ["--no-capture-failures"]], ids=["default", "no capture"])
def test_permissions_and_redirections_are_untouched(options, routing, user, claude):
    user.git("add", "app.log")
    user.write("app.log", noisy_log(900, "changed"))
    user.cli("install", "claude", *options)
    claude.mode = "acceptEdits"  # in which the host lets a command write into the project
    claude.permit(allow=["Bash(git diff:*)", "mcp__context-mode"], deny=["Bash(touch:*)"], ask=["Bash(mkdir:*)"])
    denied, allowed, redirected, ours_denied, ours_asked, ours_free = claude.results(
        claude.shell("touch x"),
        claude.shell("git diff --stat"),
        claude.shell("git diff > p"),
        claude.ours("ctx_execute", language="shell", code="touch x"),
        claude.ours("ctx_execute", language="shell", code="mkdir x"),
        claude.ours("ctx_execute", language="shell", code="echo free"),
        CONTEXT_MODE_ROUTING=routing,
    )
    assert denied["is_error"]
    assert ours_denied["is_error"]
    assert ours_asked["is_error"]
    assert not (user.project / "x").exists()
    assert [result for result in (allowed, redirected, ours_free) if result.get("is_error")] == []
    assert (user.project / "p").read_text() == user.git("diff")


@pytest.mark.parametrize("gone", ["app/context_mode.py", "app"])
def test_bash_works_with_the_installed_files_deleted(gone, user, claude):
    user.cli("install", "claude")
    (shutil.rmtree if gone == "app" else type(user.data).unlink)(user.data / gone)
    working, failing = claude.results(claude.shell("echo still here"), claude.shell("cat app.log; exit 4"))
    assert working["content"] == "still here"
    assert failing["content"].startswith("Exit code 4\n2026")


def test_a_subagent_gets_the_guidance(user, claude):
    user.cli("install", "claude")
    task = {"description": "Look", "prompt": "SUBTASK", "subagent_type": "general-purpose", "run_in_background": False}
    requests = claude.ask("Delegate", Step("Agent", task), Step(text="found it"))
    assert "SUBTASK" in text_of(requests[1])
    assert "Write files with your own edit tools" in text_of(requests[1])


@pytest.mark.parametrize("also_installed", [False, True])
def test_the_plugin(also_installed, user, claude):
    shutil.copytree(ROOT / ".claude-plugin", (market := user.folder / "market") / ".claude-plugin")
    for name in "context_mode.py", "README.md":
        shutil.copy(ROOT / name, market)
    for arguments in (
        ["validate", market],
        ["validate", market / ".claude-plugin/plugin.json"],
        ["marketplace", "add", market],
        ["install", "context-mode@context-mode"],
    ):
        done = claude.start("plugin", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
    if also_installed:
        user.cli("install", "claude")
    else:
        claude.our_prefix = "mcp__plugin_context-mode_context-mode__"
    digested, page = claude.results(
        claude.shell("cat app.log; sh -c 'exit 1'"), claude.ours("ctx_read", source="out-1", lines="9")
    )
    assert "order 7731" in digested["content"]
    assert "served request 8 " in text_of(page)
    first = claude.model.requests[0]
    assert sum(tool["name"].endswith("ctx_read") for tool in first["tools"]) == 1
    assert text_of(first).count("never by script") == 1
    assert json.loads(user.cli("stats", "--json"))["project"]["events"] == {
        "prompt": 1,
        "said": 1,
        "output": 1,
        "error": 1,
        "read": 1,
    }
    assert "Call ctx_doctor" in text_of(claude.ask("/context-mode:ctx-doctor")[0])


READERS = ["cat", "head -1", "tail -1", "sort", "base64", "wc -l", "od -c", "grep x", "cut -c1", "uniq", "sed -n 1p"]
CALLS_BY_RULE = {
    "Bash(touch *)": [
        "touch x",
        "echo $((1<<2))\ntouch x",
        "(( 1 << 2 ))\ntouch x",
        "echo $(( $(touch x) + 1 ))",
        "A=1 touch x",
        "timeout 5 touch x",
        "true && touch x",
        "echo $(touch x)",
        "nice touch x",
    ],
    "Bash(git push:*)": ["git push", "git push origin main", "git status; git push"],
    "Read(./.env)": [f"{reader} .env" for reader in READERS]
    + ["cat pkg/.env", "cat < .env", "cd pkg && cat .env", "grep -r x .", "grep -rn x pkg", "cp .env copy", "cat .en*"]
    + ["diff .env app.log", "echo x > .env"],
    "Read(*.pem)": ["cat KEY.PEM", "cat pkg/a.pem", "cat pkg/*.pem"],
    "Read(secrets/**)": ["cat secrets/a", "cat pkg/secrets/a", "grep -r x secrets"],
    "Edit(locked.txt)": ["echo > locked.txt", "echo x >> locked.txt", "sed -i s/a/b/ locked.txt", "rm locked.txt"]
    + ["echo x | tee locked.txt", "mv app.log locked.txt", "cp pkg/locked.txt .", "echo x 2> locked.txt"],
    "Edit(secrets/**)": ["rm -rf secrets", "cp app.log secrets/", "sed -Ei s/a/b/ secrets/a", "mkdir secrets/new"],
    "Read(~/.aws/**)": ["cat $HOME/.aws/credentials", "cd; cat .aws/credentials", "ls ~/.aws"],
    "Read(./pkg/a.pem)": ["(cd secrets && ls); cat pkg/a.pem", "git diff pkg/a.pem", "pushd pkg; cat a.pem; popd"],
}


def test_what_the_host_refuses_our_tools_refuse(user, claude, server):
    for name in (
        ".env",
        "pkg/.env",
        "KEY.PEM",
        "pkg/a.pem",
        "secrets/a",
        "pkg/secrets/a",
        "locked.txt",
        "pkg/locked.txt",
    ):
        user.write(name, "x\n")
    user.write("../home/.aws/credentials", "x\n")
    claude.env["CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR"] = "1"
    refused_by_host = []
    for rule, calls in CALLS_BY_RULE.items():
        claude.permit(allow=["Bash"], deny=[rule])
        ours = [server.shell(call, error=None) for call in calls]
        for call, reply, result in zip(calls, ours, claude.results(*map(claude.shell, calls))):
            if result.get("is_error") and re.search("denied|blocked|[Pp]ermission", text_of(result["content"])):
                refused_by_host.append((rule, call, "Denied by" in reply))
    assert len(refused_by_host) >= 50
    assert [pair for pair in refused_by_host if not pair[2]] == []
