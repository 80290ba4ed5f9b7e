"""In the other real hosts too, the user's words come through exactly, and nobody else's pass for them."""

import re
import shutil

import pytest
from agents import searched
from compactions import OPENING
from real_hosts import Codex, OpenCode2, Pi
from scripted_model import text_of
from support import handle

pytestmark = pytest.mark.needs("node")
RECAPPING = [Pi, pytest.param(OpenCode2, marks=pytest.mark.on_request)]


def installed(kind, user, model):
    user.make_repository()
    host = kind(user, model)
    user.cli("install", host.id)
    host.trust()
    return host


@pytest.mark.parametrize("kind", RECAPPING)
def test_a_long_prompt_comes_through_whole(kind, user, model):
    host = installed(kind, user, model)
    prompt = " ".join(f"Rule {number} holds." for number in range(1700))
    host.ask(prompt, host.shell("seq 3000"))
    for _ in range(2):
        assert host.compact().count(prompt) == 1
    assert not model.summaries()


@pytest.mark.parametrize("kind", RECAPPING)
def test_a_private_prompt_comes_as_the_model_had_it_or_the_host_summarises(kind, user, model):
    host = installed(kind, user, model)
    host.ask(prompt := "The feed has a <private> tag. Never touch the schema.", host.shell("seq 3000"))
    after = host.compact()
    assert bool(model.summaries()) == (kind is OpenCode2)
    assert (prompt in after) == (kind is Pi)
    assert b"touch the schema" not in user.stored_bytes()


@pytest.mark.on_request
def test_opencode_summarises_once_our_record_is_gone(user, model):
    host = installed(OpenCode2, user, model)
    host.ask("Never touch the schema", host.shell("seq 3000"))
    assert OPENING in host.compact()
    assert not model.summaries()
    shutil.rmtree(user.data / "projects")
    host.compact()
    assert "Never touch the schema" in text_of(model.side_requests[-1])


def test_in_pi_another_extensions_message_is_kept_and_archived(user, model):
    host = installed(Pi, user, model)
    (user.home / ".pi/agent/extensions/tickets.js").write_text(
        'export default (pi) => pi.on("before_agent_start", ({ prompt }) =>'
        ' prompt === "Work" ? { message: { customType: "tickets", content: "The ticket is SHOP-42" } } : undefined);'
    )
    host.ask("Work", host.shell("seq 3000"))
    after = host.compact()
    lines = re.search(r"- \(from the extension tickets\) \[(.*)\]\n> The ticket is SHOP-42", after)[1]
    assert "SHOP-42" in user.cli("read", handle(after[after.index(OPENING) :]), lines)


def test_in_codex_neither_its_rule_file_nor_its_summary_passes_for_anyones_words(user, model):
    host = installed(Codex, user, model)
    (user.home / ".codex/AGENTS.md").write_text("Drop the cache table")
    host.ask("Port the exporter")
    host.compact()
    handoff = user.cli("handoff")
    assert re.findall(r"## The user\n(.*)", handoff) == ["Port the exporter", "Carry on with the second half"]
    assert "Nothing to report" not in handoff
    assert "the host's summary]" in searched(user, "Nothing to report")
