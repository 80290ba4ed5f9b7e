"""Repeats are left out, and never where the agent might not have the text."""

import json
import random
import re
import sqlite3

import pytest
from agents import Agent, source_file

TEXT = source_file()
LINES = TEXT.split("\n")


@pytest.fixture
def agent(user):
    agent = Agent(user)
    agent.prompt()
    return agent


def is_whole(shown, text=TEXT):
    return all(line in shown for line in text.split("\n")) and "left out" not in shown


def test_a_second_read_is_short_and_asking_again_gives_all(agent):
    assert is_whole(agent.read("a.py", TEXT))
    note = "Lines 1-80 are left out: unchanged since your earlier read of a.py. Repeat the call to get every line."
    assert agent.read("a.py", TEXT) == f"0\t[{note}]"
    assert is_whole(agent.read("a.py", TEXT))


def test_a_changed_line_comes_with_its_true_number_and_three_on_each_side(agent):
    agent.read("a.py", TEXT)
    shown = agent.read("a.py", TEXT.replace("total * 20 ", "price * 20 "))
    assert re.findall(r"(?m)^(\d+)\t", shown) == [str(number) for number in range(39, 46)]
    assert "42\t    return order.price * 20" in shown and "Lines 1-38" in shown and "Lines 46-80" in shown


def test_removed_lines_show_as_a_seam(agent):
    agent.bash("cat a.py", TEXT)
    shown = agent.bash("cat a.py", "\n".join(LINES[:40] + LINES[44:]))
    assert "\n".join(LINES[37:40] + LINES[44:47]) in shown and shown.count("lines left out") == 2


def test_a_file_cut_short_shows_its_new_end(agent):
    agent.read("a.py", TEXT)
    assert f"60\t{LINES[59]}" in agent.read("a.py", "\n".join(LINES[:60]) + "\n")


def test_a_change_that_is_undone_is_shown(agent):
    agent.bash("cat a.py", TEXT)
    agent.bash("cat a.py", TEXT.replace("total * 20 ", "price * 20 "))
    assert LINES[41] in agent.bash("cat a.py", TEXT)


def test_a_change_that_was_seen_in_a_range_and_undone_is_shown(agent):
    agent.read("a.py", TEXT)
    agent.read("a.py", TEXT.replace("total * 20 ", "price * 20 "), 35, 15)
    assert LINES[41] in agent.read("a.py", TEXT)


def test_asking_again_gives_all_though_a_time_in_it_differs(agent):
    shown = [agent.bash("./report", f"{TEXT}took 0.{n} s\n") for n in range(3)]
    assert [is_whole(text) for text in shown] == [True, False, True]


def test_a_value_that_goes_back_is_shown(agent):
    shown = [agent.bash("./settings", f"{TEXT}replicas = {n}\n{source_file(name='other')}") for n in (3, 5, 5, 3)]
    assert "replicas = 3" in shown[-1]


def test_a_patch_counts_whatever_its_tool_is_called(agent):
    added = "".join(f"+{line}\n" for line in LINES)
    agent.call(
        "ApplyPatch", {"diff": f"*** Begin Patch\n*** Add File: a.py\n{added}*** End Patch"}, {}, lambda _: "Done."
    )
    assert "what you wrote to a.py" in agent.bash("cat a.py", TEXT)


@pytest.mark.parametrize("old", [LINES[41], LINES[41].strip(), "total * 20 "], ids=["line", "no indent", "part"])
def test_an_edit_that_was_undone_behind_its_back_is_shown(old, agent):
    agent.read("a.py", TEXT)
    agent.change("Edit", "a.py", old_string=old, new_string=old.replace("total", "price"))
    assert LINES[41] in agent.read("a.py", TEXT)


def test_what_the_agent_wrote_counts(agent):
    agent.change("Write", "a.py", content=TEXT)
    assert "what you wrote to a.py" in agent.read("a.py", TEXT)
    other = source_file(name="other")
    agent.bash(f"cat > b.py <<'END'\n{other}END", "")
    agent.change("Edit", "b.py", old_string="def other_7(order):", new_string="def seventh(order):")
    shown = agent.bash("cat b.py", other.replace("other_7(", "seventh("))
    assert "what you wrote to b.py, with your edits applied" in shown and len(shown) < 300


