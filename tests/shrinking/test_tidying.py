"""Tidying can be undone from what the model sees, and folds only what a runner itself marks."""

import json
import random
import re

import pytest
from support import ROOT

import context_mode as cm

FOLDER = "/home/user/shop"


def delivered(command, text, folder=FOLDER, failed=False):
    output = cm.text_output(text, cm.hint_from_command(command)).but(failed=failed)
    return cm.shrink(
        output, cm.Recipient(30_000, 30_000, root=folder), lambda blocks: cm.discard(blocks) or "out-1"
    ).text


def lines(template, count=30):
    return "".join(template.format(n) + "\n" for n in range(1, count + 1))


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("./check", lines("Checking svc{} ... ✅") + "Checking svc9 ... ❌\n"),
        ("./eval", lines("set{} accuracy: 91% (91/100)", 12) * 2 + "x accuracy: 12% (12/100)\n"),
        ("./health", lines("  ✓ service {} answers in 9000 ms")),
        ("./ledger", lines("2026-01-{:02}  rent" + " " * 30 + "120.00\n2026-01-01  pay   950.00" + " " * 20 + "x")),
        ("ls -l", lines("-rw-r--r--   1 ana   ana      4096 Jan  5 10:00 Track {}   final.wav")),
        ("od -c records", lines("00000{:02}   a   b               c   d  \\n")),
        ("stat -c %N links/*", lines(f"'links/{{}}' -> '{FOLDER}/lib/a.so'")),
        ("make -n", lines(f"cc -o part{{}} -Wl,-rpath,{FOLDER}/lib {FOLDER}/main.c")),
        ("grep starter gradle.lockfile", lines("org.springframework.boot:spring-boot-starter-{}:3.1.0=classpath")),
        ("rg starter gradle.lockfile", lines("org.springframework.boot:spring-boot-starter-{}:3.1.0=classpath")),
        ("rg starter; cat a.lock", lines("org.springframework.boot:spring-boot-starter-{}:3.1.0=classpath")),
        ("grep -rh x src", lines("src/billing/exporters/a.py:{}: quoted from a traceback")),
        ("grep -rn x logs", lines("logs/backups/nightly-10:42:00.log:{}:x")),
        ("./report", lines("src/billing/exporters/a.py:{}:x")),
        ("curl localhost", json.dumps([{"v": "a  b", "n": [1, 2]}] * 20, indent=2)),
        ("grep -rn x src", lines("src/a.py:{}:" + "x" * 60, 9)),
    ],
    ids=lambda value: value[:16],
)
def test_it_comes_as_it_was_printed(command, text):
    assert len(text) > 400 and delivered(command, text, failed="❌" in text) == text


def test_each_hit_stands_under_its_own_file():
    names = ["config/app.txt", "config/app.txt-20260101-old", "config/my notes: draft"]
    text = "".join(lines(name + ":{}:key", 9) for name in names)
    command = "grep -n -A1 key " + " ".join(f"'{name}'" for name in names)
    assert delivered(command, text) == "".join(f"{name}\n" + lines("{}:key", 9) for name in names)


def test_context_lines_and_hits_without_numbers():
    rows = ["{0}-1-a", "{0}:2:b", "--", "{0}-8-c:3:d", "{0}:9:e"] * 4
    text = "\n".join(row.format("./services/v-1-x/a.py") for row in rows) + "\n12:from another search"
    assert delivered("grep -rn -B1 x .; grep -n y b.py", text) == "\n".join(
        ["./services/v-1-x/a.py", *["1-a", "2:b", "--", "8-c:3:d", "9:e"] * 4, "", "12:from another search"]
    )
    plain = lines("docs/guide.md:10:{}:00 see https://example.com")
    assert delivered("rg see", plain).splitlines()[:2] == ["docs/guide.md", ":10:1:00 see https://example.com"]


def test_paths_open_from_where_the_agent_is():
    here = f"{FOLDER}/pkg/api"
    text = "".join(lines(f"{here}/part{{}}/{name}.py", 15) for name in "ab")
    assert delivered('find "$PWD"', text, here) == f"[Paths are relative to {here}/]\n" + text.replace(here + "/", "")
    mixed = lines("./part{}/a.py:1:x") + lines(f"{FOLDER}/lib/part{{}}.py:1:x")
    assert delivered(f"grep -rn x . {FOLDER}/lib", mixed, here) == mixed == delivered("rg -n x . lib", mixed)


def test_paths_go_under_their_folder():
    text = "".join(lines(f"services/billing/{folder}/file{{}}.py", 9) for folder in ("api", "jobs"))
    shown = delivered("find services -type f", text).splitlines()
    assert shown[:2] == ["services/billing/api/", "  file1.py"] and shown[10] == "services/billing/jobs/"


NAMES = ["a.py", "my file.txt", "app.txt", "app.txt-2026-01-05-old", "v-1-x", "a:b.md", "10:42.log", "Makefile", "é.go"]
TEXTS = ["x", "", "12:y", "3-z", "--", ":", "  a.py", "a.py:7:w", "src/", "\tq\r", "b-4-c", FOLDER + "/a.py"]


