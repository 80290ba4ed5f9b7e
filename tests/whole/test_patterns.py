"""No pattern in the module hangs on a long repetitive or cut-off input. The benchmark measures how each grows."""

import json
import math

import pytest
from patterns import all_patterns, cpu_seconds, hard_inputs
from support import handle

import context_mode as cm

PATTERNS = all_patterns()
PARTS = 3  # so that the workers share them


def test_the_patterns_are_found_wherever_they_stand():
    names = {name for name, _ in PATTERNS.values()}
    assert {"JSON_STRING", "SIGNS", "RUNNER_MARKS", "SECRET_RULES"} <= names
    assert any(name.startswith("line ") for name in names)


def test_a_pattern_that_hangs_is_caught():
    source = r"(?:\w+ ?)+!"
    assert any(cpu_seconds(source, True, *case, 1000, patience=0.05) == math.inf for case in hard_inputs(source))


@pytest.mark.parametrize("part", range(PARTS))
def test_no_pattern_hangs(part):
    hanging = []
    for source, (name, is_sought) in list(PATTERNS.items())[part::PARTS]:
        cases = (case for case in hard_inputs(source) if cpu_seconds(source, is_sought, *case, 4000) == math.inf)
        if case := next(cases, None):
            hanging.append((name, case))
    assert hanging == []


def test_json_inside_a_json_string_is_digested(user):
    body = json.dumps([{"id": n, "name": f"item {n}", "tags": ["a", "b"]} for n in range(20_000)])
    user.write("resp.json", json.dumps({"status": 200, "body": body}))
    assert handle(user.cli("run", "--", "cat", "resp.json")) == "out-1"


def test_a_hook_lets_the_result_through_while_a_pattern_holds_the_interpreter(user):
    hang = "import re; context_mode.shrink = lambda *_: re.search(r'(a+)+b', 'a' * 99); sys.exit("
    user.command = [*user.command[:-1], user.command[-1].replace("sys.exit(", hang)]
    assert user.bash("cat app.log", "a line\n" * 3000) == {}
    assert f"it took over {cm.HOOK_DEADLINE_SECONDS} s" in user.errors()


def test_a_slow_until_is_given_up(server):
    reply = server.shell("printf '%03000d\\n' 0; sleep 60", background=True, until=".*.*.*.*x")
    assert "`until` was NOT seen: it is too slow to match" in reply
