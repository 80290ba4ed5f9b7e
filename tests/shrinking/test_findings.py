"""Which findings a digest shows, and with what. The outputs are made up here, in the forms that real tools print."""

import re

import pytest
from support import handle
from test_causes import chatter, suite, word


@pytest.fixture
def digest(user, server):
    def digest(lines, code=1, command="sh job"):
        user.write("output", lines if isinstance(lines, str) else "\n".join(lines) + "\n")
        user.write("job", f"cat output; exit {code}")
        reply = server.shell(command, error=bool(code))
        assert "(the rest: " in reply
        return reply

    return digest


def test_an_error_among_the_tails_of_several_logs_stands_under_its_own_file(user, server):
    for file in range(8):
        lines = [f"2026-01-05 10:00:{n:02} INFO worker {file} served request {n} in {n} ms" for n in range(40)]
        if file == 4:
            lines[25] = "2026-01-05 10:00:25 ERROR the ledger is locked"
        user.write(f"logs/worker-{file}.log", "\n".join(lines) + "\n")
    reply = server.shell("tail -n 40 logs/*.log")
    assert reply.partition("the ledger is locked")[0].rpartition("==> ")[2].startswith("logs/worker-4.log")


def test_each_changed_host_stands_under_its_own_task(digest):
    lines = []
    for n in range(90):
        state = "changed" if n in (20, 47, 71) else "ok"
        lines += [f"TASK [web : set up {word(n)}] ".ljust(80, "*"), f"{state}: [web1]", ""]
    reply = digest([*lines, "PLAY RECAP ".ljust(80, "*"), "web1 : ok=90 changed=3 unreachable=0 failed=0"], 0)
    for n in 20, 47, 71:
        assert re.search(rf"set up {word(n)}\] \*+\n\d+: changed: ", reply)


def test_the_words_of_sentences_are_no_minority(digest):
    rows = [f"build step {n} done in {n % 7} s for target alpha" for n in range(300)]
    hints = ["hint: Using 'master' as the name of the initial branch. This default branch name"] * 2
    hints += ["The just-created branch can be renamed via this command, and then pushed"] * 3
    assert " with " not in digest([*rows[:100], *hints, *rows[100:]], 0)


def test_a_table_counts_each_value_of_a_status(digest):
    states = ["success"] * 8 + ["error", "timeout"]
    reply = digest(["id,status,ms", *(f"request-{n},{states[n % 10]},{n * 7}" for n in range(500))], 0)
    assert 'status: "success" ×400 | "error" ×50 | "timeout" ×50' in reply


def test_every_error_of_a_linter_comes_before_its_style_notes(digest):
    notes = [f"shop/{word(n)}.py:{n}:0: C0{100 + n % 23}: Name {word(n)} is not {word(n % 23)}" for n in range(230)]
    errors = [
        "shop/a.py:9:4: E1120: No value for argument 'rate' in function call (no-value-for-parameter)",
        "shop/b.py:3:0: E0401: Unable to import 'ledger' (import-error)",
        "shop/c.py:7:8: E0602: Undefined variable 'total' (undefined-variable)",
    ]
    reply = digest([*notes[:40], errors[0], *notes[40:120], errors[1], *notes[120:200], errors[2], *notes[200:]], 2)
    assert [error for error in errors if error not in reply] == []


def test_a_linters_findings_are_one_cause_for_each_rule(digest):
    rules = {"no-undef": "'{}' is not defined", "no-unused-vars": "'{}' is never used", "eqeqeq": "Use === for {}"}
    lines = []
    for file in range(12):
        lines += ["", f"/work/src/{word(file)}.js"]
        for n, rule in enumerate([*rules] * 5):
            lines.append(f"  {n}:1  error  {rules[rule].format(word(file * 20 + n))}  {rule}")
    assert digest([*lines, "", "✖ 180 problems (180 errors, 0 warnings)"]).count("(×60 like it)") == 3


def test_the_rarest_notes_are_those_shown_beside_an_error(digest):
    common = [f"docs/a.rst:{n}: WARNING: target not found: {word(n)} [ref.{word(n % 9)}]" for n in range(180)]
    rare = "docs/index.rst:53: WARNING: toctree names a document that is not there [toc.not_readable]"
    assert rare in digest([rare, *common[:90], "docs/b.rst:9: ERROR: Unknown directive type", *common[90:]])


def test_an_xml_report_gives_each_failure_with_its_test(digest):
    cases = [f'<testcase classname="shop.Cart" name="test_{word(n)}" time="0.01"/>' for n in range(650)]
    for n, message in (300, "expected 3 but was 4"), (555, "the tax table is empty"):
        cases[n] = f'{cases[n][:-2]}><failure message="{message}">at Cart.java:{n}</failure></testcase>'
    reply = digest(['<?xml version="1.0"?>', '<testsuite tests="650">', *cases, "</testsuite>"], 0, "cat output")
    assert f'name="test_{word(300)}" time="0.01"> … <failure message="expected 3 but was 4">' in reply
    assert f'name="test_{word(555)}" time="0.01"> … <failure message="the tax table is empty">' in reply


def test_a_long_error_keeps_both_its_ends(digest):
    error = f"ERROR cannot save the order: {' > '.join(chatter(40))}: the disk quota is used up"
    reply = digest([*chatter(300), error, *chatter(300, 300)])
    assert "ERROR cannot save the order" in reply
    assert "the disk quota is used up" in reply


