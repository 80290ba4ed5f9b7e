"""Indexing and searching."""

import json
import sqlite3
import time

import pytest
from support import eventually, noisy_log

GUIDE = """# Widgets

Intro text.

## Retries

A failed upload is tried again three times.

```js
# not a heading
useEffect(() => setRetryLimit(3));

done();
```

## Café settings

Call `max_pool_size` to bound the pool. The naïve default is graceful shutdown.

Setext title
------------

变量默认是不可改变的。 東京都の天気は晴れです。 서울특별시의 날씨
"""


@pytest.fixture
def guide(user, server):
    user.write("guide.md", GUIDE)
    server.call("ctx_index", path="guide.md", source="guide")
    return server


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
def test_what_matches(query, found, guide):
    assert found in guide.search(query)


def test_a_hit_names_its_place_and_keeps_code_whole(guide):
    reply = guide.call("ctx_search", query="setRetryLimit")
    assert reply.startswith('[source="guide" lines 7-14 · Widgets > Retries]') and GUIDE.split("```")[1] in reply
    assert "Widgets > Setext title" in guide.search("默认")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
    ],
)
def test_a_file_gives_the_same_however_it_was_saved(save, user, guide):
    expected = guide.search("retry upload")
    user.write("guide.md", save(GUIDE))
    assert guide.search("retry upload") == expected


def test_filters_limits_and_repeats(guide):
    for label in "guide-2", "guide-3":
        guide.call("ctx_index", content=f"# Pool\n\nThe pool of {label}.", source=label)
    assert guide.search("pool").count("[source=") == 3 and guide.search("pool", limit="1").count("[source=") == 1
    assert guide.search("pool", source="guide").count("[source=") == 1
    assert guide.search("pool", source="guide-").count("[source=") == 2
    assert "No match" in guide.search("upload", contentType="prose") and "three" in guide.search(
        "upload", contentType="code"
    )
    assert guide.search("pool", sort="timeline").index("max_pool_size") < guide.search("pool", sort="timeline").index(
        "guide-3"
    )
    reply = guide.call("ctx_search", queries=["upload", "failed upload"])
    assert reply.count("three times") == 1 and "Shown above" in reply


def test_no_hit_gives_sources_and_words(guide):
    reply = guide.search("zzzzqqq")
    assert '"guide" · 23 lines' in reply and "Words to try:" in reply
    assert "at most 20,000 characters" in guide.search("x" * 20_001, error=True)


def test_json_is_cut_by_key_path(user, server):
    services = {f"service{n}": {"port": 8000 + n, "about": f"Handles queue number {n}. " * 8} for n in range(40)}
    user.write("a.json", "// ports\n" + json.dumps({"services": services}, indent=1)[:-1] + ",}")
    server.call("ctx_index", path="a.json")
    reply = server.search("service17 port", limit=1)
    assert "services.service17]" in reply and "8017" in reply


def test_no_chunk_is_unbounded(server):
    server.call("ctx_index", content="# T\n" + "word " * 90_000 + "needle " + "word " * 9000, source="wall")
    assert "needle" in (reply := server.search("needle")) and len(reply) < 2500


def test_labels_are_replaced_and_files_followed(user, guide):
    guide.call("ctx_index", content="alpha", source="note")
    assert "alpha" in guide.search("alpha")
    guide.call("ctx_index", content="omega", source="note")
    assert "No match" in guide.search("alpha")
    user.write("guide.md", "# New\n\nfresh words")
    assert "fresh words" in guide.search("fresh")
    (user.project / "guide.md").unlink()
    assert "No match" in guide.search("fresh") and "omega" in guide.search("omega")


