"""Windows' Python, bash and PowerShell, under Wine."""

import json
import subprocess
from pathlib import Path

import pytest
from support import MODULE, ROOT, TOOLS, User, eventually, handle, noisy_log

import context_mode

WINDOWS = TOOLS / "windows"
WINDOWS_BASH = TOOLS / "windows-bash/Library/usr/bin"
WINDOWS_PWSH = TOOLS / "windows-powershell/powershell"
BEATING = "import time\nwhile True:\n    open('beat', 'a').write('.')\n    time.sleep(0.05)"
START_CHILD = "import subprocess, sys, os, time\nsubprocess.Popen([sys.executable, 'beat.py'])\n"
START_CHILD += "while not os.path.exists('beat'): time.sleep(0.05)\n"


def on_z(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture
def windows(tmp_path):
    user = User(tmp_path, "my hôme")
    user.env |= {"WINEPREFIX": str(tmp_path / "prefix"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mshtml="}
    user.env["WINEPATH"] = f"{on_z(WINDOWS)};{on_z(WINDOWS / 'Library/bin')}"
    quiet = {"env": user.env, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    Path(user.env["WINEPREFIX"]).mkdir()
    subprocess.run(["wineserver", "-p"], check=True, **quiet)
    quiet["env"] = user.env | {"WINEDLLOVERRIDES": "mscoree,mshtml="}  # or it would ask to download Mono
    subprocess.run(["wine", "winecfg", "-v", "win10"], check=True, **quiet)
    user.write("../module/context_mode.py", MODULE.read_text())
    # Wine sets the home of its own, and its Python cannot take a Unix pipe as a console.
    homes = {"USERPROFILE": on_z(user.home), "APPDATA": on_z(user.home / "Roaming"), "LOCALAPPDATA": on_z(user.home)}
    start = f"import os, sys; os.environ.update({homes!a}); sys.path.append({on_z(tmp_path / 'module')!a})"
    user.command = [
        "wine",
        WINDOWS / "python.exe",
        "-I",
        "-c",
        f"{start}; import context_mode as c; sys.exit(c.main())",
    ]
    yield user
    user.close()
    subprocess.run(["wineserver", "-k"], **quiet)


def has_stopped_beating(user, server):
    def size():
        server.call("ctx_execute", language="python", code="import time; time.sleep(0.3)")
        return (user.project / "beat").stat().st_size

    stopped = size() == size()
    (user.project / "beat").unlink()
    return stopped


def check_children_end(user, server, language, start_child, wait):
    assert "were ended" in server.call("ctx_execute", language=language, code=start_child)
    assert has_stopped_beating(user, server)
    waiting = {"language": language, "code": start_child + wait}
    assert "timed out" in server.call("ctx_execute", **waiting, timeout=6000, error=True)
    assert has_stopped_beating(user, server)
    key = server.start_call("ctx_execute", **waiting)
    eventually((user.project / "beat").exists)
    server.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": key}})
    assert has_stopped_beating(user, server)


def with_programs(user, folder):
    return {"WINEPATH": f"{on_z(folder)};{user.env['WINEPATH']}"}


def check_the_readmes_main_command(user):
    """The pipe is ours, as Wine's cmd sends standard error past its own."""
    python = ["wine", WINDOWS / "python.exe"]
    suite = user.run([*python, on_z(ROOT / "tests/demo_suite.py"), "-v"])
    shown = user.run([*python, on_z(MODULE), "run"], suite.stderr, CONTEXT_MODE_DIR=on_z(user.data)).stdout
    assert "(the rest: " in shown
    assert "AssertionError: 1998 != 1999" in shown
    assert len(shown) < 1500


def check_running(user):
    user.write("app.log", noisy_log())
    user.write("beat.py", BEATING)
    user.write("python.bat", "@echo the project's own")
    shown = user.cli("run", "--", "cmd", "/c", "type app.log")
    assert "order 7731" in shown
    assert "77: 2026" in user.cli("read", handle(shown), "77")
    server = user.serve()
    assert server.call("ctx_execute", language="js", code="console.log('é', 6 * 7)") == "exit 0\né 42"
    assert {server.call("ctx_execute", language="python", code="0") for _ in range(10)} == {"exit 0 (no output)"}
    console = "import sys; sys.stdout.buffer.write('café été\\n'.encode('oem'))"
    assert server.call("ctx_execute", language="python", code=console) == "exit 0\ncafé été"
    assert "Indexed 3,000 lines" in server.call("ctx_index", path=f"/z{user.project}/app.log")
    check_children_end(user, server, "python", START_CHILD, "time.sleep(99)")


def check_a_wrapped_servers_children_end(user):
    user.write("wrapped.py", START_CHILD + "time.sleep(99)")
    proxy = user.serve(command=[*user.command, "wrap", "--", "python", "wrapped.py"])
    eventually((user.project / "beat").exists)
    proxy.process.stdin.close()
    proxy.process.wait(60)
    assert has_stopped_beating(user, user.serve())


def check_git_bash(user):
    """Git for Windows puts only its `cmd` folder on PATH. Under Wine this bash warns on stderr, and cannot fork."""
    git = user.write("../Git/cmd/git.bat", "@exit /b 1").parent
    (git.parent / "bin").symlink_to(WINDOWS_BASH)
    server = user.serve(**with_programs(user, git))
    assert server.shell('a=(x é); echo "${a[1]}" $((6 * 7)); exit 3', error=True).startswith("exit 3\né 42\n")
    assert "order 7731" in server.shell('while read -r line; do echo "$line"; done <app.log')
    first_line = {"language": "bash", "code": 'read -r line <"$file_path"; echo "$line"'}
    assert "served request 0 " in server.call("ctx_execute_file", path="app.log", **first_line)
    batch = server.call("ctx_batch_execute", commands=["echo one", "exit 2"], concurrency=2)
    assert "cmd_1: exit 0\none" in batch
    assert "cmd_2: exit 2" in batch
    user.write("start.py", START_CHILD + "time.sleep(int(sys.argv[-1]))")
    check_children_end(user, server, "shell", "exec python start.py 0", " 99")


def check_powershell_as_the_shell(user):
    server = user.serve(**with_programs(user, WINDOWS_PWSH))
    failure = server.shell("cmd /c exit 3", error=True)  # first, as Wine's desktop starts as a child of it
    assert failure.startswith("exit 3")
    assert "ran in PowerShell" in failure
    assert server.shell("'é' * 2; python -c 'print(6 * 7)'") == "exit 0\néé\n42"
    count = {"language": "shell", "code": "($FILE_CONTENT -split 'INFO').Count"}
    assert server.call("ctx_execute_file", path="app.log", **count) == "exit 0\n3000"
    start_child = "$null = [Diagnostics.Process]::Start('python', 'beat.py'); while (-not (Test-Path beat)) { }\n"
    check_children_end(user, server, "shell", start_child, "Start-Sleep 99")


def check_a_rule_with_a_drive(user):
    user.write("secret/.env", "x")
    rules = user.write(".claude/settings.json", {"permissions": {"deny": ["Read(//z/**/.env)"]}})
    server = user.serve()
    assert "Denied by" in server.call("ctx_index", path="secret/.env", error=True)
    rules.write_text(rules.read_text().replace("//z/", "//c/"))
    assert "Indexed" in server.call("ctx_index", path="secret/.env")
    rules.unlink()


def check_hooks(user):
    here = {"cwd": on_z(user.project)}
    user.claude("SessionStart", source="startup", **here)
    user.claude("UserPromptSubmit", prompt="Répare le café", **here)
    assert user.claude("PreToolUse", tool_name="Bash", tool_input={"command": "make"}, **here) == {}
    assert "order 7731" in user.bash("make", noisy_log(), **here)["updatedToolOutput"]["stdout"]
    user.bash("make lint", "error: broken", 2, **here)
    assert "ctx_read" in user.claude("SubagentStart", **here)["additionalContext"]
    user.claude("Stop", last_assistant_message="Half done", **here)
    user.claude("PreCompact", **here)
    guide = user.claude("SessionStart", source="compact", **here)["additionalContext"]
    assert "Répare le café" in guide
    assert "broken" in guide
    assert "Half done" in guide
    assert user.errors() == ""


def check_an_agent_in_a_subfolder(user):
    user.write(".claude/agents/team/tester.md", "---\nname: tester\n---\n")
    answer = user.bash("make", noisy_log(), agent_id="a", agent_type="tester", cwd=on_z(user.project))
    assert "source=" in answer["updatedToolOutput"]["stdout"]


def check_a_file_that_is_open(user):
    user.write("open.json", "old")
    script = user.command[-1].replace("sys.exit(c.main())", "import threading; file = open('open.json')")
    user.run(
        [*user.command[:-1], f"{script}; threading.Timer(0.5, file.close).start(); c.write_file(file.name, b'new')"]
    )
    assert (user.project / "open.json").read_text() == "new"


def check_install(user):
    user.cli("install", *(host.id for host in context_mode.HOSTS))
    hook = json.loads((user.home / ".claude/settings.json").read_text())["hooks"]["PreToolUse"][0]["hooks"][0]
    kimi = context_mode.parse_config((user.home / ".kimi-code/config.toml").read_bytes(), "")["hooks"][0]["command"]
    lines = ["wine", hook["command"], *hook["args"]], ["wine", "cmd", "/c", kimi]
    probe = json.dumps({context_mode.PROBE: True})
    assert [user.run(line, probe).stdout.strip() for line in lines] == [context_mode.PROBE] * 2
    report = user.cli("doctor", **with_programs(user, WINDOWS_PWSH))
    assert all(f"{host.title}: the server" in report for host in context_mode.HOSTS)
    assert "FAIL" not in report
    user.cli("uninstall")
    assert [path for path in user.home.rglob("*") if path.is_file() and user.data not in path.parents] == []
    assert [user.run(line, probe).returncode for line in lines] == [0, 0]


@pytest.mark.needs("windows", "windows-bash", "windows-powershell")
def test_under_wine(windows):
    """One test, as a Wine prefix takes long to make."""
    check_the_readmes_main_command(windows)
    check_running(windows)
    check_a_wrapped_servers_children_end(windows)
    check_git_bash(windows)
    check_powershell_as_the_shell(windows)
    check_a_rule_with_a_drive(windows)
    check_hooks(windows)
    check_an_agent_in_a_subfolder(windows)
    check_a_file_that_is_open(windows)
    check_install(windows)
