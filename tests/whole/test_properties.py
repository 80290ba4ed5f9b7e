"""Properties that hold for any input. A long run: pytest tests/test_properties.py --hypothesis-profile long"""

import json
import re
import shlex

import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

import context_mode as cm

shared_fixture = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])


def soup(*pieces, most=40):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=most).map("".join)


LINES = soup(
    "error: ", "FAILED", "warning: ", "a.py:12", "😀" * 70, "  ", "10:00:00 ", "3 passed", "{", ",", "x" * 300, most=8
)
TEXTS = st.lists(st.tuples(LINES, st.sampled_from([1, 1, 1, 60])), min_size=1).map(
    lambda rows: "".join((line + "\n") * n for line, n in rows)
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=4),
    max_leaves=12,
)


@given(TEXTS, st.booleans(), st.text(max_size=10))
def test_a_digest_keeps_its_budget_and_quotes_real_lines(text, failed, intent):
    sample = cm.Sample(intent)
    lines = "".join(sample.watch(cm.text_output(text, cm.Hint()).blocks())).split("\n")
    digest = cm.digest(sample, lambda _: "title", cm.DigestRequest(failed))[0]
    assert len(digest.encode()) <= 6000
    quoted = [(int(number), line) for number, line in re.findall(r"(?m)^(\d+): (.*)$", digest)]
    assert [number for number, _ in quoted] == sorted({number for number, _ in quoted})
    assert all(part in lines[number - 1] for number, line in quoted for part in line.split("…"))


@shared_fixture
@given(TEXTS)
def test_stored_text_reads_back(server, text):
    assume(not set(text) & set("\ufeff\x1b\b") and cm.mask_secrets(text) == text)
    server.call("ctx_index", content=text, source="text")
    assert server.read_all("text") + "\n" == cm.unix_lines(text).replace("\0", "␀")


@shared_fixture
@given(soup('"', "*", " NEAR(", " OR ", "-", "_", "^", ":", "pool", "\0", "默认", "\ud83d", "'"))
def test_any_query_gets_an_answer(server, query):
    server.call("ctx_index", content="# Pool\n\nThe pool_size is 默认.", source="text")
    assert server.search(query)
    assert server.search(query, sort="timeline")


@shared_fixture
@given(
    st.sampled_from(["ping", "initialize", "tools/list", "tools/call", "prompts/get", "server/discover"]) | JSON_VALUES,
    JSON_VALUES,
)
@example("tools/call", {"name": "ctx_read", "arguments": {"source": "\ud83d", "lines": [1]}})
@example("initialize", {"protocolVersion": [], "_meta": {cm.META + "protocolVersion": {}}})
def test_any_request_gets_an_answer(server, method, params):
    reply = server.request(method, params)
    assert "result" in reply or reply["error"]["code"] != cm.INTERNAL_ERROR


HARMLESS_TOOLS = [
    tool for tool in cm.TOOLS if tool.name in ("ctx_read", "ctx_search", "ctx_remember", "ctx_recall", "ctx_stats")
]


@shared_fixture
@given(st.sampled_from(HARMLESS_TOOLS), st.data())
def test_any_arguments_get_a_result(server, tool, data):
    names = st.sampled_from([argument.name for argument in tool.arguments])
    assert server.call(tool.name, error=None, **data.draw(st.dictionaries(names, JSON_VALUES, max_size=3)))


SHELL = soup(
    *"' \" ` $( ) ( { } ; ;; | & < > << <<E \\ # $' <( =".split(),
    " ",
    "\n",
    "E",
    "case a in ",
    "esac",
    "bash -c ",
    "env ",
    "find -exec ",
)


@given(SHELL)
@example("find -exec ")
def test_the_shell_splitter_takes_anything(text):
    try:
        commands = cm.shell_commands(text, wrappers=True)
    except cm.Problem as error:
        assert "nested" in str(error)
    else:
        assert all(command.words or command.writes for command in commands)


@given(st.lists(st.text(), max_size=5))
def test_the_shell_splitter_undoes_quoting(words):
    assert [command.words for command in cm.shell_commands(shlex.join(["run", *words]))] == [["run", *words]]


HTML_TAGS = "p a ul li table tr td pre code h1 nav main script title div header br".split()


