"""The hosts' hook lines, and PowerShell as a language, in a real PowerShell."""

import json
import os
import sys

import pytest
from support import TOOLS, User

import context_mode

PWSH = TOOLS / "powershell/bin/pwsh"


@pytest.mark.needs("powershell")
@pytest.mark.parametrize("shell", ["powershell", "powershell pipe"])
def test_hook_lines_in_powershell(shell, tmp_path):
    user = User(tmp_path, "my hôme's")
    user.cli("install", "zed")
    setup = context_mode.Installation(
        (sys.executable, "-I", "-S", str(user.data / "app" / context_mode.LAUNCHER)), windows=True
    )
    hosts = [host for host in context_mode.HOSTS if host.windows_shell == shell and host.events]
    lines = [context_mode.hook_entry(host, setup, event)["command"] for host in hosts for event in host.events]

    def answer(line):
        wrapped = f"$input | {line}" if shell == "powershell pipe" else line
        done = user.run([PWSH, "-NoProfile", "-Command", wrapped], json.dumps({context_mode.PROBE: True}))
        return done.returncode, done.stdout.strip()

    assert {answer(line) for line in lines} == {(0, context_mode.PROBE)}
    user.cli("uninstall")
    assert answer(lines[0]) == (0, "")


@pytest.fixture
def run(user):
    """Runs PowerShell code through our server, for a user who has denied Remove-Item."""
    user.write(".claude/settings.json", {"permissions": {"deny": ["PowerShell(Remove-Item *)"]}})
    server = user.serve(PATH=f"{PWSH.parent}{os.pathsep}{user.env['PATH']}")
    return lambda code: server.call("ctx_execute", language="powershell", code=code, error=None)


@pytest.mark.needs("powershell")
def test_powershell_is_a_language(run):
    assert run("'é' * 2") == "exit 0\néé"
    assert run("using namespace System.IO\nparam($name = 'a/b')\n[Path]::GetFileName($name)") == "exit 0\nb"


@pytest.mark.needs("powershell")
def test_powershell_reports_failures(run):
    assert run("sh -c 'exit 3'").startswith("exit 3")
    assert run("Get-Item /nope").startswith("exit 1")
    assert run("no-such-command").startswith("exit 1")


@pytest.mark.needs("powershell")
def test_the_users_rules_hold_in_powershell(run):
    assert "Denied by" in run("echo a; remove-item x")


@pytest.mark.needs("powershell")
def test_powershell_reads_a_file_as_utf8_whatever_its_default(user):
    """Windows PowerShell 5.1 defaults to the system's code page, which this start-up imitates."""
    default = "$PSDefaultParameterValues['Get-Content:Encoding'] = 'latin1'"
    starter = f'#!/bin/sh\nfor last; do :; done\nexec {PWSH} -NoProfile -Command "$(cat "$0.ps1"); & $last"\n'
    user.write("bin/pwsh.ps1", default)
    user.write("bin/pwsh", starter).chmod(0o755)
    user.write("names.txt", "Zoë")
    server = user.serve(PATH=f"{user.project / 'bin'}{os.pathsep}{user.env['PATH']}")
    code = "$FILE_CONTENT; Get-Content $file_path"
    assert server.call("ctx_execute_file", path="names.txt", language="powershell", code=code) == "exit 0\nZoë\nZoÃ«"
