"""The hook before a tool call: when it sends the agent to our tools."""

import json

import pytest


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


def before(user, tool, caller=None, **arguments):
    """The hook's answer before a call. `caller` has the fields that name a subagent."""
    return user.claude("PreToolUse", tool_name=tool, tool_input=arguments, **caller or {})


@pytest.fixture
def strict(user):
    """A user who has chosen strict routing."""
    user.env["CONTEXT_MODE_ROUTING"] = "strict"
    return user


def test_strict_routing_denies_a_fetch(strict):
    assert before(strict, "WebFetch", url="https://example.com")["permissionDecision"] == "deny"
    assert before(strict, "Bash", command="node -e 'fetch(u).then(console.log)'")["permissionDecision"] == "deny"


def test_strict_routing_lets_a_subagent_without_our_tools_fetch(strict):
    assert before(strict, "Bash", {"agent_id": "a", "agent_type": "Bash"}, command="curl example.com") == {}


def test_strict_routing_starts_a_subagent_that_has_our_tools(strict):
    answer = before(strict, "Agent", prompt="p", subagent_type="Bash")
    assert answer["updatedInput"] == {"prompt": "p", "subagent_type": "general-purpose"}


def test_strict_routing_advises_once_against_a_large_read(strict):
    large = str(strict.write("large.txt", "x" * 60_000))
    assert "ctx_execute_file" in before(strict, "Read", file_path=large)["additionalContext"]
    assert before(strict, "Read", file_path=large) == {}


def test_with_routing_off_nothing_is_denied_or_advised(user):
    user.env["CONTEXT_MODE_ROUTING"] = "off"
    assert before(user, "WebFetch", url="https://example.com") == {}
    assert user.claude("SubagentStart", agent_id="a", agent_type="x") == {}
