"""The same work at one and at ten times the size."""

import os
from unittest import mock

import context_mode

from .speed import Ours, make_log, turn_about


def filled(folder, events, decisions):
    side = Ours(folder)
    Message = context_mode.Message
    kinds = ["call"] * 14 + ["agent", "user"]
    messages = [Message(kinds[n % 16], f"event {n} about module m{n % 700}", tool="Read") for n in range(events)]
    with mock.patch.dict(os.environ, CONTEXT_MODE_DIR=str(side.user.data)):
        context_mode.data_path.cache_clear()
        project = context_mode.project_at(str(side.user.project))
        context_mode.leave_for_history(project, context_mode.Recording("claude", "s1"), messages)
    side.user.cli("handoff")
    rules = "".join(
        f"## {context_mode.DECISION_TYPES[n % 4]}\n- Module m{n} keeps its own queue\n" for n in range(decisions)
    )
    side.user.cli("memory", "import", "-", stdin=rules)
    return side


def run(user, _):
    print(f"{'':52}{'1x':>10}{'10x':>10}{'ratio':>7}")

    def show(name, small, large, scale=1e3):
        print(f"{name:52}{small * scale:10.1f}{large * scale:10.1f}{large / small:7.2f}", flush=True)

    figures = []
    for size in 20_000_000, 200_000_000:
        make_log(log := user.folder / "large.log", size)
        figures.append(Ours(user.folder / str(size)).large_log(log, patience=600))
    names = {
        "20 MB log, to the reply (s)": 1,
        "  peak memory (MB)": 1e-6,
        "  with a first search (s)": 1,
        "  disk (MB)": 1e-6,
    }
    for (name, scale), small, large in zip(names.items(), *figures):
        show(name, small, large, scale)
    sides = filled(user.folder / "small", 5000, 500), filled(user.folder / "large", 50_000, 5000)
    hooks = {
        "PostToolUse": Ours.recording_hook,
        "PreToolUse": lambda side: side.hook("PreToolUse"),
        "SessionStart after a summary": lambda side: side.hook("SessionStart", source="compact"),
        "a prompt that asks why": lambda side: side.hook("UserPromptSubmit", prompt="Why does m77 keep a queue?"),
    }
    for name, measure in hooks.items():
        show(f"5,000 messages: {name} (ms)", *turn_about(sides, 20, measure))
