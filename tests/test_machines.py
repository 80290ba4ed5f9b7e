"""Code runs where, and as, the user's would; Python is found again; settings hold for one project."""

import json
import os
import shutil
import sys

import pytest
from support import START, eventually, is_alive, noisy_log

import context_mode


def test_the_workspace_comes_from_the_roots_before_any_variable(user):
    server = user.serve(cwd=user.home, VSCODE_CWD=str(user.temp))
    server.initialize(name="Visual Studio Code", roots={})
    asked = server.receive()
    key = server.start_call("ctx_execute", language="shell", code="pwd")
    server.send({"jsonrpc": "2.0", "id": asked["id"], "result": {"roots": [{"uri": user.project.as_uri()}]}})
    assert server.text(key) == f"exit 0\n{user.project}"


def test_the_workspace_and_the_agents_folder_come_from_the_hooks(user):
    user.make_repository()
    user.write("src/inner/a.txt", "inner")
    user.write("top.txt", "top")
    server = user.serve(cwd=user.home, VSCODE_CWD=str(user.temp))
    user.env["CLAUDE_PROJECT_DIR"] = str(user.project)
    user.bash("cd src", cwd=str(user.project / "src"))
    assert server.shell("pwd") == f"exit 0\n{user.project}/src" and server.shell("cat a.txt", cwd="inner").endswith(
        "inner"
    )
    assert server.call("ctx_execute_file", path="top.txt", language="shell", code='echo "$FILE_CONTENT"').endswith(
        "top"
    )


def test_the_root_wins_over_a_folder_inside_it_and_its_settings_are_announced(user):
    configure(user, f"[projects.'{user.project}']\ndisable = ['memory']\n")
    for launched in user.write("src/a.txt", "").parent, user.temp:
        server = user.serve(cwd=user.home, VSCODE_CWD=str(launched))
        server.initialize(name="Visual Studio Code", roots={})
        roots = {"roots": [{"uri": user.project.as_uri()}]}
        server.send({"jsonrpc": "2.0", "id": server.receive()["id"], "result": roots})
        assert server.shell("pwd") == f"exit 0\n{user.project}"
    assert [notice["method"] for notice in server.unclaimed] == ["notifications/tools/list_changed"]


def test_code_follows_the_agent_into_an_added_folder(user, server):
    user.env["CLAUDE_PROJECT_DIR"] = str(user.project)
    user.bash("cd ../other", cwd=str(other := user.write("../other/a.txt", "").parent.resolve()))
    over_a_file = server.call("ctx_execute_file", path="a.txt", language="shell", code="pwd")
    assert server.shell("pwd") == over_a_file == f"exit 0\n{other}"


@pytest.mark.parametrize("options", ["-Eeuo pipefail", "-o errexit -o pipefail"])
def test_a_shebangs_options_hold(options, server):
    assert server.shell(f"\n#!/bin/bash {options}\nfalse | true\necho went on", error=True) == "exit 1 (no output)"


@pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")
def test_bash_code_runs_in_bash_whatever_the_shell(user):
    server, code = user.serve(SHELL=shutil.which("zsh")), 'a=(x y); echo "${a[1]}"'
    assert server.call("ctx_execute", language="bash", code=code) == server.shell(f"#!/usr/bin/env bash\n{code}")
    assert (server.call("ctx_execute", language="bash", code=code), server.shell(code)) == ("exit 0\ny", "exit 0\nx")
    assert server.call("ctx_execute", language="sh", code='x="a b"; printf "[%s]" $x') == "exit 0\n[a][b]"


def test_the_users_environment(user):
    variables = {"ENV": "staging", "NODE_OPTIONS": "--max-old-space-size=6000", "PS4": "mine"}
    assert user.serve(**variables).shell("echo $ENV $NODE_OPTIONS") == "exit 0\nstaging --max-old-space-size=6000"
    assert f"mine\n{user.temp}" in user.cli("run", "--", "printenv", "PS4", "TMPDIR", **variables)


def test_an_inactive_virtual_environment_is_named(user, server):
    user.write(".venv/pyvenv.cfg", "")
    assert "run .venv/bin/python" in server.call("ctx_execute", language="python", code="import absent", error=True)
    user.write(".venv/bin/mytool", "")
    assert "run .venv/bin/mytool" in server.shell("mytool", error=True)
    assert "not active" not in server.shell("PATH=.venv/bin:$PATH python3 -c 'import absent'", error=True)


def test_a_daemon_started_through_run_lives(user):
    pid = int(user.cli("run", "--", "sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!").split()[-1])
    assert is_alive(pid)
    os.kill(pid, 9)
    eventually(lambda: not is_alive(pid))


def test_a_daemon_that_goes_on_printing_lives(user):
    user.cli("run", "--", "sh", "-c", "(until [ -e go ]; do sleep 0.1; done; echo late; touch lived) &")
    user.write("go", "")
    eventually((user.project / "lived").exists)