def test_numbers_that_are_new_can_be_counted_from_every_tenth_line(agent):
    agent.bash("cat a.py", TEXT)
    shown = agent.bash("nl -ba a.py", "".join(f"{n:6}\t{line}\n" for n, line in enumerate(LINES[:-1], 1)))
    assert re.findall(r"(?m)^(\d+)\t", shown) == [str(number) for number in range(1, 80, 10)]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("git diff", "@@ -0,0 +1,80 @@\n" + "".join(f"+{line}\n" for line in LINES[:-1])),
        ("cat b.py; git diff", "@@ -0,0 +1,80 @@\n" + "".join(f"+{line}\n" for line in LINES[:-1])),
        ("grep -n . a.py", "".join(f"{n}:{line}\n" for n, line in enumerate(LINES[:-1], 1))),
    ],
    ids=["diff", "diff after a file", "hits"],
)
def test_diffs_and_hits_are_never_shortened_and_a_first_read_after_them_is_whole(command, output, agent):
    assert agent.bash(command, output) == agent.bash(command, output) == output
    assert agent.bash("cat a.py", TEXT) == TEXT


@pytest.mark.parametrize("read", [Agent.read, lambda agent, name, text: agent.bash(f"sed -n 1,99p {name}", text)])
def test_the_first_read_of_a_file_is_whole_however_like_another(read, agent):
    read(agent, "web/package.json", TEXT)
    assert read(agent, "api/package.json", TEXT).count("def step_") == 40
    assert "api/package.json" in read(agent, "api/package.json", TEXT)


def test_a_note_names_its_file(agent):
    agent.bash("cat *.py a.py", TEXT)
    assert "Lines 1-80 of a.py " in agent.read("a.py", TEXT)


@pytest.mark.parametrize("above", ["import os", "import os\nimport re\nimport sys"], ids=["a line", "several"])
def test_lines_that_hold_an_edit_are_never_called_an_older_version(above, agent):
    agent.read("a.py", "\n" * 9 + TEXT, 10, 80)
    agent.change("Edit", "a.py", old_string=LINES[41], new_string="    return 0")
    agent.change("Edit", "a.py", old_string=above, new_string="import json")
    shown = agent.bash("sed -n 10,89p a.py", TEXT.replace(LINES[41], "    return 0"))
    assert "older" not in shown and ("return 0" in shown or "with your edits applied" in shown)


def test_a_result_that_the_host_has_cleared_is_sent_again(agent):
    agent.read("a.py", TEXT)
    agent.bash("ls", "a.py")
    (folder := agent.main.with_suffix("") / "tool-results").mkdir(parents=True)
    (folder / f"{agent.rows[-4]['toolUses'][0]['tool_use_id']}.txt").write_text(TEXT)
    assert agent.read("a.py", TEXT).count("def step_") == 40


def age(user, seconds):
    with sqlite3.connect(next(user.data.glob("projects/*/sessions.db"))) as log:
        for name, text in log.execute("SELECT id, given FROM agents").fetchall():
            cursor, seen, rows = json.loads(text)
            log.execute("UPDATE agents SET given = ? WHERE id = ?", (json.dumps([cursor, seen - seconds, rows]), name))
    log.close()


def go_back(agent):
    agent.leaf = "u0"
    agent.prompt()


LOSSES = {
    "compaction": Agent.compact,
    "compaction seen only in the transcript": lambda agent: agent.write("system", subtype="microcompact_boundary"),
    "resume": lambda agent: agent.event("SessionStart", source="resume"),
    "clear": lambda agent: agent.event("SessionStart", source="clear"),
    "rewind": lambda agent: agent.write("last-prompt", rewound=True),
    "rewind without a mark": go_back,
    "idle": lambda agent: age(agent.user, 31 * 60),
    "150 KB later": lambda agent: [agent.read(f"{n}.py", source_file(900, f"f{n}")) for n in range(6)],
}


