"""Digests of what real tools printed for small broken projects (tests/outputs), in process."""

import json
import re

import pytest
from agents import Agent
from support import ROOT, noisy_log

import context_mode as cm


def output(name):
    return (ROOT / f"tests/outputs/{name}.txt").read_text()


def digest(text, code=1, **fields):
    """Each digest is also held to its size, and to quoting real lines in order."""
    text = text if isinstance(text, str) else "\n".join(text)
    given = cm.text_output(text, cm.Hint()).but(status=f"exit {code}", failed=bool(code), **fields)
    reply = cm.shrink(given, cm.Recipient(30_000, 30_000), lambda blocks: cm.discard(blocks) or "out-1").text
    quoted = [(int(number), line) for number, line in re.findall(r"(?m)^(\d+): (.*)$", reply)]
    assert (
        quoted == sorted(quoted) and len(reply.encode()) <= fields.get("budget", 0) + 6000 and "(the rest: " in reply
    ), reply[:300]
    assert all(part in text.split("\n")[number - 1] for number, line in quoted for part in line.split("…"))
    return reply


def word(number):
    return "".join("ghijklmnop"[int(digit)] for digit in str(number + 1000))


def chatter(count, first=0):
    """Lines that are all different, and say nothing."""
    return [" ".join(word(n * 9 + step) for step in range(7)) for n in range(first, first + count)]


@pytest.mark.parametrize("row", cm.SIGNS, ids=lambda row: row.example[:30])
def test_each_sign_knows_its_example_at_any_size(row, monkeypatch):
    assert row.word in row.example.lower() and row.pattern.search(row.example)
    assert cm.severity(row.example) == row.level
    monkeypatch.setattr(cm, "SAMPLE_ALL_LINES", 10)
    sample = cm.Sample()
    cm.discard(sample.watch(["\n".join([*chatter(200), row.example, *chatter(200, 200)])]))
    assert (row.example in [text for _, text, _ in sample.lines()]) == (row.level >= cm.WARNING)


@pytest.mark.parametrize(
    "line", ["0 failed", "test_error() in 0.1 s", "✓ raises an error", "  12 | error: x", "errors: 0"]
)
def test_what_is_no_failure(line):
    assert cm.severity(line) < cm.WARNING


@pytest.mark.parametrize("name", ["pytest-fixture", "pytest-fixture-short"])
def test_a_shared_cause_is_counted_and_hides_no_other(name):
    reply = digest(output(name), cap=1900)
    assert "ConnectionError: no database at pg://shop\n  (×60 like it)" in reply
    for fact in "test_order_0", "shop/db.py:2", "KeyError: 'fr'", "shop/tax.py:5", "JSONDecodeError", "shop/tax.py:9":
        assert fact in reply
    assert "2 failed, 1 passed, 60 errors" in reply


def test_a_tally_above_the_failures_is_shown_and_each_has_its_name_and_frame():
    reply = digest(output("mocha"), cap=2000)
    assert "26 failing" in reply and "40 passing" in reply
    names = re.findall(r"prices (\w+):\n\d+: +TypeError.*\n\d+: +at exports\.(\w+) \(cart\.js", reply)
    assert len(names) >= 5 and all(name == function for name, function in names)
    assert re.search(r"Not shown: \d+ more errors$", reply)


def test_what_is_left_out_is_counted_and_the_rare_cause_is_not():
    reply = digest(output("gcc"), cap=2000)
    assert "has no member named ‘high’" in reply and "‘amber_gain’ undeclared" in reply
    assert f"Not shown: {48 - reply.count(': error: ')} more errors" in reply


@pytest.mark.parametrize("name", ["jest", "vitest"])
def test_the_changed_lines_of_a_large_value(name):
    reply = digest(output(name), cap=1100)
    assert re.search(r'- +"field20b": 1005', reply) and re.search(r'\+ +"field20b": 1004', reply)


def test_a_verdict_after_a_diff_and_the_message_above_a_verdict():
    reply = digest(output("go"), cap=500)
    assert "--- FAIL: TestGolden" in reply and "tax_test.go:20: tax is 16, want 19\n233: --- FAIL: TestTax" in reply


def test_the_minority_of_a_plan_or_a_table_is_named():
    plan = output("terraform").split("\n")
    first, rest = (
        plan.index('  # terraform_data.web["web-0"] will be created'),
        plan.index("Terraform will perform the following actions:") + 1,
    )
    reply = digest([*plan[first : first + 140], *plan[rest:first], *plan[first + 140 :]], 0)
    assert all(f'["db-{n}"] will be destroyed' in reply for n in range(6)) and "6 to destroy" in reply
    rows = [
        f"api-{word(n)}-7d9f8c   1/1     {'Pending' if n % 17 == 8 else 'Running'}   0          {n}d"
        for n in range(170)
    ]
    reply = digest(["NAME                READY   STATUS    RESTARTS   AGE", *rows], 0, cap=7000, budget=1)
    assert all(row in reply for row in rows if "Pending" in row) and "(×10 with Pending)" in reply