def test_all_starts_after_the_installing_python_is_gone(user):
    user.cli("install", "claude")
    recorded = json.loads((user.data / "app/installed.json").read_text())["command"][0]
    for path in user.home.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            path.write_text(path.read_text().replace(recorded, "/gone/3.12.1/python3"))
    line = json.loads((user.home / ".claude/settings.json").read_text())["hooks"]["Stop"][0]["hooks"][0]["command"]
    assert context_mode.PROBE in user.run(["sh", "-c", line], json.dumps({context_mode.PROBE: True})).stdout
    report = user.run([user.home / ".local/bin/context-mode", "doctor"]).stdout
    assert "the server and the hook answer" in report and "/gone/3.12.1/python3 is gone" in report


def test_an_old_python_hands_over_to_a_newer_one(user):
    (user.temp / "python3.12").symlink_to(sys.executable)
    pretend = [sys.executable, "-I", "-c", f"import sys; sys.version_info = (3, 9); {START}", "--version"]
    assert user.run(pretend, PATH=str(user.temp)).stdout == f"context-mode {context_mode.__version__}\n"
    assert "needs Python 3.11" in user.run(pretend, PATH=str(user.home)).stderr


def configure(user, text):
    user.data.mkdir(exist_ok=True)
    (user.data / "config.toml").write_text(text)


def test_settings_for_one_project(user):
    configure(user, f"[projects.'{user.project}']\nkeep_whole = ['make']\n[projects.'{user.temp}']\nenabled = false\n")
    assert user.bash("make", noisy_log()) == {} and user.bash("npm test", noisy_log())
    assert user.bash("npm test", noisy_log(), cwd=str(user.temp)) == {}
    assert user.serve(cwd=user.temp).request("tools/list")["result"]["tools"] == []


def test_a_key_that_has_no_effect_gets_a_message(user, server):
    configure(user, '[tools]\nsandbox = "workspace"\n')
    assert "unknown keys: tools" in server.shell("true") and "unknown keys" not in server.shell("true")


@pytest.mark.parametrize(
    "text", ["[[projects]]\npath = '/a'", "[projects]\n'/a' = false", "[projects.'/a/*']", "[projects.'/no/such']"]
)
def test_project_settings_that_have_no_effect_get_a_message(text, user):
    configure(user, text)
    assert "[WARN] config.toml has" in user.cli("doctor")


@pytest.mark.skipif(context_mode.landlock_version() < 3, reason="needs Landlock")
def test_the_folders_of_the_hosts_sandbox_hold(user, server):
    settings = {"sandbox": {"enabled": True}, "permissions": {"additionalDirectories": ["~/lib"]}}
    (user.home / "lib").mkdir()
    user.write(".claude/settings.json", settings)
    server.shell("touch ~/lib/a")
    settings["sandbox"]["filesystem"] = {"denyWrite": ["./locked"]}
    user.write(".claude/settings.json", settings)
    assert "denyWrite" in server.shell("mkdir locked", error=True) and not (user.project / "locked").exists()


@pytest.mark.skipif(context_mode.landlock_version() < 3, reason="needs Landlock")
@pytest.mark.parametrize(
    ("ours", "hosts", "is_confined"),
    [
        ('Sandbox = "workspace"', False, True),
        ('[settings]\nsandbox = "workspace"', False, True),
        ("", True, True),
        ('sandbox = "off"', True, False),
        ("", False, False),
    ],
)
def test_either_sandbox_confines_code(ours, hosts, is_confined, user, server):
    configure(user, ours)
    user.write(".claude/settings.json", {"sandbox": {"enabled": hosts}})
    server.shell("touch inside ~/outside", error=is_confined)
    assert (user.project / "inside").exists() and (user.home / "outside").exists() != is_confined


def test_an_approval_covers_one_call(user, server):
    user.write(".claude/settings.json", {"permissions": {"ask": ["Bash(touch *)"]}})
    arguments = {"language": "shell", "code": "touch x"}

    def ask():
        user.claude("PreToolUse", tool_name="mcp__context-mode__ctx_execute", tool_input=arguments, tool_use_id="a")

    def call(**meta):
        return server.text(
            server.start("tools/call", {"name": "ctx_execute", "arguments": arguments, "_meta": meta}), None
        )

    ask()
    assert "needs their approval" in call(**{"claudecode/toolUseId": "b"})
    ask()
    user.claude("UserPromptSubmit", prompt="No, do not")
    assert "needs their approval" in call()
    ask()
    assert call(**{"claudecode/toolUseId": "a"}).startswith("exit 0")


def test_a_change_of_routing_makes_doctor_ask_for_a_reinstall(user):
    user.cli("install", "claude")
    assert "WebFetch" not in (user.home / ".claude/settings.json").read_text()
    configure(user, 'routing = "strict"')
    assert "install claude" in user.cli("doctor", code=1)
    user.cli("install", "claude")
    assert "WebFetch" in (user.home / ".claude/settings.json").read_text()


def test_omp_is_installed_where_its_variable_says(user):
    user.cli("install", "omp", PI_CODING_AGENT_DIR=str(user.home / "moved"))
    assert (user.home / "moved/mcp.json").exists() and not (user.home / ".omp").exists()