def generated(chance):
    """A call, what it printed, and the files of its hits, for a search, a listing or a table, among stray lines."""
    folder = chance.choice([FOLDER, FOLDER + "/pkg", "/srv/my shop", "/"])
    base = chance.choice(["", "./", "src/deep/", FOLDER + "/", FOLDER + "/pkg/", "/srv/my shop/"])
    paths = [base + "/".join(chance.choices(NAMES, k=chance.randint(1, 3))) for _ in range(chance.randint(1, 8))]
    kind, rows = chance.choice(["numbered", "numbered", "plain", "listing", "table"]), []
    for path in paths:
        number = chance.randint(1, 30)
        for _ in range(chance.randint(1, 12)):
            number += 1
            mark, text = chance.choice(":-"), chance.choice(TEXTS)
            rows.append(
                {
                    "numbered": f"{path}{mark}{number}{mark}{text}",
                    "plain": f"{path}:{text}",
                    "listing": f"{path}/{chance.choice(NAMES)}",
                    "table": f"{number:6}\t{text:12}{path:>50}",
                }[kind]
            )
        rows += chance.choices(TEXTS, k=chance.choice([0, 0, 0, 1]))
    command = {"numbered": "rg -n -C2 x", "plain": "rg x", "listing": "find .", "table": "ls -l; nl t"}[kind]
    return command, "\n".join(rows) + chance.choice(["", "\n"]), folder


@pytest.mark.parametrize("seed", range(4))
def test_the_original_can_be_rebuilt_from_what_is_delivered(seed):
    chance, changed = random.Random(seed), 0
    for command, text, folder in (generated(chance) for _ in range(400)):
        shown = delivered(command, text, folder)
        changed += shown != text
        assert shown == text or cm.untidy(shown, cm.hint_from_command(command)) == text
    assert changed > 100


@pytest.mark.parametrize("mark", cm.RUNNER_MARKS, ids=lambda mark: mark.example[:30])
def test_each_mark_knows_its_example(mark):
    assert cm.runners_marks([mark.example, "Tests: 1 passed"])[0][0] == mark.says


LIKE_LINES = [
    "Checking svc{} ... ok",
    "Checking service {} at https://example.com/health ... done",
    "Fetching https://example.com/assets/{}.tar.gz: 200 OK",
    "Downloading https://example.com/assets/{}.tar.gz",
    "Setting up tenant {} in region west",
    "Compiling report {} for the board",
    "ok {} rows copied",
    "✓ certificate {} is valid for 90 days",
    "PASS rule {} score 98",
    "[ OK ] unit {} started",
    "model{} accuracy: 91% (91/100)",
    "ok  \tshop/p{}\t0.003s\tcoverage: 100.0% of statements",
]
ODD_WORDS = ["❌", "[DOWN]", "404", "EXPIRED", ": 3 issues", "12%", "0", "zzz", "-", "ÜBERFÄLLIG", "?"]


def with_an_odd_one(chance, template):
    rows = [template.format(n) for n in range(chance.randint(10, 60))]
    words = re.split(r"(\s+)", rows[at := chance.randrange(len(rows))])
    words[2 * chance.randrange(len(words) // 2 + 1)] = chance.choice(ODD_WORDS)
    rows[at] = "".join(words)
    return rows, rows[at]


@pytest.mark.parametrize("seed", range(3))
def test_a_line_that_differs_survives_unless_a_runner_marks_it(seed):
    chance = random.Random(seed)
    for template in LIKE_LINES * 8:
        rows, odd = with_an_odd_one(chance, template)
        assert odd in delivered("./check", "\n".join(rows), failed=chance.random() < 0.5).split("\n")
    for mark in cm.RUNNER_MARKS * 3:
        rows, odd = with_an_odd_one(chance, mark.example)
        rows.append("Tests: 1 passed")
        assert odd in delivered("make", "\n".join(rows)).split("\n") or cm.runners_marks([odd, rows[-1]])[0][0]


@pytest.mark.parametrize("name", ["go", "jest", "vitest", "mocha"])
def test_a_real_runners_passes_are_counted(name):
    printed = (ROOT / f"tests/outputs/{name}.txt").read_text().split("\n")
    folded = cm.fold_routine(printed)
    counts = [int(count) for count in re.findall(r"(?m)^\[(\d+) (?:more passing|lines that)", "\n".join(folded))]
    assert sum(counts) > 30 and len(folded) - len(counts) + sum(counts) == len(printed)


def test_a_test_that_was_announced_and_never_passed_stays():
    text = lines("=== RUN   TestLine{0}\n--- PASS: TestLine{0} (0.00s)") + "=== RUN   TestHangs\n"
    assert "=== RUN   TestHangs" in delivered("go test -v", text) and "TestLine9" not in delivered("go test -v", text)


def test_a_namesakes_pass_does_not_hide_the_test_that_died():
    passes = lines("=== RUN   TestLine{0}\n--- PASS: TestLine{0} (0.00s)")
    text = f"{passes}=== RUN   TestLine1\nFAIL\tshop/b\t0.01s\n{passes}"
    assert "=== RUN   TestLine1\nFAIL" in delivered("go test -v ./...", text, failed=True)


def test_a_test_with_a_remark_is_no_plain_pass():
    text = lines("✔ adds up order {} (1ms)") + "✔ refunds (1ms) # not written yet\nℹ pass 30\n"
    assert "not written yet" in delivered("node --test", text)


@pytest.mark.parametrize("command", ["grep libs paths.pth", "ls; cat paths.pth"])
def test_paths_in_a_files_text_stay(command):
    text = lines(FOLDER + "/libs/part{}")
    assert delivered(command, text) == text
