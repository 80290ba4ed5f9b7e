"""Code runs where, and as, the user's would, and Python is found again."""

import json
import os
import shutil
import sys

import pytest
from support import START, eventually, is_alive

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