def test_a_folder(user, server):
    user.make_repository()
    user.write(".gitignore", "*.gen.md\n!keep.gen.md\n/docs/private/\n")
    for name in "a.md", "keep.gen.md", "x.gen.md", "private/b.md", "node_modules/c.md", "deep/d.py":
        user.write(f"docs/{name}", f"token {name}")
    user.write("docs/image.md", b"\x89PNG\r\n")
    reply = server.call("ctx_index", path="docs", source="docs")
    assert "Indexed 3 files" in reply and "Skipped 2 (ignored by .gitignore): private, x.gen.md" in reply
    assert "Skipped 1 (binary): image.md" in reply
    assert "Stopped at the limit of 1 file;" in server.call("ctx_index", path="docs", maxFiles=1)
    assert "Indexed 1 file" in user.cli("index", "docs", "--ext", "py")
    assert "is PNG image" in server.call("ctx_index", path="docs/image.md", error=True)
    assert "not a file" in server.call("ctx_index", path="nope", error=True)


def test_throttling_shortens_but_always_answers(user):
    server = user.serve()
    for n in range(3):
        server.call("ctx_index", content=f"# Part {n}\n\nfirst line\n\npool number {n}\n\nlast line", source=f"p{n}")
    replies = [server.search("pool") for _ in range(20)]
    assert [reply.count("[source=") for reply in replies] == [3] * 3 + [1] * 17
    assert "several `queries`" in replies[3] and "last line" in replies[7]
    assert all(
        "pool number" in reply and "last line" not in reply and "ctx_batch_execute" in reply for reply in replies[8:]
    )
    quick = user.serve(CONTEXT_MODE_SEARCH_WINDOW_MS="0")
    assert [quick.search("pool").count("[source=") for _ in range(5)] == [3] * 5


def age(user, days):
    with sqlite3.connect(next(user.data.glob("projects/*/store.db"))) as store:
        store.execute("UPDATE sources SET created = ?, used = 0", [time.time() - days * 86400])
    store.close()
    (user.data / "tidied").unlink()


def test_sources_last_fourteen_days(user, guide):
    guide.call("ctx_remember", content="Keep this for good")
    age(user, 13)
    assert "three times" in user.serve().search("upload")
    age(user, 15)
    assert "No match" in user.serve().search("upload") and "Keep this" in guide.call("ctx_recall")


def test_purge(user, guide):
    guide.call("ctx_remember", content="Keep this for good")
    user.claude("UserPromptSubmit", "other", prompt="A request of another conversation")
    assert "Nothing was deleted" in guide.call("ctx_purge", confirm=False)
    assert "only one" in guide.call("ctx_purge", confirm=True, scope="project", sessionId="x", error=True)
    assert "0 sources and 1 event" in guide.call("ctx_purge", confirm="TRUE", sessionId="other")
    assert "three times" in guide.search("upload")
    assert "--yes" in user.cli("purge", code=1) and "1 source" in user.cli("purge", "--yes")
    assert b"upload" not in user.stored_bytes() and b"another conv" not in user.stored_bytes()
    assert "Keep this" in guide.call("ctx_recall")
    user.cli("purge", "--decisions", "--yes")
    assert b"Keep this" not in user.stored_bytes()


def test_another_project_sees_nothing(user, guide):
    (other := user.folder / "elsewhere/project").mkdir(parents=True)
    assert "No match" in user.serve(cwd=other).search("upload")


def test_a_folders_label_and_globs(user, server):
    for name in "docs/a.md", "docs/b.txt", "docs/c.py", "docs2/d.md":
        user.write(name, f"token {name}")
    for arguments in {"include": ["**/*.{md,txt}"]}, {"extensions": "md,txt"}, {"exclude": ["docs/*.py"]}:
        assert "Indexed 2 files" in server.call("ctx_index", path="docs", source="docs", **arguments)
    server.call("ctx_index", path="docs2", source="project")
    assert server.search("token", source="project").count("[source=") == 1
    assert server.search("token", source="docs", limit=9).count("[source=") == 2
    assert "is empty" in user.cli("purge", "--session", "", "-y", code=1)


def test_escaped_json_matches_the_words_it_spells(server):
    server.call("ctx_index", content=json.dumps({"place": "東京の café"}), source="a.json")
    assert "place" in server.search("東京") and "place" in server.search("café")


def test_words_side_by_side_outrank_the_same_words_apart(server):
    filler = "Other matters are set out here at some length. " * 9
    apart = f"The retry is here, and retry again. {filler}\n\n{filler} The budget is here, and budget again."
    together = f"{filler}\n\nThe retry budget is ten. {filler}"
    server.call("ctx_index", content=f"# Apart\n\n{apart}\n\n# Together\n\n{together}\n", source="notes.md")
    assert "Together]" in server.search("retry budget", limit=1)