@pytest.mark.parametrize("loss", LOSSES)
def test_the_text_comes_again_where_the_agent_may_have_lost_it(loss, agent):
    agent.read("a.py", TEXT)
    agent.bash("true", "")
    LOSSES[loss](agent)
    assert is_whole(agent.read("a.py", TEXT))
    assert not is_whole(agent.read("a.py", TEXT))


def test_a_prompt_or_a_short_pause_loses_nothing(agent):
    agent.read("a.py", TEXT)
    agent.prompt()
    age(agent.user, 20 * 60)
    assert not is_whole(agent.read("a.py", TEXT))


def test_only_what_was_delivered_to_this_agent_counts(user, agent):
    agent.read("a.py", TEXT, arrives="<persisted-output>\nOutput too large.")
    assert is_whole(agent.read("a.py", TEXT))
    assert is_whole(Agent(user, "helper").read("a.py", TEXT)) and is_whole(Agent(user, session="s2").read("a.py", TEXT))
    other = source_file(name="other")
    agent.read("b.py", other)
    assert is_whole(agent.bash("cat b.py", other, together=True), other)


def test_with_no_transcript_nothing_is_left_out(user):
    assert user.bash("cat a.py", TEXT) == user.bash("cat a.py", TEXT) == {}


def test_a_compaction_counts_though_the_log_was_locked(user, agent):
    agent.read("a.py", TEXT)
    lock = sqlite3.connect(next(user.data.glob("projects/*/sessions.db")), isolation_level=None)
    lock.execute("BEGIN IMMEDIATE")
    agent.event("PreCompact")
    lock.close()
    assert is_whole(agent.read("a.py", TEXT))


@pytest.mark.parametrize("setting", [{"DISABLE": "repeats"}, {"DISABLE": "digests"}, {"KEEP_WHOLE": "cat"}])
def test_settings_that_keep_repeats(setting, user, agent):
    user.env |= {f"CONTEXT_MODE_{key}": value for key, value in setting.items()}
    assert agent.bash("cat a.py", TEXT) == agent.bash("cat a.py", TEXT) == TEXT


def test_our_own_tools_leave_out_repeats_apart_from_ctx_read(agent):
    def ours(tool):
        reply = [{"type": "text", "text": "exit 0\n" + TEXT}]
        return agent.call(f"mcp__context-mode__{tool}", {"code": "cat a.py"}, reply, lambda given: given[0]["text"])

    agent.read("a.py", TEXT)
    assert is_whole(ours("ctx_read"))
    agent.compact()
    agent.read("a.py", TEXT)
    assert re.match(r"exit 0\n(.*\n){3}\[\d+ lines left out", ours("ctx_execute"))


def test_the_record_of_what_was_given_holds_no_text(user, agent):
    agent.read("a.py", TEXT)
    assert b"as agreed" not in user.stored_bytes()


def test_the_saving_is_booked(user, agent):
    first, second = agent.read("a.py", TEXT), agent.read("a.py", TEXT)
    saved = json.loads(user.cli("stats", "--json"))["conversation"]["steps"]["repeats"]
    assert saved == pytest.approx(len(first) - len(second), abs=5)
    assert "By step: tidying 0 B, repeats 2." in user.cli("stats")


SINCE = r", with your edits applied| \(an older version\)| \(before your edits elsewhere in the file\)"
ORIGIN = rf"(?:lines (\d+)-(\d+) of|in) (.+?)({SINCE})?"
SHELL_NOTE = re.compile(rf"\[(\d+) lines left out: the same as {ORIGIN}\]")
READ_NOTE = re.compile(
    rf"Lines (\d+)-(\d+) (?:of \S+ )?(?:\(`.*?` … `.*?`\) )?are left out: "
    rf"(?:unchanged since (.+?)|the same as {ORIGIN})\.(?= )"
)


