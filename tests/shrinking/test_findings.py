"""Which findings a digest shows, and with what. The outputs are made up here, in the forms that real tools print."""

import re

import pytest
from sample_outputs import chatter, passing, suite, word

pytest_plugins = ["digest_fixtures"]


def test_a_finding_comes_with_the_file_above_it(cat_digest):
    warnings = [f"  {n}:1  warning  Prefer const  prefer-const" for n in range(150)]
    lines = ["src/a.js", *warnings, "", "src/b.js", *warnings, "  9:4  error  'x' is not defined  no-undef", *warnings]
    reply = cat_digest(lines, 1)
    assert "153: src/b.js" in reply
    assert "'x' is not defined" in reply
    assert "(×450 like it)" in reply


def test_an_exception_comes_with_the_users_frame(cat_digest):
    frames = [f"\tat java.base/java.util.Inner.call{n}(Inner.java:{n})" for n in range(90)]
    trace = ["java.lang.IllegalStateException: no rate", *frames, "\tat shop.Cart.total(Cart.java:41)", *frames]
    reply = cat_digest([*passing(400, "loaded item {}"), *trace, *passing(400, "loaded item {}")], 1)
    assert "no rate" in reply
    assert "Cart.java:41" in reply


def test_a_frame_of_a_library_does_not_hide_the_users(cat_digest):
    frames = [f"\tat org.flywaydb.core.Step{n}.run(Step.java:{n})" for n in range(9)]
    trace = ["org.flywaydb.FlywayException: bad checksum", *frames, "\tat com.shop.Db.migrate(Db.java:33)"]
    assert "Db.java:33" in cat_digest([*passing(400, "loaded item {}"), *trace, *passing(400, "loaded item {}")], 1)


def test_an_error_among_the_tails_of_several_logs_stands_under_its_own_file(shared_user, shared_server):
    for file in range(8):
        lines = [f"2026-01-05 10:00:{n:02} INFO worker {file} served request {n} in {n} ms" for n in range(40)]
        if file == 4:
            lines[25] = "2026-01-05 10:00:25 ERROR the ledger is locked"
        shared_user.write(f"logs/worker-{file}.log", "\n".join(lines) + "\n")
    above_the_error = shared_server.shell("tail -n 40 logs/*.log").partition("the ledger is locked")[0]
    assert above_the_error.rpartition("==> ")[2].startswith("logs/worker-4.log")


def test_each_changed_host_stands_under_its_own_task(job_digest):
    lines = []
    for n in range(90):
        state = "changed" if n in (20, 47, 71) else "ok"
        lines += [f"TASK [web : set up {word(n)}] ".ljust(80, "*"), f"{state}: [web1]", ""]
    reply = job_digest([*lines, "PLAY RECAP ".ljust(80, "*"), "web1 : ok=90 changed=3 unreachable=0 failed=0"], 0)
    for n in 20, 47, 71:
        assert re.search(rf"set up {word(n)}\] \*+\n\d+: changed: ", reply)


def test_every_error_of_a_linter_comes_before_its_style_notes(job_digest):
    notes = [f"shop/{word(n)}.py:{n}:0: C0{100 + n % 23}: Name {word(n)} is not {word(n % 23)}" for n in range(230)]
    errors = [
        "shop/a.py:9:4: E1120: No value for argument 'rate' in function call (no-value-for-parameter)",
        "shop/b.py:3:0: E0401: Unable to import 'ledger' (import-error)",
        "shop/c.py:7:8: E0602: Undefined variable 'total' (undefined-variable)",
    ]
    reply = job_digest([*notes[:40], errors[0], *notes[40:120], errors[1], *notes[120:200], errors[2], *notes[200:]], 2)
    assert [error for error in errors if error not in reply] == []


def test_the_rarest_notes_are_those_shown_beside_an_error(job_digest):
    common = [f"docs/a.rst:{n}: WARNING: target not found: {word(n)} [ref.{word(n % 9)}]" for n in range(180)]
    rare = "docs/index.rst:53: WARNING: toctree names a document that is not there [toc.not_readable]"
    assert rare in job_digest([rare, *common[:90], "docs/b.rst:9: ERROR: Unknown directive type", *common[90:]])


def test_colour_codes_that_are_written_out_hide_no_error(job_digest):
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
    reply = job_digest([stamp + line for line in lines], 0)
    assert [error for error in errors if error not in reply] == []
    assert "step 3 failed" not in reply


def test_each_failed_test_is_named_before_any_source(job_digest):
    names = [word(n) for n in range(9)]
    source = [f"        The docstring goes on: {line}" for line in chatter(30)]
    reports = [suite(name).split("\n")[:-2] for name in names]
    lines = [line for report in reports for line in [*report[:3], *source, *report[3:]]]
    summary = [f"FAILED tests/test_shop.py::test_{name} - ValueError" for name in names]
    reply = job_digest([*lines, "===== short test summary info =====", *summary, "===== 9 failed in 0.9s ====="])
    assert [line for line in summary if line not in reply] == []


def test_ctest_names_its_failures_and_not_what_it_starts(job_digest):
    lines, failed = [], range(7, 120, 14)
    for n in range(120):
        verdict = "***Failed" if n in failed else "   Passed"
        lines += [f"        Start {n}: {word(n)}", f"{n}/120 Test #{n}: {word(n)} {'.' * 30}{verdict}    0.01 sec"]
    listed = [f"\t {n} - {word(n)} (Failed)" for n in failed]
    reply = job_digest([*lines, "", "The following tests FAILED:", *listed, "Errors while running CTest"], 8)
    assert [line for line in listed if line not in reply] == []
    assert "Start " not in reply


@pytest.fixture
def compiled(shared_user, shared_server):
    """Gives the reply to a real compiler's run on a source with an error."""

    def compiled(compiler, name, source):
        if not shared_user.has(compiler):
            pytest.skip(f"needs {compiler}")
        shared_user.write(name, source)
        return shared_server.shell(f"{compiler} -Wall -c {name}", error=True)

    return compiled


def test_a_compilers_error_stands_under_its_own_function(compiled):
    bodies = ("return missing;" if n == 33 else "int unused; return 0;" for n in range(70))
    reply = compiled("gcc", "a.c", "".join(f"int f{n}(void) {{ {body} }}\n" for n, body in enumerate(bodies)))
    assert reply.partition("undeclared")[0].rpartition("In function ")[2][1:4] == "f33"


def test_an_error_in_a_template_comes_with_the_users_line(compiled):
    source = "#include <algorithm>\n#include <iostream>\n#include <list>\nstruct P {};\nint main() {\n"
    source += "  std::cout << P{};\n  std::list<int> items;\n  std::sort(items.begin(), items.end());\n}\n"
    assert re.search(r"b\.cpp:8:\d+: +required from here", compiled("g++", "b.cpp", source))
