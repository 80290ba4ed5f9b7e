"""Searching real conversations: what is found, beside plain FTS5, and what that costs at 300 MB and at 3 GB."""

import json
import random
import re
import sqlite3
import statistics
import time
from pathlib import Path

from support import UNTHROTTLED

import context_mode as cm

from .compaction import measured
from .speed import Ours, timed

FOLDER = re.compile(rb'"cwd": ?"[^"]*"')
TITLE = re.compile(rb'"(?:aiTitle|customTitle)":("(?:[^"\\]|\\.)*")')
ERROR = re.compile(r"(?m)\b(?:error|Error|panic|FAIL)\b[^\n]{25,100}$")
NAME = re.compile(r"\b[a-z]+(?:[A-Z][a-z]+){2,}\b|\b[a-z]+(?:_[a-z]+){2,}\b")
LABEL = re.compile(r'source="conversation:([^"/]+)')


def lay_out(user, transcripts, size):
    """Makes the transcripts the user's project's, and copies them under other ids until they have so many bytes."""
    folder = user.home / ".claude/projects/p"
    folder.mkdir(parents=True, exist_ok=True)
    paths, total = [], 0
    while not paths or total < size:
        for path in transcripts:
            name = f"{len(paths):08x}-copy"
            data = FOLDER.sub(f'"cwd":"{user.project}"'.encode(), path.read_bytes())
            data = re.sub(rb'(?<="type":"session_meta","payload":\{)', f'"id":"{name}","was":{{'.encode() + b"},", data)
            data = re.sub(rb'("was":\{\},[^\n]*?)"id":"[^"]*"', rb'\1"old":""', data, count=1)
            paths.append(folder / f"{name}.jsonl")
            total += paths[-1].write_bytes(data)
            if size and total >= size:
                break
    return paths, total


def messages_of(user, name):
    parts = re.split(r"(?m)^(?=#== )", user.cli("read", f"conversation:{name}", "--raw"))
    return [cm.parse_message(part, "", 0).message for part in parts if part]


def quality(user, transcripts):
    paths, _ = lay_out(user, transcripts, 0)
    names = [item["id"] for item in json.loads(user.cli("history", "--json"))]
    said = {name: messages_of(user, name) for name in names}
    plain = sqlite3.connect(":memory:")
    plain.execute("CREATE VIRTUAL TABLE messages USING fts5(name UNINDEXED, text, tokenize='porter unicode61')")
    plain.executemany("INSERT INTO messages VALUES (?, ?)", ((n, m.text) for n in said for m in said[n]))
    server = user.serve(**UNTHROTTLED)
    titles = {path.stem: json.loads(found[-1]) for path in paths if (found := TITLE.findall(path.read_bytes()))}
    ours = theirs = 0
    for name, title in titles.items():
        ours += LABEL.findall(server.search(title, source="conversations"))[:1] == [name]
        match = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", title))
        theirs += plain.execute("SELECT name FROM messages(?) ORDER BY rank LIMIT 1", [match]).fetchone() == (name,)
    print(
        f"Asked by its own title, of {len(titles)} conversations the right one is first for {ours}; plain FTS5 {theirs}"
    )
    results = "\n".join(message.text for messages in said.values() for message in messages if message.kind == "call")
    chance = random.Random(31)
    picks = [text for pattern in (ERROR, NAME) for text in chance.sample(sorted(set(pattern.findall(results))), 25)]
    missed = [text for text in picks if text.strip() not in server.search(text, source="conversations")]
    print(
        f"Of {len(picks)} errors and names from results, one search finds {len(picks) - len(missed)}",
        *missed,
        sep="\n  ",
    )
    return [*titles.values()][:20] + picks[::3]


def cost(folder, transcripts, size, queries):
    user = Ours(folder).user
    paths, total = lay_out(user, transcripts, size)
    seconds, peak, _ = measured(user, "history", "anything")
    disk = {name: next(user.data.glob(f"projects/*/{name}.db")).stat().st_size for name in ("history", "history-index")}
    print(
        f"{total / 1e6:,.0f} MB in {len(paths):,} transcripts: intake {seconds:.1f} s and {peak / 1e6:.0f} MB of memory"
    )
    print(f"  the history has {disk['history'] / 1e6:,.0f} MB, and its index {disk['history-index'] / 1e6:,.0f} MB")
    server = user.serve(**UNTHROTTLED)
    time.sleep(cm.FIRST_INTAKE_SECONDS + 3)  # the server looks for itself, and finds nothing new
    times = sorted(timed(lambda query=query: server.search(query, source="conversations")) for query in queries)
    command = statistics.median(measured(user, "history", "--", query)[0] for query in queries[::4])
    print(
        f"  a later search: {statistics.median(times):.3f} s, the slowest of {len(times)} {times[-1]:.3f} s;", end=" "
    )
    print(f"{server.memory() / 1e6:.0f} MB of memory; {command:.3f} s by `history`")
    user.close()


def run(user, options):
    if not options.transcripts:
        print("skipped: it needs --transcripts")
        return
    transcripts = sorted(Path(options.transcripts).rglob("*.jsonl"))
    queries = quality(user, transcripts)
    for size in options.sizes:
        cost(user.folder / str(size), transcripts, size * 1_000_000, queries)
