"""The user's own hooks hold with us as without us, in the real hosts."""

import json
import sys

import pytest
from real_hosts import Claude, Codex, Copilot, Gemini, Kilo, Kimi, Omp, OpenClaw, OpenCode, OpenCode2, Qwen, merge_json
from scripted_model import Step, text_of
from support import eventually, noisy_log

BLOCKER = "if grep -q Walrus; then echo No customers >&2; exit 2; fi"
# For each host, how its hook puts another text in a result's place.
REDACTOR = """
import json, sys
response = json.load(sys.stdin)["tool_response"]
text = json.dumps(response).replace("4242424242", "XXXX")
answers = {
    "claude": lambda: {"hookSpecificOutput": {"hookEventName": "PostToolUse", "updatedToolOutput": json.loads(text)}},
    "codex": lambda: {"continue": False, "stopReason": json.loads(text)[6000:]},
    "gemini-cli": lambda: {"decision": "deny", "reason": json.loads(text)["llmContent"]},
}
print(json.dumps(answers[sys.argv[1]]()))
"""
HOSTS = {  # the file of settings, the event of a prompt, and that of a result
    Claude: (".claude/settings.json", "UserPromptSubmit", "PostToolUse"),
    Codex: (".codex/hooks.json", "UserPromptSubmit", "PostToolUse"),
    Gemini: (".gemini/settings.json", "BeforeAgent", "AfterTool"),
}
EACH_HOST = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.needs(kind.package), id=kind.id) for kind in HOSTS]
)
WITH_NO_TRANSCRIPT = [pytest.param(kind, marks=pytest.mark.needs(kind.package)) for kind in (Gemini, OpenCode)] + [
    pytest.param(kind, marks=[pytest.mark.needs(kind.package), pytest.mark.on_request])
    for kind in (OpenCode2, Kilo, OpenClaw, Copilot, Qwen, Kimi, Omp)
]


def host_with_hook(kind, user, model, event, command):
    user.make_repository()
    host = kind(user, model)
    merge_json(user.home / HOSTS[kind][0], hooks={event: [{"hooks": [{"type": "command", "command": command}]}]})
    return host


@EACH_HOST
def test_a_prompt_that_the_users_hook_blocked_is_neither_stored_nor_given(kind, user, model):
    host = host_with_hook(kind, user, model, HOSTS[kind][1], BLOCKER)
    user.cli("install", host.id)
    host.trust()
    host.ask("Port the exporter to parquet")
    assert not host.ask("Write to Walrus Ltd about their invoice")
    greeted = host.ask("Something new", host.ours("ctx_search", queries=["invoice"], source="conversations"))
    assert "Last conversation here" in text_of(greeted[0])
    assert "Port the exporter" in text_of(greeted[0])
    given = text_of(model.requests) + user.cli("handoff", "--list") + user.cli("search", "invoice")
    assert "Walrus" not in given
    assert b"Walrus" not in user.stored_bytes()


@EACH_HOST
def test_a_result_that_the_users_hook_may_change_is_left_alone(kind, user, model):
    user.write("app.log", noisy_log(240, "ERROR card 4242424242 was declined"))
    command = f"{sys.executable} {user.write('redact.py', REDACTOR)} {kind.id}"
    host = host_with_hook(kind, user, model, HOSTS[kind][2], command)
    installed = user.cli("install", host.id, *["--project"] * (kind is Claude), *["--command-hooks"] * (kind is Claude))
    host.trust()
    result = host.last_result(host.ask("Look at the log", host.shell("cat app.log"))[-1])
    assert "card XXXX was declined" in result
    assert "source=" not in result
    assert "Look at the log" in user.cli("handoff")
    assert "4242424242" not in json.dumps(model.requests)
    assert b"4242424242" not in user.stored_bytes()
    for report in installed, user.cli("doctor"):
        assert "redact.py" in report
        assert "are left as they are" in report


@pytest.mark.parametrize("kind", WITH_NO_TRANSCRIPT, ids=lambda kind: kind.package)
def test_a_prompt_that_is_answered_with_words_alone_is_archived(kind, user, model):
    user.make_repository()
    host = kind(user, model)
    user.cli("install", host.id)
    host.trust()
    host.ask("Never touch the schema", Step(text="I will not."))
    eventually(lambda: "Never touch the schema" in user.cli("history"), seconds=5)
