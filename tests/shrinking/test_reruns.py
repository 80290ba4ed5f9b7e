"""The digest of a second run says what has changed, and calls fixed only what it saw pass."""

import re

import pytest
from agents import Agent
from sample_outputs import suite, word
from support import handle

pytest_plugins = ["digest_fixtures"]

THIRTY = [word(n) for n in range(30)]


def test_a_rerun_starts_with_what_changed(user):
    agent = Agent(user)

    def run(*failing, by=agent):
        passes = "".join(f"a.py::test_{name} PASSED [ 50%]\n" for name in THIRTY if name not in failing)
        return by.bash("pytest -v | cat", passes + suite(*failing))

    first = run(*THIRTY)
    assert "Since" not in first

    again = run(*THIRTY)
    assert len(again) < len(first) / 2
    assert again.split("\n")[1].startswith('Since source="out-1": 0 fixed, 0 new, 30 still failing.')

    changed = run(*THIRTY[1:15], "novel", *THIRTY[15:])
    assert f'Since source="out-2": 1 fixed (test_{THIRTY[0]}), 1 new (test_novel), 29 still failing.' in changed
    assert "no price for novel" in changed
    assert "shop/novel.py:30" in changed
    assert "price('novel') == 3" in changed
    assert f"test_{THIRTY[1]} _" in changed
    assert f"no price for {THIRTY[1]}" not in changed

    assert "Since" not in run(*THIRTY, by=Agent(user, "helper"))

    agent.compact()
    assert f"no price for {THIRTY[1]}" in run(*THIRTY)


@pytest.mark.parametrize(
    "later",
    [
        suite(*THIRTY[1:]) + "!!! stopping after 29 failures !!!",
        suite(*THIRTY[1:]) + "Killed",
        suite(*THIRTY[1:]),
        f"a.py::test_{THIRTY[0]} SKIPPED (later)\n" + suite(*THIRTY[1:]),
        f"a.py::test_{THIRTY[0]} XFAIL\na.py::test_{THIRTY[0]}_too PASSED\n" + suite(*THIRTY[1:]),
    ],
    ids=["stopped", "killed", "gone", "skipped", "expected to fail"],
)
def test_only_a_test_that_is_seen_to_pass_is_called_fixed(later, user):
    agent = Agent(user)
    agent.bash("make test | cat", suite(*THIRTY))
    changes = agent.bash("make test | cat", later).split("\n")[1]
    assert re.match(rf'Since source="out-1": 0 fixed, \d+ no longer reported but not .+ \(test_{THIRTY[0]}', changes)


@pytest.mark.parametrize(
    ("entry", "tally"),
    [
        (
            "Failure:\nA#test_{0} [a_test.rb:4]:\nExpected: 'the price of {0}'\n  Actual: nil\n\n",
            "200 runs, 200 failures",
        ),
        ("error[E0308]: mismatched types\n --> {0}.rs:3:5\n  |\n3 |     {0}\n\n", "error: aborting due to 200 errors"),
        ("a.c:1:25: error: '{0}_gain' undeclared (first use in this function)\n", ""),
        ("not ok 1 - {0} is priced as the long catalogue says that it is to be\n", "# fail 350"),
    ],
    ids=["no names", "one name", "no tally", "another tally"],
)
def test_failures_are_counted_only_where_the_list_is_sure(entry, tally, user):
    agent, text = Agent(user), "".join(entry.format(word(n)) for n in range(200)) + tally + "\nmake: *** [all] Error 1"
    agent.bash("make | cat", text)
    again = agent.bash("make | cat", text)
    assert 'source="out-2"' in again
    assert "still failing" not in again


def test_a_namesake_in_another_file_is_a_new_failure(user):
    def run(file):
        listed = [*(f"a.py::test_{name}" for name in THIRTY), f"{file}::test_login"]
        summary = "".join(f"FAILED {name}\n" for name in listed)
        return agent.bash("pytest | cat", suite(*THIRTY, "login") + f"\n{summary}== 31 failed in 1s ==")

    agent = Agent(user)
    run("a.py")
    assert "1 new (b.py::test_login), 30 still failing" in run("b.py")


def test_a_parent_whose_subtest_is_skipped_is_not_fixed(user):
    agent, passes = Agent(user), "".join(f"--- PASS: Test{word(n)} (0.00s)\n" for n in range(400))
    ending = "--- FAIL: TestTax (0.00s)\nFAIL\n"
    agent.bash("go test | cat", f"{passes}--- FAIL: TestDB (0.00s)\n    --- FAIL: TestDB/up (0.00s)\n{ending}")
    later = f"{passes}--- PASS: TestDB (0.00s)\n    --- SKIP: TestDB/up (0.00s)\n{ending}"
    assert ": 0 fixed, 2 no longer reported" in agent.bash("go test | cat", later)


def test_a_name_that_two_tests_share_proves_nothing(user):
    agent, namesake = Agent(user), f"b.py::test_{THIRTY[0]} PASSED\n"
    agent.bash("pytest | cat", namesake + suite(*THIRTY))
    assert ": 0 fixed, " in agent.bash("pytest | cat", namesake + suite(*THIRTY[1:]))


@pytest.mark.parametrize(
    ("old", "new"), [("db:5432", "db:5433"), ("10s", "20s"), ("0x1f", "0x7f"), ("/tmp/a", "/tmp/b")]
)
def test_a_value_that_has_changed_is_shown_on_a_rerun(old, new, user):
    agent, text = Agent(user), suite(*THIRTY)
    agent.bash("pytest | cat", text.replace(f"no price for {THIRTY[7]}", f"got '{old}'"))
    assert f"got '{new}'" in agent.bash("pytest | cat", text.replace(f"no price for {THIRTY[7]}", f"got '{new}'"))


def test_without_hooks_a_rerun_is_compared_but_comes_in_full(shared_user, shared_server):
    shared_user.write("out", suite(*map(word, range(30))))
    shared_server.shell("cat out; exit 1", error=True)
    again = shared_server.shell("cat out; exit 1", error=True)
    assert "0 fixed, 0 new, 30 still failing" in again
    assert f"no price for {word(0)}" in again


def test_a_rerun_with_no_hooks_shows_the_new_failure_in_full(job_digest):
    old = [word(n) for n in range(60)]
    first = job_digest(suite(*old))
    again = job_digest(suite(*old, "novel"))
    assert f'Since source="{handle(first)}": 0 fixed, 1 new (test_novel)' in again
    assert "no price for novel" in again
