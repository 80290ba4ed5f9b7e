"""Bringing on a compaction in the real Claude Code, and looking at the request that follows it."""

import json

from api_rules import blocks_in
from real_hosts import write_json

OVER_OUR_WINDOW = 180_000  # tokens; the host's own window is 1,000,000, or after a while 400,000
OPENING = "[context-mode recap of"


def blocks(request, kind, role):
    messages = [message for message in request["messages"] if message["role"] == role]
    return [block for message in messages for block in blocks_in(message) if block["type"] == kind]


def recap_in(request):
    (recap,) = [block["text"] for block in blocks(request, "text", "user") if block["text"].startswith(OPENING)]
    return recap


def work(claude, name, tokens=OVER_OUR_WINDOW):
    """Steps that print more than stays as it was, fill the window, and go on."""
    printing = [claude.shell(f"seq -f '{name} {n} row %g' 400") for n in range(3)]
    return [*printing, claude.shell(f"echo {name} full", tokens=tokens), claude.shell(f"echo {name} on")]


def add_hook(claude, event, command, **group):
    """A hook of the user's own."""
    settings = json.loads(claude.settings.read_text())
    groups = settings.setdefault("hooks", {}).setdefault(event, [])
    groups.append({**group, "hooks": [{"type": "command", "command": command}]})
    write_json(claude.settings, settings)
