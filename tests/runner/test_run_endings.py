"""However a run ends, the reply says how and has what was printed."""

import pytest
from needed_programs import require
from support import eventually, is_alive

pytest_plugins = ["shared_server"]

each_failure = pytest.mark.parametrize(
    ("ending", "status"), [("exit 1", "exit 1"), ("kill -SEGV $$", "killed by SIGSEGV (signal 11)")]
)


@each_failure
def test_a_failure_comes_with_both_streams(ending, status, shared_server):
    reply = shared_server.shell(f"echo out; echo careful >&2; {ending}", error=True)
    assert reply == f"{status}\nout\n[stderr]\ncareful"


@each_failure
def test_a_digest_hides_no_failure(ending, status, shared_server):
    reply = shared_server.shell(f"seq 9000; echo careful > /dev/stderr; {ending}", error=True)
    assert reply.startswith(status)
    assert "9002: careful" in reply
    assert "9000: 9000" in reply


def test_a_timeout_returns_what_was_printed(user):
    reply = user.serve(CONTEXT_MODE_TIMEOUT_MS="1500").shell("echo started; sleep 9999", error=True)
    assert reply == "timed out after 1.5 s; pass a larger `timeout` (ms), or `background`\nstarted"


@pytest.mark.slow
def test_output_without_end_is_shrunk_while_it_comes(server):
    reply = server.shell("seq 400000; echo ERROR late >&2; sleep 60", timeout=3000, error=True)
    assert reply.startswith("timed out after 3 s")
    assert "400,002 lines" in reply
    assert "ERROR late" in reply


@pytest.mark.parametrize("start", ["sleep 100 &", "setsid sleep 100 &"])
def test_a_child_that_holds_the_pipe_does_not_hold_the_reply(start, user, server):
    require(user, start.split()[0])
    pid = server.shell(f"{start} echo $!").split("\n")[1]
    server.close()
    eventually(lambda: not is_alive(pid))
