"""Bytes that reach the context for common kinds of data, beside the share of facts that they still hold.

The data is generated here. A script's facts are the answers to a question; a digest is asked nothing, and
its facts are what someone glancing at that output would need.
"""

import json
import random

from support import UNTHROTTLED

from .retrieval import ask_docs

WORDS = "cache parser upload session render queue token layout search export billing worker".split()


def phrase(chance, length):
    return " ".join(chance.choices(WORDS, k=length))


def snapshot(chance):
    rows = [f'  - link "{phrase(chance, 6)}" [ref=e{n}]:\n    - /url: /item?id={n}' for n in range(650)]
    rows[400] = '  - alert "Payment could not be processed" [ref=e400]'
    script = (
        "print(FILE_CONTENT.count('- link'), 'links'); print(*[l for l in FILE_CONTENT.splitlines() if 'alert' in l])"
    )
    return (
        "\n".join(["Page Title: Shop", *rows]),
        0,
        script,
        ["649 links", "could not be processed"],
        ["Shop", "could not be processed"],
    )


def issues(chance):
    items = [
        {"number": n, "title": phrase(chance, 7), "state": "closed" if n % 4 else "open", "body": phrase(chance, 130)}
        for n in range(60)
    ]
    items[41]["title"] = "Crash on start"
    script = "import json; d = json.loads(FILE_CONTENT); print(sum(i['state'] == 'open' for i in d), 'open', "
    script += "[i['number'] for i in d if 'Crash' in i['title']])"
    return json.dumps(items), 0, script, ["15 open", "[41]"], ["60 ×", '"open" ×15', "Crash on start"]


def access_log(chance):
    form = '10.0.0.{} - - [05/Jan/2026:10:00:00 +0000] "GET /{} HTTP/1.1" {} 512 "-" "curl/8"'
    rows = [
        form.format(n % 200, chance.choice(WORDS), 502 if n == 333 else 404 if n % 50 == 0 else 200) for n in range(500)
    ]
    script = "import collections; print(collections.Counter(l.split()[8] for l in FILE_CONTENT.splitlines()))"
    return "\n".join(rows), 0, script, ["'200': 489", "'404': 10", "'502': 1"], ['" 502 ', '" 404 ']


def table(chance):
    rows = [f"{n},{'north' if n % 5 else 'south'},{n % 100},{phrase(chance, 22)}" for n in range(500)]
    script = (
        "import csv; print(sum(int(r['amount']) for r in csv.DictReader(open(file_path)) if r['region'] == 'south'))"
    )
    return "\n".join(["id,region,amount,note", *rows]), 0, script, ["4750"], ["id,region,amount,note", "500 ×", "0..99"]


def git_log(chance):
    rows = [f"{chance.getrandbits(28):07x} {'fix' if n % 3 == 0 else 'feat'}: {phrase(chance, 9)}" for n in range(153)]
    script = "print(FILE_CONTENT.count(' fix: '), 'fixes; newest', FILE_CONTENT[:7])"
    return "\n".join(rows), 0, script, ["51 fixes", rows[0][:7]], rows[:2]


def tests(chance):
    rows = [f" ✓ {phrase(chance, 5)} ({n % 30} ms)" for n in range(300)]
    rows[120:120] = [" ✕ rounds the total", "   Expected: 10.05", "   Received: 10.04", "   at test/total.test.js:31:9"]
    facts = ["rounds the total", "Received: 10.04", "total.test.js:31", "1 failed, 300 passed"]
    script = "print(*[l for l in FILE_CONTENT.splitlines() if '✓' not in l], sep='\\n')"
    return "\n".join([*rows, "Tests: 1 failed, 300 passed"]), 1, script, facts, facts


def build(chance):
    rows = [f"compiled src/{phrase(chance, 3).replace(' ', '/')}.ts in {n % 90} ms" for n in range(300)]
    rows[200] = "src/cart.ts(14,3): error TS2322: Type 'string' is not assignable to type 'number'."
    facts = ["src/cart.ts(14,3)", "not assignable", "Found 1 error"]
    script = "print(*[l for l in FILE_CONTENT.splitlines() if 'error' in l], sep='\\n')"
    return "\n".join([*rows, "Found 1 error."]), 2, script, facts, facts


KINDS = (snapshot, issues, access_log, table, git_log, tests, build)


def run(user, options):
    server = user.serve(**UNTHROTTLED)

    def show(name, size, *ways):
        cells = "".join(f"{sent:9,} B {1 - sent / size:6.1%} {kept:3}/{facts:<3}" for sent, kept, facts in ways)
        print(f"{name:12}{size:9,} B{cells}")

    print(f"{'':23}{'by script: sent, saved, facts':>26}{'by digest':>16}")
    rows = []
    for kind in KINDS:
        text, code, script, answers, facts = kind(random.Random(1))
        size = user.write("data", text + "\n").stat().st_size
        replies = (
            server.call("ctx_execute_file", path="data", language="python", code=script),
            server.shell(f"cat data; exit {code}", error=None),
        )
        ways = [
            (len(reply.encode()), sum(fact in reply for fact in wanted), len(wanted))
            for reply, wanted in zip(replies, (answers, facts))
        ]
        show(kind.__name__, size, *ways)
        rows.append((size, *ways))
    sizes, *columns = zip(*rows)
    show("total", sum(sizes), *(tuple(map(sum, zip(*column))) for column in columns))
    if options.corpus:
        folder = options.corpus / "retrieval/fastify-docs"
        missed, replies = ask_docs(server, folder)
        asked = json.loads((folder / "questions.json").read_bytes())
        pages = sum((folder / "docs" / question["file"]).stat().st_size for question in asked)
        print("docs by search, against reading the page that holds each answer:")
        show("docs", pages, (sum(replies), len(replies) - len(missed), len(replies)))
