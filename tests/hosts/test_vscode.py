"""The real VS Code, as code-server in a headless browser, against a scripted model. It runs on request."""

import os
import signal
import socket
import subprocess

import pytest
from real_hosts import write_json
from scripted_model import Step, text_of
from support import ROOT, TOOLS, eventually, tool_folder

SETTINGS = {
    "chat.tools.global.autoApprove": True,
    "chat.mcp.autostart": "newAndOutdated",
    "chat.defaultModel": "m",
    "workbench.startupEditor": "none",
}
OPTIONS = ["--auth", "none", "--disable-telemetry", "--disable-update-check", "--disable-workspace-trust"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.needs("node")
@pytest.mark.on_request
def test_code_runs_in_the_open_workspace_and_hooks_fire(user, model):
    user.make_repository()
    user.cli("install", "vscode-copilot")
    data, node = user.home / ".config/Code", tool_folder("node") / "node"
    entry = {"id": "m", "name": "m", "url": f"{model.url}/v1/chat/completions", "toolCalling": True}
    entry |= {"maxInputTokens": 200_000, "maxOutputTokens": 4000}
    vendor = {"name": "mock", "vendor": "customendpoint", "apiKey": "dummy", "apiType": "chat-completions"}
    write_json(data / "User/chatLanguageModels.json", [{**vendor, "models": [entry]}])
    write_json(data / "User/settings.json", SETTINGS)
    model.script[:] = [Step("mcp_context-mode_ctx_execute", {"language": "shell", "code": "echo in:$PWD"}), Step()]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = [node, TOOLS / "code-server/out/node/entry.js", *OPTIONS, "--bind-addr", f"127.0.0.1:{port}"]
    drive = [node, ROOT / "tests/helpers/vscode_driver.cjs", TOOLS / "playwright/node_modules/playwright-core"]
    elsewhere = {"cwd": user.temp, "env": user.env | {"TMPDIR": "/tmp"}, "start_new_session": True}
    with subprocess.Popen([*start, "--user-data-dir", data, user.project], **elsewhere) as editor:
        try:
            eventually(lambda: is_listening(port), 60)
            asked = [*drive, f"http://127.0.0.1:{port}/?folder={user.project}", "Say where you are"]
            with subprocess.Popen(asked, stdin=subprocess.PIPE, **elsewhere):
                eventually(lambda: not model.script, 120)
        finally:
            os.killpg(editor.pid, signal.SIGKILL)
    assert f"in:{user.project}\n" in text_of(model.requests[-1]) + "\n"
    assert "## The user\nSay where you are" in user.cli("handoff")
    assert user.errors() == ""