@given(
    soup(
        *(f"<{slash}{tag}>" for tag in HTML_TAGS for slash in ("", "/")),
        "<a href='//['>",
        "<!--",
        "<",
        "&#x",
        '<div class="',
        "word",
    )
)
@example("<div>" * 5000 + "word")
@example("<ul><li><table><tr><td>" * 500 + "word")
def test_the_html_converter_takes_anything(html):
    text = cm.html_to_markdown("<p>first words</p>" + html, "http://localhost/")[0]
    assert "first words" in text or ("<main>" in html and text.strip())


MARKDOWN = soup("# ", "### ", "\n", "\n\n", "```", "~~~\n", "===\n", "---\n", "word " * 200, "x" * 3000)


@given(MARKDOWN)
@example("# " + "x" * 12_000)
def test_chunks_are_bounded_and_leave_nothing_out(text):
    for chunks in [*(list(cm.chunk_document(text, markup)) for markup in cm.MARKUPS), list(cm.chunk_lines(text, True))]:
        assert all(chunk.end - chunk.start <= cm.FENCE_CHARS + cm.SECTION_CHARS for chunk in chunks)
        assert "".join("".join(text[chunk.start : chunk.end] for chunk in chunks).split()) == "".join(text.split())


@given(JSON_VALUES, st.sampled_from([None, 1]), st.integers(1, 60))
def test_json_chunks_hold_every_value(value, indent, times):
    text = json.dumps([{"key": value, "mark": f"m{n}x"} for n in range(times)], indent=indent)
    covered = "".join(text[chunk.start : chunk.end] for chunk in cm.chunk_json(text))
    assert all(f"m{n}x" in covered for n in range(times))


GAPS = st.sampled_from(["", " ", "\n", "\n  ", "\n\t", " // note\n", "/* , } */", "\n\n// a\n"])


@st.composite
def settings_text(draw, depth=0):
    """An object as people write one: any spacing, comments, trailing commas."""
    members = []
    for key in draw(st.lists(st.sampled_from(["a", "b", "hooks", "servers"]), unique=True, max_size=3)):
        if key == "a":
            value = "[" + draw(GAPS) + draw(st.sampled_from(["", "1", '"x",', '{"hooks": []}'])) + draw(GAPS) + "]"
        else:
            value = draw(settings_text(depth + 1)) if depth < 2 else "{}"
        members.append(f'{draw(GAPS)}"{key}":{draw(GAPS)}{value}{draw(GAPS)}')
    comma = draw(st.sampled_from(["", ","])) if members else ""
    return "{" + ",".join(members) + comma + draw(GAPS) + "}"


OURS = {"command": cm.LAUNCHER}
ENTRIES = [
    cm.ConfigEntry("key", "f", ("servers", cm.NAME), OURS),
    cm.ConfigEntry("items", "f", ("hooks", "a"), [OURS]),
    cm.ConfigEntry("items", "f", ("hooks", "new"), [{"hooks": [OURS]}]),
    cm.ConfigEntry("value", "f", ("version",), 1),
]


@given(GAPS, settings_text() | st.just(""), GAPS, st.sampled_from(["\n", "\r\n"]), st.permutations(ENTRIES))
def test_json_edits_undo_cleanly(before, body, after, newline, entries):
    text = original = (before + body + after).replace("\n", newline)
    found = {}
    for entry in entries:
        text = cm.with_entry_edited(text, entry, found, True)
        assert cm.with_entry_edited(text, entry, found, True) == text
    value = cm.JsonText(text).value
    assert value["servers"][cm.NAME] == OURS
    assert value["hooks"]["a"][-1] == OURS
    assert value["version"] == 1
    for entry in reversed(entries):
        text = cm.with_entry_edited(text, entry, found, False)
    assert text == original


@pytest.mark.parametrize(
    "entry",
    [cm.ConfigEntry("table", "f", ("servers", cm.NAME), OURS), cm.ConfigEntry("block", "f", value="Text")],
    ids=["TOML", "Markdown"],
)
@given(
    st.lists(st.sampled_from(["", "# note", "a = 1", "[b]", "[servers.c]", "  "]), unique=True),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_appended_edits_undo_cleanly(entry, lines, newline, ends_line):
    original = newline.join(lines) + newline * ends_line
    text = cm.with_entry_edited(original, entry, {}, True)
    assert cm.NAME in text
    assert cm.with_entry_edited(text, entry, {}, True) == text
    assert cm.with_entry_edited(text, entry, {}, False) == original