def test_colour_codes_that_are_written_out_hide_no_error(digest):
    stamp = "lint\tRun checks\t2026-01-05T10:00:00.1000000Z "
    script = ["##[group]Run npm run check", *(f'^[[36;1mecho "error: step {n} failed"^[[0m' for n in range(6))]
    errors = [f"^[[96msrc/{word(n)}.ts^[[0m:^[[93m9^[[0m - ^[[91merror^[[0m TS230{n}: no {word(n)}" for n in range(3)]
    lines = [
        *script,
        "##[endgroup]",
        *(f"  {line}" for line in chatter(100)),
        *errors,
        "",
        *chatter(100, 100),
        "",
        "Found 3 errors.",
    ]
    reply = digest([stamp + line for line in lines], 0)
    assert [error for error in errors if error not in reply] == []
    assert "step 3 failed" not in reply


def test_each_failed_test_is_named_before_any_source(digest):
    names = [word(n) for n in range(9)]
    source = [f"        The docstring goes on: {line}" for line in chatter(30)]
    reports = [suite(name).split("\n")[:-2] for name in names]
    lines = [line for report in reports for line in [*report[:3], *source, *report[3:]]]
    summary = [f"FAILED tests/test_shop.py::test_{name} - ValueError" for name in names]
    reply = digest([*lines, "===== short test summary info =====", *summary, "===== 9 failed in 0.9s ====="])
    assert [line for line in summary if line not in reply] == []


def test_ctest_names_its_failures_and_not_what_it_starts(digest):
    lines, failed = [], range(7, 120, 14)
    for n in range(120):
        verdict = "***Failed" if n in failed else "   Passed"
        lines += [f"        Start {n}: {word(n)}", f"{n}/120 Test #{n}: {word(n)} {'.' * 30}{verdict}    0.01 sec"]
    listed = [f"\t {n} - {word(n)} (Failed)" for n in failed]
    reply = digest([*lines, "", "The following tests FAILED:", *listed, "Errors while running CTest"], 8)
    assert [line for line in listed if line not in reply] == []
    assert "Start " not in reply


def test_a_rerun_with_no_hooks_shows_the_new_failure_in_full(digest):
    old = [word(n) for n in range(60)]
    first = digest(suite(*old))
    again = digest(suite(*old, "novel"))
    assert f'Since source="{handle(first)}": 0 fixed, 1 new (test_novel)' in again
    assert "no price for novel" in again


def test_a_digest_stops_when_the_failure_is_explained(digest):
    reply = digest([*chatter(300), *suite("lone").split("\n")[:-2], *chatter(300, 300), "1 failed in 0.1s"])
    assert "no price for lone" in reply
    assert len(reply.encode()) < 3700


def test_a_build_tools_closing_advice_is_no_cause(digest):
    errors = [f"[ERROR] /work/{word(n)}.java:[{n},4] no symbol {word(n)}" for n in range(200)]
    advice = ["[ERROR] ", "[ERROR] Re-run Maven using the -X switch to enable full debug logging.", "[ERROR] "]
    assert ": [ERROR] \n" not in digest([*errors, *advice, "[INFO] BUILD FAILURE"])


def test_a_review_on_a_terminals_screen_is_reading(user):
    review = [
        f"● {n}. In shop/{word(n)}.py:{n} the call {line} would fail, so guard it."
        for n, line in enumerate(chatter(110))
    ]
    assert user.bash("tmux capture-pane -p -S -300 -t review", "\n".join(review)) == {}


def test_a_chain_with_another_root_is_another_cause(digest):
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
    assert "IsADirectoryError" in digest(lines)


@pytest.fixture
def compiled(user, server):
    def compiled(compiler, name, source):
        if not user.has(compiler):
            pytest.skip(f"needs {compiler}")
        user.write(name, source)
        return server.shell(f"{compiler} -Wall -c {name}", error=True)

    return compiled


def test_a_compilers_error_stands_under_its_own_function(compiled):
    bodies = ("return missing;" if n == 33 else "int unused; return 0;" for n in range(70))
    reply = compiled("gcc", "a.c", "".join(f"int f{n}(void) {{ {body} }}\n" for n, body in enumerate(bodies)))
    assert reply.partition("undeclared")[0].rpartition("In function ")[2][1:4] == "f33"


def test_an_error_in_a_template_comes_with_the_users_line(compiled):
    source = "#include <algorithm>\n#include <iostream>\n#include <list>\nstruct P {};\nint main() {\n"
    source += "  std::cout << P{};\n  std::list<int> items;\n  std::sort(items.begin(), items.end());\n}\n"
    assert re.search(r"b\.cpp:8:\d+: +required from here", compiled("g++", "b.cpp", source))


def test_xml_in_a_comment_or_in_character_data_is_no_element(digest):
    cases = [f'<testcase classname="shop.Cart" name="test_{word(n)}"/>' for n in range(200)]
    failed = '<testcase name="odd"><failure><![CDATA[expected <error> but was <30>]]></failure></testcase>'
    reply = digest(["<testsuite>", "<!-- <testcase><failure/></testcase> -->", *cases, failed], 0, "cat output")
    assert "XML: <testcase> ×201, <testsuite> ×1, <failure> ×1\n" in reply


def test_a_row_is_counted_by_its_rarest_value_under_its_header(digest):
    states = {7: "CrashLoopBackOff   5 (2m ago)", 8: "Error   5 (2m ago)"}
    rows = [f"web-{word(n)}   {states.get(n % 13, 'Running   0')}   {n}d" for n in range(390)]
    reply = digest(["NAME   STATUS   RESTARTS   AGE", *rows], 0)
    assert "(×30 with CrashLoopBackOff)" in reply
    assert "1: NAME   STATUS" in reply
