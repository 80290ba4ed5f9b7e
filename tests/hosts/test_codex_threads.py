"""In the real Codex, a step back and a fork each start a new file, which goes on from an earlier one."""

import re

import pytest
from agents import archive, searched
from codex_threads import CodexThreads
from real_hosts import Codex
from scripted_model import Step

pytestmark = pytest.mark.needs("codex")
FROM_AN_EDITOR = (
    "# Context from my IDE setup:\n\n## Open tabs:\n- a.py: a.py\n\n## My request for Codex:\nPort the exporter"
)


@pytest.fixture
def codex(user, model):
    user.make_repository()
    host = Codex(user, model)
    user.cli("install", host.id)
    host.trust()
    return CodexThreads(host)


def prompts(user, thread):
    return re.findall(r"## The user\n(.*)", user.cli("handoff", thread))


@pytest.mark.parametrize("is_followed", [True, False], ids=["archived on the way", "archived at the end"])
def test_steps_back_and_forks_lose_nothing(is_followed, user, codex):
    thread = codex.start()
    codex.turn(thread, "Port the exporter", codex.host.shell("echo quota_$((6 * 7))"), Step())
    before = ""
    for dropped, kept in ("Use pandas", "Use pyarrow"), ("Drop the tests", "Keep the tests"):
        turn = codex.turn(thread, dropped, Step())
        before = archive(user, thread) if is_followed else ""
        codex.go_back(thread, turn)
        codex.turn(thread, kept, Step())
    fork = codex.fork(thread)
    codex.turn(fork, "Try zstd", Step())
    codex.turn(thread, "Try snappy", Step())
    assert prompts(user, thread) == ["Port the exporter", "Use pyarrow", "Keep the tests", "Try snappy"]
    assert prompts(user, fork) == ["Port the exporter", "Use pyarrow", "Keep the tests", "Try zstd"]
    assert archive(user, thread).startswith(before)
    assert "quota_42" in archive(user, fork)
    assert "the user · undone]\n" in searched(user, "pandas")
    assert "undone" not in searched(user, "pyarrow")


def test_a_conversations_subject_is_the_request_and_not_the_editors_tabs(user, codex):
    thread = codex.start()
    codex.turn(thread, FROM_AN_EDITOR, Step())
    assert user.cli("handoff", "--list").endswith("codex  Port the exporter\n")
    assert "Open tabs" in archive(user, thread)
