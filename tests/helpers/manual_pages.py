"""Reads the manual's pages as steps that can be run.

Each fenced block is one of these, and a block that is none of them is an error:

    ```console   Lines that start with "$ " are commands. What follows each is what it prints, on either stream.
    ```sh        A command on each line. Its output is not shown, and it must exit with 0.
    ```json      A tool call, {"name": …, "arguments": …}. The next block is the reply.

or it has one of these comments just above it:

    <!-- file: PATH -->       The block is written to that file.
    <!-- shows: SCENE -->     The block is what that scene gives.
    <!-- not run: REASON -->  The block needs the network, a real host or too much time.

A comment <!-- scene: SCENE --> plays what the prose says has happened, such as a conversation with an agent.
In printed text, "…" stands for any part of one line, and a line with only "…" for any number of lines.
"""

import json
import re
from typing import NamedTuple

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?ms)^(?P<fence>`{3,})(?P<language>\w*)\n(?P<body>.*?)^(?P=fence)$")
PIECE = re.compile(rf"{BLOCK.pattern}|^<!-- (?P<mark>[a-z ]+): (?P<value>[^\n]+) -->$")
WILDCARD = re.compile("…(?: {2,})?")  # with the spaces that keep a table in line
PROMPT = re.compile(r"(?m)^\$ (.+)\n")


class Step(NamedTuple):
    line: int
    kind: str  # "command", "quiet command", "call", or the word of a comment
    subject: object  # the command, the call, or the rest of the comment
    text: str = ""  # what the page shows


def commands_in(body, line):
    before, *parts = PROMPT.split(body)
    if before:
        raise ValueError(f"line {line}: a console block starts with a command")
    for command, printed in zip(parts[::2], parts[1::2]):
        yield Step(line + 1, "command", command, printed)
        line += 1 + printed.count("\n")


def steps_of(text):
    pieces = PIECE.finditer(text)

    def next_block(line):
        piece = next(pieces, None)
        if not piece or not piece["fence"]:
            raise ValueError(f"line {line}: a block must follow")
        return piece["body"]

    for piece in pieces:
        line = text.count("\n", 0, piece.start()) + 1
        if piece["mark"] == "scene":
            yield Step(line, "scene", piece["value"])
        elif piece["mark"] in ("file", "shows", "not run"):
            yield Step(line, piece["mark"], piece["value"], next_block(line))
        elif piece["language"] == "console":
            yield from commands_in(piece["body"], line)
        elif piece["language"] == "sh":
            commands = enumerate(piece["body"].splitlines(), line + 1)
            yield from (Step(number, "quiet command", command) for number, command in commands)
        elif piece["language"] == "json":
            yield Step(line, "call", json.loads(piece["body"]), next_block(line))
        else:
            raise ValueError(f"line {line}: nothing says how to check this")


def is_shown_as(printed, shown):
    """Whether a page that shows `shown` is true of `printed`. Spaces at the ends of lines do not count."""
    pattern = ""
    for line in shown.rstrip().splitlines():
        parts = map(re.escape, WILDCARD.split(line.rstrip()))
        pattern += r"(?:.*\n)*?" if line.strip() == "…" else ".*".join(parts) + "\n"
    return bool(re.fullmatch(pattern, "".join(line.rstrip() + "\n" for line in printed.rstrip().splitlines())))


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def links_of(page):
    """Where its links to other files and headings lead, each as a path and an anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
