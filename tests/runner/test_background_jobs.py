"""A job in the background can be waited for and read, and ends with its server."""

import pytest
from support import eventually, handle, is_alive


@pytest.mark.parametrize("code", ["{}", "({}) &"])
def test_a_background_job_stays_readable_and_ends_with_the_server(code, user, server):
    loop = "sh -c 'echo $$'; until [ -e go ]; do sleep 0.05; done; echo later; exec sleep 100"
    reply = server.shell(code.format(loop.replace("echo $$", "echo $PPID")), background=True, timeout=700)
    assert reply.startswith("running in the background")
    user.write("go", "")
    eventually(lambda: "2: later" in server.call("ctx_read", source=handle(reply)))
    pid = server.read_all(handle(reply)).split("\n")[0]
    assert "still running" in server.read_all(handle(reply))
    assert is_alive(pid)
    server.close()
    eventually(lambda: not is_alive(pid))


def test_a_background_jobs_output_can_be_read_at_a_terminal_while_it_runs_and_afterwards(user, server):
    code = "until [ -e go ]; do sleep 0.05; done; echo 'port 80 is taken' >&2; sleep 100"
    label = handle(server.shell(code, background=True, timeout=100))
    user.write("go", "")
    eventually(lambda: "port 80 is taken" in user.cli("read", label))
    server.close()
    assert "port 80 is taken" in user.cli("read", label)


def test_a_background_job_is_waited_for_and_followed_and_its_end_told_once(user, server):
    code = "sleep 0.3; seq 50; echo listening on 80; until [ -e stop ]; do sleep 0.05; done; exit 4"
    reply = server.shell(code, background=True, until=r"listening on \d+")
    assert "`until` was seen" in reply

    tail = server.call("ctx_read", source=handle(reply), tail=2)
    assert tail.endswith("lines\n50: 50\n51: listening on 80\n52: [still running]")

    user.write("stop", "")
    notice = eventually(lambda: server.shell("true").partition("\n")[2])
    assert "has ended: exit 4" in notice
    assert server.shell("true") == "exit 0 (no output)"


def test_an_until_that_could_take_for_ever_is_refused(server):
    assert "Simplify" in server.shell("true", background=True, until=r"^(\w+ ?)+ready", error=True)


def test_an_until_that_is_not_seen_in_time_is_reported(server):
    assert "NOT seen" in server.shell("sleep 60", background=True, until="never(", timeout=200)


def test_the_next_start_removes_what_a_killed_server_left(user, server):
    living = user.serve()
    for one in server, living:
        one.shell("seq 400000; sleep 5", background=True, until="400000")
    server.process.kill()
    server.process.wait()
    assert len(list(user.temp.iterdir())) == 2
    user.serve()
    eventually(lambda: len(list(user.temp.iterdir())) == 1)
