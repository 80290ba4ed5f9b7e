"""A digest goes only to an agent that has the tools to read the rest."""

import subprocess
import sys

import pytest
from agents import Agent
from sample_outputs import LOG


@pytest.mark.parametrize(
    ("kind", "header", "has_tools"),
    [
        ("deep", "tools: Bash, Read", False),
        ("deep", "tools: Bash, mcp__context-mode__ctx_execute", False),
        ("deep", "disallowedTools: mcp__context-mode", False),
        ("deep", "tools:\n  - Bash\n  - mcp__context-mode__*", True),
        ("deep", "tools:\n  Bash, Read", False),
        ("deep", "description: a --- b\ntools: Bash", False),
        ("deep", "model: small", True),
        ("plugin:reviewer", "", False),
        ("Explore", "", True),
    ],
)
def test_a_digest_goes_only_to_an_agent_that_can_read_the_rest(kind, header, has_tools, user):
    user.write(".claude/agents/team/other-name.md", f"---\nname: deep\n{header}\n---\nWork.")
    assert (Agent(user, "a", kind).bash("make", LOG) != LOG) == has_tools


@pytest.mark.skipif(sys.platform == "win32", reason="the host's command line is not read there")
@pytest.mark.parametrize(
    ("options", "has_tools"),
    [
        (["--strict-mcp-config"], False),
        (["--strict-mcp-config", "--mcp-config", '{"mcpServers": {"context-mode": {}}}'], True),
        (["--disallowedTools", "Write", "mcp__context-mode"], False),
        (["--disallowedTools", "Write", "--model", "mcp__context-mode"], True),
    ],
)
def test_the_hosts_options_can_take_our_tools_away(options, has_tools, user):
    with subprocess.Popen([sys.executable, "-c", "input()", *options], stdin=subprocess.PIPE) as host:
        user.env["CLAUDE_PID"] = str(host.pid)
        assert bool(user.bash("make", LOG)) == has_tools
        host.stdin.write(b"\n")
