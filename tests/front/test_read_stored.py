"""Stored output is read back by page, range and pattern, through `ctx_read` and `context-mode read`."""

import pytest
from support import handle, noisy_log

pytest_plugins = ["digest_fixtures"]


@pytest.fixture(scope="module")
def with_rows(module_user):
    """A server that has stored "row 1" to "row 5000" as out-1."""
    module_user.write("output", "".join(f"row {n}\n" for n in range(1, 5001)))
    server = module_user.serve()
    assert len(server.shell("cat output; exit 0").encode()) <= 4000
    return server


def read(server, **arguments):
    """What `ctx_read` gives of out-1, without its heading."""
    return server.call("ctx_read", source="out-1", **arguments).partition("\n")[2]


def test_a_range_gives_its_lines(with_rows):
    assert read(with_rows, lines="7-8") == "7: row 7\n8: row 8"


def test_a_number_gives_one_line(with_rows):
    assert read(with_rows, lines=4999) == "4999: row 4999"


def test_a_pattern_gives_its_matches_in_context(with_rows):
    matches = read(with_rows, grep=r"row (10|20)$", context=1)
    assert matches == "9: row 9\n10: row 10\n11: row 11\n…\n19: row 19\n20: row 20\n21: row 21"


def test_too_many_matches_come_in_pages(with_rows):
    assert "go on with the same grep" in read(with_rows, grep="row")


def test_a_range_past_the_end_is_told_the_lines_that_there_are(with_rows):
    assert "lines 1-5000" in with_rows.call("ctx_read", source="out-1", lines="6000-6001", error=True)


def test_a_broken_pattern_is_refused(with_rows):
    assert "not a regular expression" in with_rows.call("ctx_read", source="out-1", grep="(", error=True)


def test_with_no_source_the_sources_are_listed(with_rows):
    assert '"out-1" · 5,000 lines' in with_rows.call("ctx_read")


def test_an_unknown_source_is_refused(with_rows):
    assert 'No source matches "out-9"' in with_rows.call("ctx_read", source="out-9", error=True)


def test_pages_put_together_give_the_stored_text(cat_digest, shared_server):
    text = "\n".join([*(f"línea {n} 😀" * (n % 9) for n in range(4000)), "😀é" * 150_000, "", "  last: 7  "])
    first, second = cat_digest(text), cat_digest(noisy_log())
    assert shared_server.read_all(handle(first)) == text
    assert shared_server.read_all(handle(second)) + "\n" == noisy_log()
    assert len(shared_server.call("ctx_read", source=handle(first)).encode()) <= 16_000


@pytest.mark.slow
def test_a_runaway_pattern_is_stopped(cat_digest, shared_server):
    key = shared_server.start_call("ctx_read", source=handle(cat_digest(["a" * 60 + "!"] * 200)), grep="(a+)+$")
    assert shared_server.request("ping")["result"] == {}
    assert "took over 3 s" in shared_server.text(key, error=True)


def test_raw_reading_gives_the_text_without_numbers(cat_digest, shared_user):
    source = handle(cat_digest(noisy_log()))
    assert shared_user.cli("read", source, "--raw") == noisy_log()
    assert shared_user.cli("read", source, "2-3", "--raw") == "".join(noisy_log().splitlines(keepends=True)[1:3])
