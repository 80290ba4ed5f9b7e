"""In a random session, every note of lines left out names text that this agent was really given."""

import random
import re

import pytest
from agents import Agent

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
    """The lines of a shell result, with None for each that a note stands for. Each note is checked."""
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
    """The same for a result of Read, whose lines have numbers."""
    rows = {int(number): line for number, line in re.findall(r"(?m)^([1-9]\d*)\t(.*)", shown)}
    for first, last, same, *origin in READ_NOTE.findall(shown):
        first, last = int(first), int(last)
        recalled = memory.recall(same, first, last) if same else memory.named(last - first + 1, *origin)
        assert original[first - start : last - start + 1] in recalled, shown
        rows |= dict.fromkeys(range(first, last + 1))
    assert sorted(rows) == list(range(start, start + len(original)))
    return [rows[number] for number in sorted(rows)]


# An "edit" is the agent's own, and "other" is a change that it does not see.
ACTIONS = ["read"] * 5 + ["shell"] * 5 + ["edit"] * 2 + ["other"] * 2 + ["compact"]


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
        lines = files[name]
        action = chance.choice(ACTIONS)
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
            assert len(given) == len(original)
            for line, true in zip(given, original):
                assert line in (true, None)
            memory.texts.append((title, name, start, given))
            shortened += None in given
    assert shortened >= 8
    assert user.errors() == ""