SOURCES = {
    "shop.py": "class Cart:\n    items = []\n\n    @cached\n    def sum_prices(\n"
    "        self,\n    ) -> int:\n        return 1\n\n"
    "    def other(self):\n        return self.sum_prices() + self.sum_prices()\n",
    "shop.go": "// Adds up.\nfunc (c *Cart) SumPrices() int {\n\treturn 1\n}\n\nfunc other() {\n\tSumPrices()\n}\n",
    "shop.ts": "export const sumPrices = (cart: Cart) => {\n  return 1\n}\n\nfunction other() {\n  sumPrices()\n}\n",
    "Shop.java": "class Cart {\n  public int sumPrices(int n)\n  {\n    return 1;\n"
    "  }\n  void other() {\n    sumPrices(1);\n  }\n}\n",
    "shop.rs": "impl Cart {\n    pub fn sum_prices(&self) -> u8 {\n        return 1;\n"
    "    }\n    fn other() { sum_prices() }\n}\n",
    "text.py": 'def sum_prices():\n    q = """\nSELECT 1\n"""\n    return 1\n\ndef other():\n    sum_prices()\n',
    "macro.c": "PUBLIC(int) sum_prices(int n)\n{\n    return 1;\n}\n\nvoid other(void) {\n    sum_prices(1);\n}\n",
    "shop.rb": "def sum_prices\n  return 1\nend\n\ndef other\n  sum_prices\nend\n",
    "shop.c": "static int *sum_prices(int n)\n{\n#if A\n    return 1;\n#endif\n"
    "}\n\nvoid other(void) {\n    sum_prices(1);\n}\n",
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_definition_comes_whole_ahead_of_its_uses_and_tests(name, user, server):
    user.write(f"app/src/{name}", SOURCES[name])
    user.write(f"app/tests/{name}", SOURCES[name])
    server.call("ctx_index", path="app")
    title, _, body = server.search("sum_prices", limit=1).partition("\n")
    assert (
        "/src/" in title
        and "sumprices]" in title.lower().replace("_", "")
        and "return 1" in body
        and "other" not in body
    )


def test_a_long_definition_gives_its_signature_the_match_and_its_range(user, server):
    body = "".join(f"    step_{n} = prepare({n})\n" for n in range(90))
    server.call("ctx_index", content=f"def settle(ledger):\n{body}    rounding = 2\n{body}", source="a.py")
    reply = server.search("rounding")
    assert (
        "lines 1-182 · settle]\n1: def settle(ledger):" in reply and "92:     rounding" in reply and len(reply) < 1500
    )


def test_search_says_what_is_nowhere(server):
    server.call("ctx_index", content="# Options\n\nSet the exclusive lock manually with parse_options.", source="a.md")
    reply = server.search("mutually exclusive")
    assert "Nowhere in the text searched: mutually" in reply and "Corrected" not in reply and "exclusive lock" in reply
    assert server.search("parse_lock_file").startswith("Nowhere in the text searched: parse_lock_file\nNo match.")


def test_a_passage_keeps_the_block_that_it_introduces(server):
    filler = "Other matters are set out here at some length. " * 9 + "\n\n"
    block = "```js\n" + "".join(f"call({n}, more, arguments)\n" for n in range(45)) + "```\n"
    server.call("ctx_index", content=f"# A\n\n{filler * 6}Throttling, example usage:\n\n{block}", source="a.md")
    assert block.strip() in server.search("throttling")


def test_an_indexed_folder_is_listed_grepped_and_followed(user, server):
    for name in "a.md", "deep/b.md":
        user.write(f"docs/{name}", f"token in {name}")
    server.call("ctx_index", path="docs", source="docs")
    user.write("docs/deep/new.md", "a latecomer token")
    assert "latecomer" in server.search("latecomer") and server.call("ctx_read").startswith('"docs" · 3 files')
    assert "\n" not in server.call("ctx_read") and "\ndeep/new.md · 1 line" in server.call("ctx_read", source="docs")
    assert server.call("ctx_read", source="docs", grep="tok.+").count("1 matching line") == 3
    assert "latecomer" in server.call("ctx_read", source="deep/new.md")


def test_use_renews_a_folder(user, server):
    user.write("docs/a.md", "token")
    server.call("ctx_index", path="docs")
    server.call("ctx_index", content="unused", source="other")
    for _ in range(6):
        with sqlite3.connect(next(user.data.glob("projects/*/store.db"))) as store:
            store.execute("UPDATE sources SET created = created - 3 * 86400, used = used - 3 * 86400")
        store.close()
        (user.data / "tidied").unlink()
        assert "[source=" in server.search("token")
    assert "other" not in server.call("ctx_read")


@pytest.mark.parametrize("in_git", [True, False])
def test_ignoring_is_as_git_says(in_git, user, server):
    user.write(".gitignore", "a[^x].md\n[[:upper:]].md\ntracked.md\n")
    for name in "ax.md", "ay.md", "B.md", "b.md", "tracked.md", "global.md":
        user.write(name, "token")
    if in_git:
        user.write("../home/.config/git/ignore", "global.md\n")
        user.make_repository()
        user.git("add", "-f", "tracked.md")
    server.call("ctx_index", path=".", source="all")
    names = [line.split()[0] for line in server.call("ctx_read", source="all").splitlines()[1:]]
    assert names == ["ax.md", "b.md", "tracked.md" if in_git else "global.md"]


def test_a_method_is_found_by_its_type_and_gaps_in_it_are_marked(user, server):
    steps = "".join(f"\tstep{n}()\n" for n in range(150))
    methods = "".join(
        f"func (f *{owner}) {name}() {{\n\tdone()\n}}\n\n"
        for owner, name in [("Other", "Parse"), ("FlagSet", "Parsed")]
    )
    user.write(
        "flag.go", f"type FlagSet struct {{\n}}\n\n{methods}func (f *FlagSet) Parse() {{\n{steps}\tparse()\n}}\n"
    )
    server.call("ctx_index", path="flag.go")
    reply = server.search("FlagSet.Parse", limit=1)
    assert "· FlagSet > Parse]\n12: func (f *FlagSet) Parse() {" in reply and "\n…\n" in reply
    user.write("more.go", "".join(f"func (f *FlagSet) Set{n or ''}() {{\n\tflagSet(f)\n}}\n\n" for n in range(80)))
    server.call("ctx_index", path="more.go")
    assert "type FlagSet struct" in server.search("FlagSet", limit=1)


def test_a_repository_inside_another_has_its_own_ignore_rules(user, server):
    for name, text in ("inner/.gitignore", "made.md"), ("inner/made.md", "token"), ("inner/kept.md", "token"):
        user.write(name, text)
    user.make_repository()
    user.make_repository(user.project / "inner")
    assert "(ignored by .gitignore): inner/made.md" in server.call("ctx_index", path=".")


@pytest.mark.slow
def test_large_text_is_answered_by_a_scan_and_indexed_behind_it(user, server):
    user.write("app.log", noisy_log(60_000, "ERROR settlements mismatched"))
    server.shell("cat app.log")
    first = user.cli("search", "settlement mismatch")
    index = sqlite3.connect(next(user.data.glob("projects/*/index.db")))
    assert (
        "30001: 2026-01-05 10:25:00 ERROR settlements" in first and not index.execute("SELECT * FROM chunks").fetchall()
    )
    assert "request 4321 in" in server.search("request 4321")
    eventually(lambda: index.execute("SELECT * FROM progress WHERE done").fetchall())
    index.close()
    assert server.search("settlement mismatch") == first.strip()


def test_a_qualified_name_and_a_new_file_by_its_path(user, server):
    user.write("app/deep/a.js", "res.sendFile = function (path) {\n}\n")
    server.call("ctx_index", path="app")
    user.write("app/a.js", "fresh")
    assert "fresh" in server.call("ctx_read", source="./app/a.js") and "fresh" in server.call("ctx_read", source="a.js")
    assert server.search("res.sendFile").startswith("[source=")
