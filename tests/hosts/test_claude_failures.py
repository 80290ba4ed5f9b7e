"""The capture of a failing command's output in the real Claude Code, against a scripted model."""

import shutil

import pytest
from real_hosts import claude_beside_logs
from scripted_model import Step, text_of
from support import noisy_log

pytestmark = pytest.mark.needs("claude")

FAILING = "cat big.log; echo '3 failed, 9 passed'; exit 7"


@pytest.fixture
def claude(user, model):
    return claude_beside_logs(user, model)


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


@pytest.mark.parametrize("gone", ["app/context_mode.py", "app"])
def test_bash_works_with_the_installed_files_deleted(gone, user, claude):
    user.cli("install", "claude")
    (shutil.rmtree if gone == "app" else type(user.data).unlink)(user.data / gone)
    working, failing = claude.results(claude.shell("echo still here"), claude.shell("cat app.log; exit 4"))
    assert working["content"] == "still here"
    assert failing["content"].startswith("Exit code 4\n2026")
