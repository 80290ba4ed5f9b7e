"""Tidying makes hits and paths shorter, and can be undone from what the model sees."""

import json
import random

import pytest
from digests import delivered, shown
from sample_outputs import FOLDER, HITS, numbered

import context_mode as cm


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("./check", numbered("Checking svc{} ... ✅") + "Checking svc9 ... ❌\n"),
        ("./eval", numbered("set{} accuracy: 91% (91/100)", 12) * 2 + "x accuracy: 12% (12/100)\n"),
        ("./health", numbered("  ✓ service {} answers in 9000 ms")),
        ("./ledger", numbered("2026-01-{:02}  rent" + " " * 30 + "120.00\n2026-01-01  pay   950.00" + " " * 20 + "x")),
        ("ls -l", numbered("-rw-r--r--   1 ana   ana      4096 Jan  5 10:00 Track {}   final.wav")),
        ("od -c records", numbered("00000{:02}   a   b               c   d  \\n")),
        ("stat -c %N links/*", numbered(f"'links/{{}}' -> '{FOLDER}/lib/a.so'")),
        ("make -n", numbered(f"cc -o part{{}} -Wl,-rpath,{FOLDER}/lib {FOLDER}/main.c")),
        ("grep starter gradle.lockfile", numbered("org.springframework.boot:spring-boot-starter-{}:3.1.0=classpath")),
        ("rg starter gradle.lockfile", numbered("org.springframework.boot:spring-boot-starter-{}:3.1.0=classpath")),
        ("rg starter; cat a.lock", numbered("org.springframework.boot:spring-boot-starter-{}:3.1.0=classpath")),
        ("grep -rh x src", numbered("src/billing/exporters/a.py:{}: quoted from a traceback")),
        ("grep -rn x logs", numbered("logs/backups/nightly-10:42:00.log:{}:x")),
        ("./report", numbered("src/billing/exporters/a.py:{}:x")),
        ("curl localhost", json.dumps([{"v": "a  b", "n": [1, 2]}] * 20, indent=2)),
        ("grep -rn x src", numbered("src/a.py:{}:" + "x" * 60, 9)),
    ],
    ids=lambda value: value[:16],
)
def test_what_only_looks_untidy_comes_as_it_was_printed(command, text):
    assert len(text) > 400
    assert delivered(command, text, failed="❌" in text) == text


def test_each_hit_stands_under_its_own_file():
    names = ["config/app.txt", "config/app.txt-20260101-old", "config/my notes: draft"]
    text = "".join(numbered(name + ":{}:key", 9) for name in names)
    command = "grep -n -A1 key " + " ".join(f"'{name}'" for name in names)
    assert delivered(command, text) == "".join(f"{name}\n" + numbered("{}:key", 9) for name in names)


@pytest.mark.parametrize(
    "command", ["git status --short; grep -rn total src", "git add -A && git grep -n total", "rg -n total"]
)
def test_no_hit_is_lost_through_the_hook(command, user):
    found, file = [], ""
    for line in shown(user.bash(command, HITS)).splitlines():
        if line[0].isdigit():
            found.append(f"{file}:{line}")
        else:
            file = line
    assert found == HITS.splitlines()


def test_context_lines_stand_under_their_file():
    rows = ["{0}-1-a", "{0}:2:b", "--", "{0}-8-c:3:d", "{0}:9:e"] * 4
    text = "\n".join(row.format("./services/v-1-x/a.py") for row in rows) + "\n12:from another search"
    tidied = ["./services/v-1-x/a.py", *["1-a", "2:b", "--", "8-c:3:d", "9:e"] * 4, "", "12:from another search"]
    assert delivered("grep -rn -B1 x .; grep -n y b.py", text) == "\n".join(tidied)


def test_a_hit_without_a_number_cannot_be_taken_for_one_with():
    text = numbered("docs/guide.md:10:{}:00 see https://example.com")
    assert delivered("rg see", text).splitlines()[:2] == ["docs/guide.md", ":10:1:00 see https://example.com"]


def test_paths_open_from_where_the_agent_is():
    here = f"{FOLDER}/pkg/api"
    text = "".join(numbered(f"{here}/part{{}}/{name}.py", 15) for name in "ab")
    assert delivered('find "$PWD"', text, here) == f"[Paths are relative to {here}/]\n" + text.replace(here + "/", "")


def test_a_mix_of_relative_and_absolute_paths_stays():
    mixed = numbered("./part{}/a.py:1:x") + numbered(f"{FOLDER}/lib/part{{}}.py:1:x")
    assert delivered(f"grep -rn x . {FOLDER}/lib", mixed, f"{FOLDER}/pkg/api") == mixed
    assert delivered("rg -n x . lib", mixed) == mixed


def test_paths_go_under_their_folder():
    text = "".join(numbered(f"services/billing/{folder}/file{{}}.py", 9) for folder in ("api", "jobs"))
    shown = delivered("find services -type f", text).splitlines()
    assert shown[:2] == ["services/billing/api/", "  file1.py"]
    assert shown[10] == "services/billing/jobs/"


@pytest.mark.parametrize("command", ["grep libs paths.pth", "ls; cat paths.pth"])
def test_paths_in_a_files_text_stay(command):
    text = numbered(FOLDER + "/libs/part{}")
    assert delivered(command, text) == text


def test_the_hosts_own_glob_is_tidied(user):
    response = {"filenames": [f"{user.project}/src/deep/file{n}.py" for n in range(30)], "truncated": True}
    tidied = user.claude("PostToolUse", tool_name="Glob", tool_input={}, tool_response=response)["updatedToolOutput"]
    assert tidied["truncated"]
    assert "\n  file29.py" in tidied["filenames"][0]


def answer_to_grep(user):
    response = {"mode": "content", "filenames": [], "content": HITS, "appliedLimit": 250}
    return user.claude("PostToolUse", tool_name="Grep", tool_input={}, tool_response=response)


def test_the_hosts_own_grep_is_tidied(user):
    tidied = answer_to_grep(user)["updatedToolOutput"]
    assert tidied["appliedLimit"] == 250
    assert tidied["content"].count("total :=") == 241
    assert len(tidied["content"]) < len(HITS)


def test_tidying_can_be_disabled(user):
    user.env["CONTEXT_MODE_DISABLE"] = "tidying"
    assert answer_to_grep(user) == {}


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
    chance = random.Random(seed)
    changed = 0
    for _ in range(400):
        command, text, folder = generated(chance)
        tidied = delivered(command, text, folder)
        if tidied != text:
            changed += 1
            assert cm.untidy(tidied, cm.hint_from_command(command)) == text
    assert changed > 100