@pytest.mark.parametrize(
    "line", ["a.c:3:5: ошибка: «x» не описан", "a.c:3:5: 错误：‘x’未声明", "KONFLIKT (Inhalt): in a.py"]
)
def test_errors_in_other_languages(line):
    assert line in digest([*chatter(300), line, *chatter(300, 300)], cap=700)


def among_chatter(*lines):
    return [*chatter(300), *lines, *chatter(300, 300)]


SIGNAL_CASES = {
    "tally": (among_chatter("  26 failing"), {"cap": 700}, "26 failing"),
    "standard error": ([*noisy_log(400).split("\n"), "[stderr]", *chatter(12)], {"cap": 700}, chatter(6)[1]),
    "intent": (noisy_log(900), {"code": 0, "intent": "request 777"}, "request 777 in"),
    "message": (output("pytest-fixture"), {"cap": 1000}, "ConnectionError: no database at pg://shop"),
    "names": (
        among_chatter(
            *(line for n in range(30) for line in [f"FAIL: test_{word(n)} (a.B)", "KeyError: 'a'", *chatter(40, 900)])
        ),
        {},
        f"FAIL: test_{word(20)}",
    ),
    "last errors": (
        [*[f"a.c:{n}:1: error: {line}" for n, line in enumerate(chatter(200))] * 2, *chatter(3)],
        {},
        "400: a.c:199:1",
    ),
    "frame": (output("pytest-fixture"), {"cap": 1000}, "shop/tax.py:9"),
    "values": (output("jest"), {"cap": 900}, '"field20b": 1004'),
    "minority": (
        [f"{word(n)}  {'idle' if n % 9 == 4 else 'busy'}  {n:40}" for n in range(200)],
        {"code": 0},
        f"{word(103)}  idle",
    ),
    "ending": ([*chatter(600), "the key is stale", *chatter(12, 700)], {}, "the key is stale"),
    "block": (among_chatter("error: cannot start", "the key is stale"), {}, "the key is stale"),
    "trouble": (among_chatter("the key is missing"), {}, "the key is missing"),
    "further examples": (
        among_chatter(*(line for n in range(3) for line in [f"error: cannot open disk {n}", *chatter(40, 900)])),
        {"budget": 12_000},
        "cannot open disk 2",
    ),
    "rare": (noisy_log(3000, "INFO leader moved to node west"), {"code": 0}, "leader moved"),
    "edges": ([str(n) for n in range(9000)], {"code": 0}, "\n20: 19\n"),
}


@pytest.mark.parametrize("name", sorted(cm.SIGNALS.keys() | SIGNAL_CASES.keys()))
def test_each_signal_shows_a_line_that_no_other_does(name, monkeypatch):
    text, fields, fact = SIGNAL_CASES[name]
    assert fact in digest(text, **fields)
    monkeypatch.delitem(cm.SIGNALS, name)
    assert fact not in digest(text, **fields)


def suite(*names):
    reports = (
        f"_____ test_{name} _____\n\n    def test_{name}():\n>       assert price('{name}') == 3\n"
        + "".join(f"        # the {name} case, note {n}\n" for n in range(6))
        + f"E       ValueError: no price for {name}\n\nshop/{name}.py:30: ValueError\n"
        for name in names
    )
    return "".join(reports) + f"===== {len(names)} failed in 0.{len(names)}s =====\n"


def test_a_rerun_starts_with_what_changed(user):
    agent, old = Agent(user), [word(n) for n in range(30)]

    def run(*names, by=agent):
        passes = "".join(f"a.py::test_{name} PASSED [ 50%]\n" for name in old if name not in names)
        return by.bash("pytest -v | cat", passes + suite(*names))

    first, again = run(*old), run(*old)
    assert "Since" not in first and len(again) < len(first) / 2
    assert again.split("\n")[1].startswith('Since source="out-1": 0 fixed, 0 new, 30 still failing.')
    changed = run(*old[1:15], "novel", *old[15:])
    assert f'Since source="out-2": 1 fixed (test_{old[0]}), 1 new (test_novel), 29 still failing.' in changed
    assert all(fact in changed for fact in ("no price for novel", "shop/novel.py:30", "price('novel') == 3"))
    assert f"test_{old[1]} _" in changed and f"no price for {old[1]}" not in changed
    assert "Since" not in run(*old, by=Agent(user, "helper"))
    agent.compact()
    assert f"no price for {old[1]}" in run(*old)


THIRTY = [word(n) for n in range(30)]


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


def test_each_status_is_a_cause_of_its_own():
    errors = [f"2026-01-05 10:00:{n:02} ERROR upstream answered {503 if n % 3 else 401} for /o/{n}" for n in range(30)]
    reply = digest(noisy_log(400, "INFO fine") + "\n".join(errors), 0)
    assert re.findall(r"(\d+) for .*\n  \(×(\d+) like it", reply) == [("401", "10"), ("503", "20")]


