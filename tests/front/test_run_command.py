"""`context-mode run` at a terminal: it prints a digest, and otherwise acts as the command would."""

import os
import signal
import subprocess

import pytest
from support import eventually, handle, is_alive, noisy_log

pytest_plugins = ["shared_server"]


@pytest.fixture(scope="module")
def printed(module_user):
    """What `run` prints for a command that shows a log and exits with 5, as `run` then must."""
    module_user.write("app.log", noisy_log())
    return module_user.cli("run", "--", "sh", "-c", "cat app.log; exit 5", code=5)


def test_run_prints_the_digest_and_exits_as_the_command_did(printed):
    assert printed.startswith("exit 5 · 3,000 lines")
    assert "order 7731" in printed


def test_the_output_can_be_read_afterwards(printed, module_user):
    assert "8: 2026-01-05 10:00:07" in module_user.cli("read", handle(printed), "8")


def test_the_output_can_be_searched_afterwards(printed, module_user):
    assert "order 7731" in module_user.cli("search", "payment", "order")


def test_with_no_command_its_input_is_digested(user):
    assert "order 7731" in user.cli("run", stdin=noisy_log())


def test_the_command_gets_the_input(user):
    assert user.cli("run", "--", "cat", stdin="piped") == "exit 0\npiped\n"


def test_a_missing_program_exits_as_in_a_shell(user):
    assert "cannot run no-such-program" in user.cli("run", "--", "no-such-program", code=127)


def test_a_killed_command_exits_as_in_a_shell(user):
    assert "SIGTERM" in user.cli("run", "--", "sh", "-c", "kill $$", code=143)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_prints_what_it_has_and_leaves_nothing(number, user):
    script = "trap 'echo tidied; exit' TERM; echo partial; sleep 99 & echo $! > new; mv new pid; wait"
    options = {"cwd": user.project, "env": user.env, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen([*user.command, "run", "--", "sh", "-c", script], **options) as run:
        eventually((user.project / "pid").exists)
        run.send_signal(number)
        assert run.stdout.read() == b"interrupted\npartial\ntidied\n"
        assert run.wait() == 128 + number
    assert not is_alive((user.project / "pid").read_text().strip())
    assert not os.listdir(user.temp)


def test_a_daemon_started_through_run_lives(user):
    pid = int(user.cli("run", "--", "sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!").split()[-1])
    assert is_alive(pid)
    os.kill(pid, 9)
    eventually(lambda: not is_alive(pid))


def test_a_daemon_that_goes_on_printing_lives(user):
    user.cli("run", "--", "sh", "-c", "(until [ -e go ]; do sleep 0.1; done; echo late; touch lived) &")
    user.write("go", "")
    eventually((user.project / "lived").exists)


def test_a_fault_in_a_digest_costs_no_output(user):
    user.command = [*user.command[:-1], user.command[-1].replace("sys.exit(", "context_mode.digest = None; sys.exit(")]
    assert user.cli("run", "--", "sh", "-c", "seq 3000; exit 3", code=3).endswith("2999\n3000\n")
