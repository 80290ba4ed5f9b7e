"""`ctx_batch_execute` runs several commands, and gives one reply."""

import json

import pytest
from support import noisy_log

pytest_plugins = ["shared_server"]


@pytest.fixture
def batch_reply(shared_user, shared_server):
    """The reply to four commands, the last of which prints a log, and to one query."""
    shared_user.write("app.log", noisy_log())
    commands = [
        "for n in 1 2; do echo $n; done",
        {"label": "check", "command": "if true; then (exit 4); fi"},
        "cat <<EOF\nhere\nEOF",
        {"label": "log", "command": "cat app.log"},
    ]
    return shared_server.call("ctx_batch_execute", commands=json.dumps(commands), queries="request 2222")


def test_a_batch_is_plain_shell_with_a_status_each(batch_reply):
    assert batch_reply.startswith("## cmd_1: exit 0\n1\n2\n\n## check: exit 4 (no output)\n\n## cmd_3: exit 0\nhere\n")


def test_a_batch_digests_a_log_and_answers_its_queries(batch_reply):
    assert "order 7731" in batch_reply
    assert "served request 2222 in" in batch_reply


def test_even_a_small_output_of_a_batch_can_be_searched(batch_reply, shared_server):
    assert "1: here" in shared_server.search("here", source="batch:cmd_3")


def test_a_batch_runs_side_by_side(shared_server):
    waiting = ["until [ -e b ]; do sleep 0.02; done; echo first", "touch b; echo second"]
    reply = shared_server.call("ctx_batch_execute", commands=waiting, concurrency="2")
    assert reply == "## cmd_1: exit 0\nfirst\n\n## cmd_2: exit 0\nsecond"


def test_commands_in_a_row_share_one_timeout(shared_server):
    reply = shared_server.call("ctx_batch_execute", commands=["sleep 99", "echo late"], timeout=300, error=True)
    assert "cmd_1: timed out" in reply
    assert "cmd_2: not run" in reply


def test_a_small_batch_is_whole_however_it_is_divided(shared_server):
    reply = shared_server.call("ctx_batch_execute", commands=["seq 1300", *["true"] * 19])
    assert "\n".join(map(str, range(1, 1301))) in reply


def test_a_batch_fits_the_hosts_limit(server):
    server.initialize(name="Visual Studio Code")
    reply = server.call("ctx_batch_execute", commands=["seq 3000"] * 12)
    assert len(reply.encode()) < 8000
    assert reply.count("3000: 3000") == 12
