"""Passing and progress lines become a count, but only those that a runner itself marks so."""

import random
import re

import pytest
from digests import delivered, shown
from sample_outputs import numbered, real_output
from support import handle

import context_mode as cm


@pytest.mark.parametrize("mark", cm.RUNNER_MARKS, ids=lambda mark: mark.example[:30])
def test_each_mark_knows_its_example(mark):
    assert cm.runners_marks([mark.example, "Tests: 1 passed"])[0][0] == mark.says


def test_passing_lines_become_a_count_and_are_stored(user, server):
    passes = "".join(f"test_cart.py::test_{n} PASSED{' ' * 30}[ 50%]\n" for n in range(40))
    failure = ["test_cart.py::test_tax FAILED", "E   assert 'a    b' == 'a b'", "=" * 30 + " 1 failed " + "=" * 30]
    text = passes + "\n".join(failure)
    folded = shown(user.bash("pytest -v | tail -50", text))
    assert folded.splitlines()[1:5] == ["[39 more passing or progress lines]", *failure]
    assert server.read_all(handle(folded)) == text


def test_the_steps_of_a_cmake_build_become_a_count(user):
    steps = (
        f"[ {n}%] {step} part{n}\n"
        for n in range(30)
        for step in ("Building C object", "Linking C executable", "Built target")
    )
    assert "[89 more passing or progress lines]" in shown(user.bash("make", "".join(steps)))


@pytest.mark.parametrize("name", ["go", "jest", "vitest", "mocha"])
def test_a_real_runners_passes_are_counted(name):
    printed = real_output(name).split("\n")
    folded = cm.fold_routine(printed)
    counts = [int(count) for count in re.findall(r"(?m)^\[(\d+) (?:more passing|lines that)", "\n".join(folded))]
    assert sum(counts) > 30
    assert len(folded) - len(counts) + sum(counts) == len(printed)


def test_a_test_that_was_announced_and_never_passed_stays():
    text = numbered("=== RUN   TestLine{0}\n--- PASS: TestLine{0} (0.00s)") + "=== RUN   TestHangs\n"
    assert "=== RUN   TestHangs" in delivered("go test -v", text)
    assert "TestLine9" not in delivered("go test -v", text)


def test_a_namesakes_pass_does_not_hide_the_test_that_died():
    passes = numbered("=== RUN   TestLine{0}\n--- PASS: TestLine{0} (0.00s)")
    text = f"{passes}=== RUN   TestLine1\nFAIL\tshop/b\t0.01s\n{passes}"
    assert "=== RUN   TestLine1\nFAIL" in delivered("go test -v ./...", text, failed=True)


def test_a_test_with_a_remark_is_no_plain_pass():
    text = numbered("✔ adds up order {} (1ms)") + "✔ refunds (1ms) # not written yet\nℹ pass 30\n"
    assert "not written yet" in delivered("node --test", text)


LIKE_LINES = [
    "Checking svc{} ... ok",
    "Checking service {} at https://example.com/health ... done",
    "Fetching https://example.com/assets/{}.tar.gz: 200 OK",
    "Downloading https://example.com/assets/{}.tar.gz",
    "Setting up tenant {} in region west",
    "Compiling report {} for the board",
    "ok {} rows copied",
    "✓ certificate {} is valid for 90 days",
    "PASS rule {} score 98",
    "[ OK ] unit {} started",
    "model{} accuracy: 91% (91/100)",
    "ok  \tshop/p{}\t0.003s\tcoverage: 100.0% of statements",
]
ODD_WORDS = ["❌", "[DOWN]", "404", "EXPIRED", ": 3 issues", "12%", "0", "zzz", "-", "ÜBERFÄLLIG", "?"]


def with_an_odd_one(chance, template):
    """Like lines, in one of which a word is swapped for an odd one; and that line."""
    rows = [template.format(n) for n in range(chance.randint(10, 60))]
    at = chance.randrange(len(rows))
    words_and_gaps = re.split(r"(\s+)", rows[at])
    words_and_gaps[2 * chance.randrange(len(words_and_gaps) // 2 + 1)] = chance.choice(ODD_WORDS)
    rows[at] = "".join(words_and_gaps)
    return rows, rows[at]


@pytest.mark.parametrize("seed", range(3))
def test_a_line_that_differs_survives_unless_a_runner_marks_it(seed):
    chance = random.Random(seed)
    for template in LIKE_LINES * 8:
        rows, odd = with_an_odd_one(chance, template)
        assert odd in delivered("./check", "\n".join(rows), failed=chance.random() < 0.5).split("\n")
    for mark in cm.RUNNER_MARKS * 3:
        rows, odd = with_an_odd_one(chance, mark.example)
        rows.append("Tests: 1 passed")
        assert odd in delivered("make", "\n".join(rows)).split("\n") or cm.runners_marks([odd, rows[-1]])[0][0]
