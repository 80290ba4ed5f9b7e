"""A digest states no status that is unknown, or that the output belies."""

import pytest
from digests import digest, shown
from sample_outputs import LOG, real_output, word


def test_an_unknown_status_is_not_made_up(user):
    command = {"command": "sh fails.sh && grep -c x f"}
    response = {"stdout": LOG, "stderr": "", "returnCodeInterpretation": "No matches found"}
    answer = user.claude("PostToolUse", tool_name="Bash", tool_input=command, tool_response=response)
    assert shown(answer).startswith("ended with a status other than 0 · ")


def test_a_pipes_success_is_not_stated_over_failures(user):
    reply = shown(user.bash("npm test | tail -300", real_output("jest")))
    assert reply.startswith("failures reported")
    assert "exit 0" not in reply


@pytest.mark.parametrize(
    ("last", "has_failed"),
    [
        ("FAIL\tshop\t0.004s", True),
        ("make: *** [Makefile:2: all] Error 1", True),
        ("a.py::crash Fatal Python error: Aborted" + "\n  File ..." * 30, True),
        ("a.py::test_page[500 error] PASSED [100%]", False),
        ("✔ locks the account after 3 failed logins", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_verdict_behind_a_pipe_decides_the_status(last, has_failed, user):
    passing = "".join(f"a.py::test_order_{n} PASSED\n" for n in range(400))
    assert shown(user.bash("./check | tail -500", passing + last)).startswith("failures reported") == has_failed


def test_a_tally_above_the_failures_belies_a_pipes_status():
    assert digest(real_output("mocha"), 0).startswith("failures reported")


def test_a_sentence_about_failed_things_is_no_tally():
    passes = [f"a.py::test_{word(n)} PASSED" for n in range(400)]
    assert digest([*passes, "importer rejected 3 failed rows as intended", "400 passed in 1s"], 0).startswith("exit 0")
