"""A digest counts failures that are alike, and hides no cause behind another."""

import re

import pytest
from digests import digest
from sample_outputs import chatter, real_output, word
from support import noisy_log

pytest_plugins = ["digest_fixtures"]


@pytest.mark.parametrize("name", ["pytest-fixture", "pytest-fixture-short"])
def test_a_shared_cause_is_counted_and_hides_no_other(name):
    reply = digest(real_output(name), cap=1900)
    assert "ConnectionError: no database at pg://shop\n  (×60 like it)" in reply
    for fact in "test_order_0", "shop/db.py:2", "KeyError: 'fr'", "shop/tax.py:5", "JSONDecodeError", "shop/tax.py:9":
        assert fact in reply
    assert "2 failed, 1 passed, 60 errors" in reply


def test_a_tally_above_the_failures_is_shown_and_each_has_its_name_and_frame():
    reply = digest(real_output("mocha"), cap=2000)
    assert "26 failing" in reply
    assert "40 passing" in reply
    names = re.findall(r"prices (\w+):\n\d+: +TypeError.*\n\d+: +at exports\.(\w+) \(cart\.js", reply)
    assert len(names) >= 5
    for name, function in names:
        assert name == function
    assert re.search(r"Not shown: \d+ more errors$", reply)


def test_what_is_left_out_is_counted_and_the_rare_cause_is_not():
    reply = digest(real_output("gcc"), cap=2000)
    assert "has no member named ‘high’" in reply
    assert "‘amber_gain’ undeclared" in reply
    assert f"Not shown: {48 - reply.count(': error: ')} more errors" in reply


@pytest.mark.parametrize("name", ["jest", "vitest"])
def test_the_changed_lines_of_a_large_value_are_shown(name):
    reply = digest(real_output(name), cap=1100)
    assert re.search(r'- +"field20b": 1005', reply)
    assert re.search(r'\+ +"field20b": 1004', reply)


def test_a_verdict_is_shown_after_a_diff_and_with_the_message_above_it():
    reply = digest(real_output("go"), cap=500)
    assert "--- FAIL: TestGolden" in reply
    assert "tax_test.go:20: tax is 16, want 19\n233: --- FAIL: TestTax" in reply


def test_each_status_is_a_cause_of_its_own():
    errors = [f"2026-01-05 10:00:{n:02} ERROR upstream answered {503 if n % 3 else 401} for /o/{n}" for n in range(30)]
    reply = digest(noisy_log(400, "INFO fine") + "\n".join(errors), 0)
    assert re.findall(r"(\d+) for .*\n  \(×(\d+) like it", reply) == [("401", "10"), ("503", "20")]


def test_one_error_that_names_many_things_does_not_crowd_out_the_others():
    def report(n, message, place):
        return f"___ test_{word(n)} ___\n>   render()\nE   {message}\n{place}: Error\n"

    missing = [report(n, f"TemplateNotFound: {word(n)}.html", "shop/views.py:98") for n in range(120)]
    others = [report(n, f"ValueError: {word(n)} is no price", f"shop/{word(n)}.py:3") for n in range(200, 220)]
    reply = digest("".join(missing + others))
    assert "TemplateNotFound" in reply
    assert reply.count("is no price") == 20


def test_tests_that_fail_in_one_helper_come_before_logged_errors():
    noise = [f"ERROR {line}" for line in chatter(200)]
    reports = [f"___ test_{n} ___\nE   AssertionError: {word(n)}\ntests/helpers.py:9: Error" for n in range(26)]
    assert digest([*noise, *reports]).count("AssertionError: ") == 26


def logged_by_a_test():
    return [f"    a_test.go:9: Expected: {word(n)}" for n in range(300)]


def test_what_a_passing_test_logs_is_no_finding():
    failed = ["=== RUN   TestTax", "    a_test.go:5: tax is 16", "--- FAIL: TestTax (0.00s)"]
    reply = digest([*failed, "=== RUN   TestMap", *logged_by_a_test(), "--- PASS: TestMap (0.00s)", "FAIL"])
    assert "tax is 16" in reply
    assert reply.count("Expected") < 15


def test_an_error_that_a_passing_test_logs_is_shown_where_nothing_failed():
    logged = logged_by_a_test()
    logged[150] = "    a_test.go:9: ERROR no database, so the check is skipped"
    assert "no database" in digest(["=== RUN   TestMap", *logged, "--- PASS: TestMap (0.00s)", "PASS"], 0)


def test_an_odd_number_among_like_reports_is_a_cause():
    reports = (f"___ test_{word(n)} ___\nE   assert {500 if n == 90 else 401} == 200\na.py:3: X\n" for n in range(200))
    assert "assert 500 == 200" in digest("".join(reports))


def test_an_odd_name_among_like_summaries_is_a_cause():
    reply = digest(f"FAILED a.py::test_x[{n}] - KeyError: '{'RARE' if n == 120 else 'USUAL'}'" for n in range(250))
    assert "'RARE'" in reply
    assert "(×249 like it)" in reply


def test_a_linters_findings_are_one_cause_for_each_rule(job_digest):
    rules = {"no-undef": "'{}' is not defined", "no-unused-vars": "'{}' is never used", "eqeqeq": "Use === for {}"}
    lines = []
    for file in range(12):
        lines += ["", f"/work/src/{word(file)}.js"]
        for n, rule in enumerate([*rules] * 5):
            lines.append(f"  {n}:1  error  {rules[rule].format(word(file * 20 + n))}  {rule}")
    assert job_digest([*lines, "", "✖ 180 problems (180 errors, 0 warnings)"]).count("(×60 like it)") == 3


def test_a_chain_with_another_root_is_another_cause(job_digest):
    lines = []
    for n in range(60):
        root = "IsADirectoryError: /tmp" if n == 47 else "FileNotFoundError: /nope/settings"
        lines += [
            f"ERROR: test_{word(n)} (a.B)",
            "Traceback (most recent call last):",
            '  File "a.py", line 6, in load',
        ]
        lines += [root, "", "Traceback (most recent call last):", '  File "a.py", line 7, in load']
        lines += ["RuntimeError: load failed", ""]
    assert "IsADirectoryError" in job_digest(lines)


def test_a_build_tools_closing_advice_is_no_cause(job_digest):
    errors = [f"[ERROR] /work/{word(n)}.java:[{n},4] no symbol {word(n)}" for n in range(200)]
    advice = ["[ERROR] ", "[ERROR] Re-run Maven using the -X switch to enable full debug logging.", "[ERROR] "]
    assert ": [ERROR] \n" not in job_digest([*errors, *advice, "[INFO] BUILD FAILURE"])
