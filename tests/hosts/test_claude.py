"""The real Claude Code, against a scripted model, has our tools and our guidance: installed, or as a plugin."""

import json
import shutil

import pytest
from real_hosts import claude_beside_logs
from scripted_model import Step, text_of
from support import ROOT

pytestmark = pytest.mark.needs("claude")


@pytest.fixture
def claude(user, model):
    return claude_beside_logs(user, model)


def size(value):
    """Its bytes as JSON."""
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def test_the_first_request_grows_little_and_every_tool_can_be_called(user, claude):
    bare = claude.ask("Hello")[0]
    user.cli("install", "claude")
    first = claude.ask("Hello")[0]
    assert size(first) - size(bare) <= 1800
    assert [tool["name"] for tool in first["tools"] if "ctx_" in tool["name"]] == ["mcp__context-mode__ctx_read"]
    for tool in user.serve().request("tools/list")["result"]["tools"]:
        assert f"context-mode__{tool['name']}" in text_of(first)
    found, ran = claude.results(
        Step("ToolSearch", {"query": "select:mcp__context-mode__ctx_execute"}),
        claude.ours("ctx_execute", language="shell", code="echo hi"),
    )
    assert "ctx_execute" in text_of(found)
    assert "exit 0\nhi" in text_of(ran)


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


def test_the_slash_commands_work_and_cost_no_context(user, claude):
    user.cli("install", "claude")
    assert "ctx-search" not in text_of(claude.ask("Hello")[0])
    assert "Answer from the hits: rounding of prices" in text_of(claude.ask("/ctx-search rounding of prices")[0])
