"""The hook understands every payload in tests/payloads, which real hosts have sent."""

import json
import re

import pytest
from hook_events import PAYLOADS
from reports import stats

import context_mode

EVENT_BY_FILE_NAME = {
    "PostToolUseFailure failure event-tool-error": "posttoolusefailure",
    "PreCompact pre-comp compacting after_compaction": "precompact",
    "PostToolUse post- after- tool_result middleware": "posttooluse",
    "UserPromptSubmit user-prompt before-agent chat.message prompt input before_prompt": "userpromptsubmit",
    "PreToolUse pre- before tool_call": "pretooluse",
    "SessionStart session-start session_start": "sessionstart",
    "SubagentStart": "subagentstart",
}


def event_of(name):
    """The event that a recording of this name is of."""
    return next(event for starts, event in EVENT_BY_FILE_NAME.items() if name.startswith(tuple(starts.split())))


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted(path.name for path in PAYLOADS.iterdir()))
def test_every_recorded_payload_is_understood(folder, user):
    host = context_mode.host_named(folder.rstrip("2"))
    for path in sorted((PAYLOADS / folder).glob("*.json")):
        if path.stem == "statusline":
            continue
        name = path.stem.removeprefix("pascal-case-")
        event = event_of(name)
        text = path.read_text().replace("/home/user/project", str(user.project))
        assert "allow" not in json.dumps(user.hook(event, text, host.id)), path
        if event.startswith(("pretool", "posttool")) and re.search("bash|shell|exec", name):
            understood = context_mode.normalise(host, event, "pre", json.loads(text))
            assert understood.role == "shell", path
            assert understood.command, path
    for line in user.errors().splitlines():
        assert "FileNotFoundError" in line  # the overflow files that some recordings name do not exist here
    if folder != "pi":  # whose shim adds the conversation's id
        assert stats(user)["project"]["result_bytes"]
    if not host.transcripts:
        assert stats(user)["project"]["events"]["error"]
