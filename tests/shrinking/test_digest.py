"""What a digest shows. The outputs are made up here, in the forms that real tools print."""

import json
import random
import re
import sys

import pytest
from support import handle, noisy_log


@pytest.fixture
def digest(user, server):
    def digest(text, code=0, **arguments):
        user.write("output", text if isinstance(text, str) else "\n".join(text) + "\n")
        reply = server.shell(f"cat output; exit {code}", error=bool(code), **arguments)
        assert len(reply.encode()) <= (6000 if code else 4000)
        return reply

    return digest


def passing(count, form="test_{}.py::test_case PASSED"):
    return [form.format(n) for n in range(count)]


def test_a_real_failing_suite(user, server):
    tests = "".join(f"def test_sum_{n}():\n    assert {n} + 1 == {n + (2 if n == 150 else 1)}\n" for n in range(300))
    user.write("test_sums.py", tests)
    reply = server.shell(f"{sys.executable} -m pytest -v -p no:cacheprovider", error=True)
    assert re.match(r'exit 1 · \d+ lines, \d+ KB · source="out-1"', reply) and len(reply.encode()) <= 4000
    for fact in "test_sum_150 FAILED", "assert (150 + 1) == 152", "test_sums.py:302", "1 failed, 299 passed":
        assert fact in reply
    assert "test_sum_77 PASSED" in server.call("ctx_read", source="out-1", grep="sum_77 ")


def test_a_finding_comes_with_the_file_above_it(digest):
    warnings = [f"  {n}:1  warning  Prefer const  prefer-const" for n in range(150)]
    lines = ["src/a.js", *warnings, "", "src/b.js", *warnings, "  9:4  error  'x' is not defined  no-undef", *warnings]
    reply = digest(lines, 1)
    assert "153: src/b.js" in reply and "'x' is not defined" in reply and "(×450 like it)" in reply


def test_an_exception_comes_with_the_users_frame(digest):
    frames = [f"\tat java.base/java.util.Inner.call{n}(Inner.java:{n})" for n in range(90)]
    trace = ["java.lang.IllegalStateException: no rate", *frames, "\tat shop.Cart.total(Cart.java:41)", *frames]
    reply = digest([*passing(400, "loaded item {}"), *trace, *passing(400, "loaded item {}")], 1)
    assert "no rate" in reply and "Cart.java:41" in reply


