"""The hook in trouble: with bad input, a store that it cannot use or a second hook, the host goes on."""

import json
import sqlite3
import subprocess

import pytest
from hook_events import LOG, replaced
from reports import stats


@pytest.mark.parametrize(
    "stdin",
    ["", "{nope", "[]", "[" * 100_000, '{"tool_name": 3, "tool_input": [], "session_id": {}}', b"\xff"],
    ids=range(6),
)
def test_bad_input_lets_the_host_go_on(stdin, user):
    assert user.hook("posttooluse", stdin) == ""
    assert user.hook("nonsense", stdin) == ""
    assert user.hook("pretooluse", stdin, "nobody") == ""
    assert user.cli("hook") == ""


def test_errors_reach_the_doctor(user):
    user.hook("posttooluse", "{nope")
    assert "JSONDecodeError" in user.cli("doctor")


def test_a_hook_ends_though_its_input_never_closes(user):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": user.env | {"USER_PROMPT": "Add a cache"}}
    with subprocess.Popen([*user.command, "hook", "kiro", "userpromptsubmit"], cwd=user.project, **options) as hook:
        assert hook.wait(60) == 0


def test_a_locked_store_costs_one_notice_and_no_event(user):
    user.bash("make", LOG)
    locks = [sqlite3.connect(path, isolation_level=None) for path in user.data.glob("projects/*/*.db")]
    for lock in locks:
        lock.execute("BEGIN IMMEDIATE")
    payload = {
        "session_id": "s1",
        "tool_name": "Bash",
        "tool_input": {"command": "touch a; make"},
        "tool_response": {"stdout": LOG},
    }
    assert list(user.hook("posttooluse", payload)) == ["systemMessage"]
    assert user.hook("userpromptsubmit", {"session_id": "s1", "prompt": "Rename the parser"}) == ""
    for lock in locks:
        lock.close()
    assert "## The user\nRename the parser" in user.started("compact")
    assert "Files changed: a" in user.started("resume")


def test_an_unwritable_store_leaves_the_result_alone(user):
    user.env["CONTEXT_MODE_DIR"] = str(user.write("a-file", "") / "data")
    assert user.bash("make", LOG) == {}
    assert user.started("startup") == ""


def test_a_mistake_in_the_settings_is_reported_and_costs_no_digest(user):
    user.env["CONTEXT_MODE_ROUTING"] = "strcit"
    assert replaced(user.bash("make", LOG))
    assert "choose from auto, strict, off" in user.errors()


def test_a_prompt_that_two_configurations_report_is_logged_once(user):
    prompt = json.dumps({"session_id": "s1", "prompt": "Add a cache"})
    for scope in [], ["project"], [], ["plugin"]:  # typed twice, and each time reported twice
        user.cli("hook", "claude", "userpromptsubmit", *scope, stdin=prompt)
        user.cli("hook", "claude", "stop", *scope, stdin='{"session_id": "s1"}')
    assert stats(user)["conversation"]["events"]["prompt"] == 2


def test_a_result_that_is_reported_twice_is_replaced_once(user):
    assert replaced(user.bash("make", LOG, tool_use_id="same"))
    assert user.bash("make", LOG, tool_use_id="same") == {}
