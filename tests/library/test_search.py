"""What a search of documents matches, and what its reply says."""

import json
import sqlite3
from contextlib import closing

import pytest
from databases import database
from sample_guide import GUIDE
from support import eventually, noisy_log

pytest_plugins = ["shared_server"]


@pytest.fixture
def guide(shared_user, shared_server):
    shared_user.write("guide.md", GUIDE)
    shared_server.call("ctx_index", path="guide.md", source="guide")
    return shared_server


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("how many times are failed uploads retried?", "three times"),
        ("useEff", "useEffect"),
        ("set_retry_limit", "setRetryLimit"),
        ("maxPoolSize", "max_pool_size"),
        ("naive cafe", "naïve"),
        ("默认", "变量默认"),
        ("天気", "天気"),
        ("특별", "서울"),
        ("gracefull shutdwon", "Corrected: gracefull → graceful, shutdwon → shutdown"),
        ('pool" OR (NEAR * -x: ^', "max_pool_size"),
        (" ".join(f"filler{n}" for n in range(600)) + " pool", "max_pool_size"),
    ],
    ids=lambda value: value[:20],
)
def test_a_query_matches_other_forms_of_its_words(query, found, guide):
    assert found in guide.search(query)


def test_a_hit_names_its_place_and_keeps_code_whole(guide):
    reply = guide.call("ctx_search", query="setRetryLimit")
    assert reply.startswith('[source="guide" lines 7-14 · Widgets > Retries]')
    assert GUIDE.split("```")[1] in reply


def test_an_underlined_title_is_a_heading(guide):
    assert "Widgets > Setext title" in guide.search("默认")


@pytest.fixture
def three_guides(guide):
    """The guide, and two later sources that also speak of the pool."""
    for label in "guide-2", "guide-3":
        guide.call("ctx_index", content=f"# Pool\n\nThe pool of {label}.", source=label)
    return guide


@pytest.mark.parametrize(
    ("arguments", "hits"),
    [({}, 3), ({"limit": "1"}, 1), ({"source": "guide"}, 1), ({"source": "guide-"}, 2)],
    ids=["all", "a limit", "a whole label", "part of a label"],
)
def test_a_limit_or_a_source_narrows_the_hits(arguments, hits, three_guides):
    assert three_guides.search("pool", **arguments).count("[source=") == hits


def test_a_content_type_narrows_the_hits(three_guides):
    assert "No match" in three_guides.search("upload", contentType="prose")
    assert "three" in three_guides.search("upload", contentType="code")


def test_a_timeline_puts_the_oldest_hit_first(three_guides):
    reply = three_guides.search("pool", sort="timeline")
    assert reply.index("max_pool_size") < reply.index("guide-3")


def test_a_hit_of_two_queries_is_shown_once(three_guides):
    reply = three_guides.call("ctx_search", queries=["upload", "failed upload"])
    assert reply.count("three times") == 1
    assert "Shown above" in reply


def test_no_hit_gives_sources_and_words(guide):
    reply = guide.search("zzzzqqq")
    assert '"guide" · 23 lines' in reply
    assert "Words to try:" in reply


def test_an_endless_query_is_refused(guide):
    assert "at most 20,000 characters" in guide.search("x" * 20_001, error=True)


@pytest.fixture
def options(shared_server):
    text = "# Options\n\nSet the exclusive lock manually with parse_options."
    shared_server.call("ctx_index", content=text, source="a.md")
    return shared_server


def test_a_word_that_is_nowhere_is_named_and_not_corrected(options):
    reply = options.search("mutually exclusive")
    assert "Nowhere in the text searched: mutually" in reply
    assert "Corrected" not in reply
    assert "exclusive lock" in reply


def test_a_name_that_is_nowhere_does_not_match_by_its_parts(options):
    assert options.search("parse_lock_file").startswith("Nowhere in the text searched: parse_lock_file\nNo match.")


def test_escaped_json_matches_the_words_it_spells(shared_server):
    shared_server.call("ctx_index", content=json.dumps({"place": "東京の café"}), source="a.json")
    assert "place" in shared_server.search("東京")
    assert "place" in shared_server.search("café")


def test_a_passage_keeps_the_block_that_it_introduces(shared_server):
    filler = "Other matters are set out here at some length. " * 9 + "\n\n"
    block = "```js\n" + "".join(f"call({n}, more, arguments)\n" for n in range(45)) + "```\n"
    shared_server.call("ctx_index", content=f"# A\n\n{filler * 6}Throttling, example usage:\n\n{block}", source="a.md")
    assert block.strip() in shared_server.search("throttling")


def test_an_option_can_be_searched_for(user):
    user.cli("index", user.write("push.md", "# Push\n\nUse `--force` with care.\n"))
    assert "with care" in user.cli("search", "--", "--force")


def with_three_parts(server):
    for n in range(3):
        server.call("ctx_index", content=f"# Part {n}\n\nfirst line\n\npool number {n}\n\nlast line", source=f"p{n}")
    return server


def test_throttling_shortens_but_always_answers(user):
    server = with_three_parts(user.serve())
    replies = [server.search("pool") for _ in range(20)]
    assert [reply.count("[source=") for reply in replies] == [3] * 3 + [1] * 17
    assert "several `queries`" in replies[3]
    assert "last line" in replies[7]
    for reply in replies[8:]:
        assert "pool number" in reply
        assert "last line" not in reply
        assert "ctx_batch_execute" in reply

    with_no_window = user.serve(CONTEXT_MODE_SEARCH_WINDOW_MS="0")
    assert [with_no_window.search("pool").count("[source=") for _ in range(5)] == [3] * 5


@pytest.mark.slow
def test_large_text_is_answered_by_a_scan_and_indexed_behind_it(user, server):
    user.write("app.log", noisy_log(60_000, "ERROR settlements mismatched"))
    server.shell("cat app.log")
    scanned = user.cli("search", "settlement mismatch")
    assert "30001: 2026-01-05 10:25:00 ERROR settlements" in scanned
    with closing(sqlite3.connect(database(user, "index"))) as index:
        assert not index.execute("SELECT * FROM chunks").fetchall()
        assert "request 4321 in" in server.search("request 4321")
        eventually(lambda: index.execute("SELECT * FROM progress WHERE done").fetchall())
    assert server.search("settlement mismatch") == scanned.strip()