def test_a_sentence_about_failed_things_is_no_tally():
    passes = [f"a.py::test_{word(n)} PASSED" for n in range(400)]
    assert digest([*passes, "importer rejected 3 failed rows as intended", "400 passed in 1s"], 0).startswith("exit 0")


def test_a_field_may_be_a_number_or_its_text():
    rows = [json.dumps({"ms": "9000" if n == 7 else n}) for n in range(900)]
    assert "ms: 0..9000" in digest(rows, 0)


def test_a_fault_in_a_digest_costs_no_output(user):
    user.command = [*user.command[:-1], user.command[-1].replace("sys.exit(", "context_mode.digest = None; sys.exit(")]
    assert user.cli("run", "--", "sh", "-c", "seq 3000; exit 3", code=3).endswith("2999\n3000\n")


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


def test_an_odd_result_among_hundreds_is_in_the_digest():
    rows = [f"Checking svc{n} at the edge ... {'❌' if n == 217 else '✅'}" for n in range(400)]
    assert "svc217" in digest(rows) and "svc217" in digest(rows, 0)


def test_one_error_that_names_many_things_does_not_crowd_out_the_others():
    def report(n, message, place):
        return f"___ test_{word(n)} ___\n>   render()\nE   {message}\n{place}: Error\n"

    missing = [report(n, f"TemplateNotFound: {word(n)}.html", "shop/views.py:98") for n in range(120)]
    others = [report(n, f"ValueError: {word(n)} is no price", f"shop/{word(n)}.py:3") for n in range(200, 220)]
    reply = digest("".join(missing + others))
    assert "TemplateNotFound" in reply and reply.count("is no price") == 20


def test_tests_that_fail_in_one_helper_come_before_logged_errors():
    noise = [f"ERROR {line}" for line in chatter(200)]
    reports = [f"___ test_{n} ___\nE   AssertionError: {word(n)}\ntests/helpers.py:9: Error" for n in range(26)]
    assert digest([*noise, *reports]).count("AssertionError: ") == 26


def test_what_a_passing_test_logs_is_no_finding():
    logged = [f"    a_test.go:9: Expected: {word(n)}" for n in range(300)]
    failed = ["=== RUN   TestTax", "    a_test.go:5: tax is 16", "--- FAIL: TestTax (0.00s)"]
    reply = digest([*failed, "=== RUN   TestMap", *logged, "--- PASS: TestMap (0.00s)", "FAIL"])
    assert "tax is 16" in reply and reply.count("Expected") < 15
    logged[150] = "    a_test.go:9: ERROR no database, so the check is skipped"
    assert "no database" in digest(["=== RUN   TestMap", *logged, "--- PASS: TestMap (0.00s)", "PASS"], 0)


def test_a_tally_above_the_failures_belies_a_pipes_status():
    assert digest(output("mocha"), 0).startswith("failures reported")


def test_an_odd_one_among_many_alike_is_a_cause():
    reports = (f"___ test_{word(n)} ___\nE   assert {500 if n == 90 else 401} == 200\na.py:3: X\n" for n in range(200))
    assert "assert 500 == 200" in digest("".join(reports))
    names = (f"FAILED a.py::test_x[{n}] - KeyError: '{'RARE' if n == 120 else 'USUAL'}'" for n in range(250))
    assert "'RARE'" in (reply := digest(names)) and "(×249 like it)" in reply


def test_a_minority_whose_cells_have_numbers_in_them():
    rows = (
        f"{word(n)}   shop/api:1   {'Exited (137)' if n % 40 == 30 else 'Up'} {n} hours   {n:30}" for n in range(200)
    )
    assert "(×5 with Exited)" in digest(rows, 0)


def test_a_line_that_only_sounds_bad_is_found_at_any_size(monkeypatch):
    monkeypatch.setattr(cm, "SAMPLE_ALL_LINES", 10)
    assert "cannot find -lssl" in digest(among_chatter("ld: cannot find -lssl"))


def test_without_hooks_a_rerun_is_compared_but_comes_in_full(user, server):
    user.write("out", suite(*map(word, range(30))))
    server.shell("cat out; exit 1", error=True)
    again = server.shell("cat out; exit 1", error=True)
    assert "0 fixed, 0 new, 30 still failing" in again and f"no price for {word(0)}" in again


def test_mavens_closing_advice_is_no_cause():
    error = [
        "[ERROR] /shop/src/Cart.java:[4,24] cannot access org.tax.Rate",
        "[ERROR]   class file has wrong version 55.0, should be 52.0",
    ]
    advice = [
        "[ERROR] -> [Help 1]",
        "[ERROR] Re-run Maven using the -X switch to enable full debug logging.",
        "[ERROR] ",
        "[ERROR] [Help 1] http://example.org/MAVEN/MojoFailureException",
    ]
    lines = [cm.GradedLine(number, text, 1, cm.severity(text)) for number, text in enumerate([*error, *advice], 1)]
    assert len(cm.causes_in(lines)) == 1
    assert [line.number for line in lines if line.has(cm.ADVICE)] == [3, 4, 6]