class Memory:
    """What one agent was given, kept apart from the product: texts by the name that a note would call them."""

    def __init__(self):
        self.texts = []  # name, file, the number of the first line, lines (None where left out)

    def recall(self, name, first, last):
        found = (
            lines[first - start : last - start + 1]
            for title, _, start, lines in self.texts
            if title == name and first >= start
        )
        return [lines for lines in found if len(lines) == last - first + 1 and None not in lines]

    def named(self, count, first, last, name, *_):
        """What a note's words can mean. Edited lines have no numbers, so there they are any that many in a row."""
        if first:
            return self.recall(name, int(first), int(last))
        return [lines for first in range(1, 200) for lines in self.recall(name, first, first + count - 1)]

    def edit(self, file, old, new):
        for name, shown, start, lines in list(self.texts):
            for at in range(len(lines)):
                if shown == file and lines[at : at + len(old)] == old:
                    self.texts.append((name, file, start, lines[:at] + new + lines[at + len(old) :]))


def rebuilt_from_shell(shown, original, memory):
    lines = []
    for row in shown.removesuffix("\n[Repeat the call to get every line.]").split("\n"):
        if note := SHELL_NOTE.fullmatch(row):
            count = int(note[1])
            assert original[len(lines) : len(lines) + count] in memory.named(count, *note.groups()[1:]), row
            lines += [None] * count
        else:
            lines.append(row)
    return lines


def rebuilt_from_read(shown, original, start, memory):
    rows = {int(number): line for number, line in re.findall(r"(?m)^([1-9]\d*)\t(.*)", shown)}
    for first, last, same, *origin in READ_NOTE.findall(shown):
        first, last = int(first), int(last)
        recalled = memory.recall(same, first, last) if same else memory.named(last - first + 1, *origin)
        assert original[first - start : last - start + 1] in recalled, shown
        rows |= dict.fromkeys(range(first, last + 1))
    assert sorted(rows) == list(range(start, start + len(original)))
    return [rows[number] for number in sorted(rows)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_every_shortened_result_can_be_rebuilt_from_what_that_agent_was_given(seed, user):
    chance = random.Random(seed)

    def some_lines(count):
        return [
            chance.choice(["}", "    return nil", *[f"    total += weigh(order, {chance.randrange(999)})"] * 4])
            for _ in range(count)
        ]

    shared = some_lines(15)
    files = {name: some_lines(40) + shared + some_lines(40) for name in ("a.go", "b.go")}
    agents = [(Agent(user), Memory()), (Agent(user, "helper"), Memory())]
    shortened = 0
    for _ in range(70):
        (agent, memory), name = chance.choice(agents[:1] + agents), chance.choice(list(files))
        lines, action = (
            files[name],
            chance.choice(["read"] * 5 + ["shell"] * 5 + ["edit"] * 2 + ["other"] * 2 + ["compact"]),
        )
        start, count = chance.choice([(1, len(lines)), (chance.randint(1, 50), chance.randint(20, 60))])
        original = lines[start - 1 : start - 1 + count]
        if action == "compact":
            agent.compact()
            memory.texts.clear()
        elif action in ("edit", "other"):
            old, new = original[10 : 10 + chance.randint(1, 6)], some_lines(chance.randint(1, 8))
            lines[start + 9 : start + 9 + len(old)] = new
            if action == "edit":
                agent.change("Edit", name, old_string="\n".join(old), new_string="\n".join(new))
                memory.edit(name, old, new)
                memory.texts.append((f"what you wrote to {name}", name, 1, new))
        else:
            if action == "read":
                shown = agent.read(name, "\n".join(lines), *([start, count] if start > 1 else []))
                original = original if start > 1 else lines[:]
                title, given = f"your earlier read of {name}", rebuilt_from_read(shown, original, start, memory)
            else:
                command = f"sed -n {start},{start + count - 1}p {name}"
                given = rebuilt_from_shell(agent.bash(command, "\n".join(original)), original, memory)
                title, start = f"the earlier output of `{command}`", 1
            assert len(given) == len(original) and all(line in (true, None) for line, true in zip(given, original))
            memory.texts.append((title, name, start, given))
            shortened += None in given
    assert shortened >= 8 and user.errors() == ""