@pytest.mark.parametrize("count", [600, 60_000])
def test_the_odd_status_in_an_access_log(count, digest):
    form = '10.0.0.1 - - [05/Jan/2026:10:00:00 +0000] "GET /items/{} HTTP/1.1" 200 512 "-" "curl"'
    lines = passing(count, form)
    lines[count // 3] = lines[count // 3].replace(" 200 ", " 503 ")
    assert f"{count // 3 + 1}: {lines[count // 3]}" in digest(lines)


@pytest.mark.parametrize("count", [3000, 100_000])
def test_a_rare_line_needs_no_word_of_alarm(count, digest):
    assert "leader moved to node west" in digest(noisy_log(count, "INFO leader moved to node west"))


@pytest.mark.slow
def test_a_large_log_with_random_ids_still_shows_its_error(digest):
    ids = ("".join(random.Random(n).choices("ghijklmnopqrstuvwxyz", k=12)) for n in range(60_000))
    lines = [f"10:00:00 INFO request {name} done" for name in ids]
    lines[55_000] = "10:00:00 ERROR ledger is out of balance"
    assert "55001: 10:00:00 ERROR ledger is out of balance" in digest(lines)


@pytest.mark.parametrize("count", [11_900, 12_100, 70_000])
def test_size_does_not_change_what_is_a_failure(count, digest):
    lines = ["built " + "".join(random.Random(n).choices("ghijklmnopqrstuvwxyz", k=9)) for n in range(count)]
    lines[count // 2] = "mixer.o: undefined reference to `mix'"
    assert lines[count // 2] in digest(lines, 1)


def test_an_intent_finds_its_word_at_the_end_of_a_long_chinese_line(digest):
    lines = [f"第{n}行" + "这是一段很长的说明文字" * 40 for n in range(30)]
    lines[17] += "数据库连接超时了"
    assert re.search("(?m)^18: ….*数据库连接超时了$", digest(lines, intent="超时"))


@pytest.mark.parametrize("title", [[], ["Report for March"], ["Report for March,,", ""]])
def test_a_table_keeps_its_values_as_written(title, digest):
    rows = [f"{'1.10' if n % 3 else '1.1'},{1000 + n:05},item{n}" for n in range(900)]
    reply = digest([*title, "version,postcode,name", *rows])
    assert "Table: [900 × {version: 1.10 ×600 | 1.1 ×300, postcode: 01000..01899, name: text}]" in reply


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("\0" * 4096 + noisy_log(400), "order 7731"),
        ("\0" * 100_000 + "\n" + noisy_log(400), "order 7731"),
        ("name,share\r" + "".join(f"town{n},{n % 90}%\r" for n in range(900)), "town450,0%"),
        (noisy_log(400) + " 10%\rerror: the disk is 99% full\r 20%\r100%\n", "the disk is 99% full"),
        (noisy_log(400) + "Error: no route\n 10%\n\x1b[2A\x1b[2K 20%\n", "Error: no route"),
    ],
    ids=["NULs", "many NULs", "CR and %", "drawn over", "erased"],
)
def test_no_text_vanishes(text, kept, digest, server):
    assert kept in server.read_all(handle(digest(text)))


def test_code_runs_over_a_stored_output(digest, server, user):
    source = handle(digest(noisy_log()))
    code = "print(FILE_CONTENT.count('INFO'), len(open(file_path).readlines()))"
    assert server.call("ctx_execute_file", path=source, language="python", code=code) == "exit 0\n2999 3000"
    assert user.cli("read", source, "--raw") == noisy_log()
    assert user.cli("read", source, "2-3", "--raw") == "".join(noisy_log().splitlines(keepends=True)[1:3])
    user.write(source, "a file wins\n")
    assert server.call("ctx_execute_file", path=source, language="shell", code='cat "$file_path"').endswith("wins")
    assert "no file" in server.call("ctx_execute_file", path="out-9", language="shell", code="true", error=True)


def test_it_grows_only_for_distinct_failures(digest):
    same = digest([*passing(300), *["src/a.c:1:1: error: one and the same"] * 300], 1)
    names = [a + b for a in "klmnopqrst" for b in "uvwxyz"]
    distinct = digest([*passing(300), *(f"src/a.c:9:1: error: the {name} rule is broken" for name in names)], 1)
    assert len(same.encode()) <= 1000 and all(f"the {name} rule" in distinct for name in names)


def test_where_nothing_stands_out_it_is_head_and_tail(digest):
    head, tail = re.split(r"… [\d,]+ lines\n", digest([str(n) for n in range(100_000, 104_000)]).partition("\n")[2])
    assert head.startswith("1: 100000\n") and tail.endswith("4000: 103999")
    assert 0.55 < len(head) / len(head + tail) < 0.65


@pytest.mark.parametrize("indent", [None, 2])
def test_json_shows_its_shape(indent, digest):
    records = [{"id": n, "state": "lost" if n == 77 else "open", "tags": ["a"]} for n in range(500)]
    reply = digest(json.dumps({"items": records}, indent=indent))
    assert 'JSON: {items: [500 × {id: 0..499, state: "open" ×499 | "lost" ×1, tags: ["a"]}]}' in reply


def test_json_lines_and_tables_show_their_shape(digest):
    entries = [json.dumps({"level": 50 if n == 300 else 30, "msg": "gone" if n == 300 else "ok"}) for n in range(600)]
    reply = digest(entries)
    assert "JSON Lines: [600 × {level: 30 ×599 | 50 ×1" in reply and f"301: {entries[300]}" in reply
    reply = digest(["city;rain", *(f"town{n};{n}.5" for n in range(900))])
    assert "Table: [900 × {city: text, rain: 0.5..899.5}]" in reply and "1: city;rain" in reply


@pytest.mark.parametrize("count", [3000, 100_000])
def test_an_intent_brings_its_passages(count, digest):
    reply = digest(noisy_log(count), intent="request 2345")
    assert "served request 2345 in" in reply and "order 7731" in reply and "Words to search for:" in reply


def test_pages_put_together_give_the_stored_text(digest, server):
    text = "\n".join([*(f"línea {n} 😀" * (n % 9) for n in range(4000)), "😀é" * 150_000, "", "  last: 7  "])
    first, second = digest(text), digest(noisy_log())
    assert server.read_all(handle(first)) == text
    assert server.read_all(handle(second)) + "\n" == noisy_log()
    assert len(server.call("ctx_read", source=handle(first)).encode()) <= 16_000


def test_reading_by_range_and_pattern(digest, server):
    source = handle(digest([f"row {n}" for n in range(1, 5001)]))

    def read(**arguments):
        return server.call("ctx_read", source=source, **arguments).partition("\n")[2]

    assert read(lines="7-8") == "7: row 7\n8: row 8"
    assert read(lines=4999) == "4999: row 4999"
    assert (
        read(grep=r"row (10|20)$", context=1)
        == "9: row 9\n10: row 10\n11: row 11\n…\n19: row 19\n20: row 20\n21: row 21"
    )
    assert "go on with the same grep" in read(grep="row")
    assert "lines 1-5000" in server.call("ctx_read", source=source, lines="6000-6001", error=True)
    assert "not a regular expression" in server.call("ctx_read", source=source, grep="(", error=True)
    assert '"out-1" · 5,000 lines' in server.call("ctx_read")
    assert 'No source matches "out-9"' in server.call("ctx_read", source="out-9", error=True)


@pytest.mark.slow
def test_a_runaway_pattern_is_stopped(digest, server):
    key = server.start_call("ctx_read", source=handle(digest(["a" * 60 + "!"] * 200)), grep="(a+)+$")
    assert server.request("ping")["result"] == {}
    assert "took over 3 s" in server.text(key, error=True)


@pytest.mark.parametrize("start", [[], ["diff --git a/a b/a", "@@ -1 +1 @@", "-error: old", "+error: new"]])
@pytest.mark.parametrize("failure", ["test_flush FAILED", "test_status[PASSED] FAILED", "| ERROR boom |"])
def test_nothing_masks_a_failure(start, failure, digest):
    assert f": {failure}" in digest([*start, *passing(300), failure, *passing(300)], 1)


def test_harmless_words_of_alarm_do_not_crowd_out_an_error(digest):
    names = ("".join(random.Random(n).choices("ghijklmnop", k=12)) for n in range(14_000))
    lines = [f"10:00:00 INFO login user={name} error=null" for name in names]
    lines[7000] = "10:00:00 ERROR payment declined"
    assert "payment declined" in digest(lines)


def test_matches_inside_one_very_long_line(digest, server):
    reply = digest("word " * 150_000 + "zanzibar here, zanzibar " + "word " * 900 + "zanzibar", intent="zanzibar")
    assert "zanzibar here" in reply
    assert "and 1 more matches" in server.call("ctx_read", source=handle(reply), grep="zanzibar")


@pytest.mark.parametrize(
    "margin", ["2026-01-05T10:00:00.1234567Z ", "build\tRun the tests\t2026-01-05T10:00:00.1234567Z ", "#9 4.101 "]
)
def test_relayed_output_is_judged_without_its_margin(margin, digest):
    failure = [
        "  ● tax › rounds up",
        "",
        "    Expected: 1005",
        "    Received: 1004",
        "      at f (src/tax.test.ts:12:24)",
    ]
    lines = [*passing(200, "  ✓ raises an error {}"), *failure, *passing(200, "  ✓ raises an error {}")]
    reply = digest([margin + line for line in lines], 1)
    assert all(line in reply for line in failure) and reply.count("raises an error") < 6


def test_the_odd_row_of_a_table(digest):
    rows = [f"pod-{n}   {'0/1' if n == 150 else '1/1'}   Running   {212 if n == 250 else 0}" for n in range(400)]
    reply = digest(["NAME   READY   STATUS   RESTARTS", *rows])
    assert rows[150] in reply and rows[250] in reply


def test_a_frame_of_a_library_does_not_hide_the_users(digest):
    frames = [f"\tat org.flywaydb.core.Step{n}.run(Step.java:{n})" for n in range(9)]
    trace = ["org.flywaydb.FlywayException: bad checksum", *frames, "\tat com.shop.Db.migrate(Db.java:33)"]
    assert "Db.java:33" in digest([*passing(400, "loaded item {}"), *trace, *passing(400, "loaded item {}")], 1)
