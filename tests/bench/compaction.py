"""What a compaction and a handoff cost in time and memory, and a first search over a great many transcripts."""

import json
import shutil
import statistics
import sys

from agents import Agent
from support import MODULE, UNTHROTTLED

from .speed import Ours, timed

BYTES_PER_TOKEN = 4
SOURCE = MODULE.read_text().split("\n")
# Runs a command, and prints its peak memory. A child of the benchmark itself would inherit the benchmark's.
PEAK = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(r.RUSAGE_CHILDREN)[2])"


def work_through(agent, size, turns_a_prompt=1):
    """Turns of reading real source, editing it and running tests, until the context holds so many bytes."""
    turn = 0
    while size > 0:
        turn += 1
        first = turn * 150 % (len(SOURCE) - 150)
        lines, path = SOURCE[first : first + 150], str(agent.user.project / f"part{turn % 40}.py")
        read = "\n".join(f"{number}\t{line}" for number, line in enumerate(lines, 1))
        run = "".join(f"tests/test_{turn}.py::test_case_{n} PASSED\n" for n in range(30))
        old = "\n".join(lines[70:75])
        if (turn - 1) % turns_a_prompt == 0:
            agent.write("user", f"Now tidy part {turn}, and keep its interface")
        agent.did("Read", read, file_path=path)
        agent.say(f"Part {turn} needs one change. " * 10)
        agent.did("Edit", file_path=path, old_string=old, new_string=f"{old}\n# step {turn}")
        agent.did("Bash", run, command=f"pytest tests/test_{turn}.py -v")
        agent.say(f"Part {turn} is done.")
        size -= len(read + run + old * 2) + 400


def measured(user, *arguments, stdin=""):
    """The seconds and the peak bytes of a command of ours, and what it printed."""
    done = []
    command = [sys.executable, "-c", PEAK, user.home / ".local/bin/context-mode", *arguments]
    seconds = timed(lambda: done.append(user.run(command, stdin)))
    answer, _, peak = done[0].stdout.rstrip().rpartition("\n")
    return seconds, int(peak) * 1024, answer


def compaction(agent):
    payload = {"session_id": agent.session, "cwd": str(agent.user.project), "messages": agent.rows, **agent.fields}
    return measured(agent.user, "hook", "claude", "compact", stdin=json.dumps(payload))


def first_compaction(folder, tokens):
    """Seconds, peak bytes and rows, with nothing archived before."""
    agent = Agent(Ours(folder).user)
    work_through(agent, tokens * BYTES_PER_TOKEN)
    seconds, peak, answer = compaction(agent)
    assert "Now tidy part 1," in json.loads(answer)["messages"][0]["text"]
    return seconds, peak, len(agent.rows)


def very_long(folder, size):
    """A conversation of so many bytes of transcript, in which the context holds only the last 200,000 tokens."""
    agent = Agent(Ours(folder).user)
    while agent.path.stat().st_size < size:
        agent.rows = []
        agent.write("system", subtype="compact_boundary")
        work_through(agent, 200_000 * BYTES_PER_TOKEN, turns_a_prompt=40)
    tries = []
    while not tries or not tries[-1][2]:
        tries.append(compaction(agent))
    took = ", ".join(f"{seconds:.1f} s" for seconds, _, _ in tries)
    print(f"With {size / 1e6:.0f} MB of transcript and none of it archived, a compaction's tries take {took}")
    for name, work in {"compaction": compaction, "handoff": lambda _: measured(agent.user, "handoff")}.items():
        runs = []
        for _ in range(5):
            work_through(agent, 20_000)
            runs.append(work(agent))
            assert "Now tidy part 1," in runs[-1][2]
        seconds, peak = (statistics.median(run[at] for run in runs) for at in (0, 1))
        print(f"  and then a {name}: {seconds:.2f} s, {peak / 1e6:.0f} MB")


def first_search(user, size):
    agent = Agent(user)
    work_through(agent, 4_000_000)
    count = size // agent.path.stat().st_size + 1
    for number in range(count - 1):
        shutil.copy(agent.path, agent.path.with_stem(f"copy{number}"))
    server, replies = user.serve(**UNTHROTTLED), []
    server.initialize(name="claude-code")
    seconds = timed(lambda: replies.append(server.search("tidy part 77", source="conversations")))
    print(f"The first search over {count} transcripts, {size / 1e6:.0f} MB: {seconds:.1f} s. It ends:")
    print("  " + replies[0].splitlines()[-1])
    assert "Now tidy part 77" in replies[0]


def run(user, _):
    figures = []
    for tokens in 100_000, 1_000_000:
        runs = [first_compaction(user.folder / f"{tokens}-{n}", tokens) for n in range(5)]
        figures.append(tuple(map(statistics.median, zip(*runs))))
        seconds, peak, rows = figures[-1]
        print(f"A compaction of {tokens:>9,} tokens in {rows:>5,} rows: {seconds:.2f} s, {peak / 1e6:.0f} MB")
    print(f"Ten times the rows take {figures[1][0] / figures[0][0]:.1f} times as long")
    very_long(user.folder / "very long", 300_000_000)
    first_search(user, 500_000_000)
