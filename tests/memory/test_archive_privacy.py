"""What an archive never holds: secrets, private text, and all that was purged or disabled."""

import re

import pytest
from agents import agent_with_a_request, agent_with_some_work, archive, moves_on, searched
from hook_events import use

KEY = "ghp_" + "aB3x" * 9


@pytest.fixture
def agent(user):
    return agent_with_some_work(user)


def test_secrets_and_private_text_are_never_stored(user, agent):
    agent.prompt(f"Use {KEY} here. <private>My salary\nis 9000</private> Thanks.")
    agent.did("Bash", f"token={KEY}\n<private>her address</private>", command=f"echo <private>a plan</private> {KEY}")
    use(user, "Bash", {"stdout": f"<private>her address</private> {KEY}"}, session="logged", command="ls")
    assert "Use [masked] here. [private]\n Thanks." in archive(user)
    assert [text for text in (KEY, "salary", "her address", "a plan") if text.encode() in user.stored_bytes()] == []


def test_a_secret_that_the_user_gave_stays_in_its_own_conversation_only(user):
    agent = agent_with_a_request(user)
    agent.prompt("Log in with PASSWORD=hunter2hunter2 <private>and tell nobody</private>")
    moves_on(agent)
    assert "Log in with PASSWORD=hunter2hunter2 <private>and tell nobody</private>" in agent.recap()
    assert "hunter2" not in user.cli("handoff")
    assert b"hunter2" not in user.stored_bytes()


def test_an_open_private_tag_holds_to_the_prompts_end_in_the_store_only(user):
    agent = agent_with_a_request(user)
    agent.prompt(words := "Keep <PRIVATE>a</Private>. The feed has a <private> tag. Never touch the schema.")
    for _ in range(2):
        moves_on(agent)
        assert f"## The user\n{words}\n" in agent.recap()
    assert "Keep [private]. The feed has a [private]\n" in archive(user)
    assert b"schema" not in user.stored_bytes()


def test_an_open_private_tag_is_closed_where_the_host_repeats_the_users_words(user):
    agent = agent_with_a_request(user)
    agent.write("user", "<command-name>/mail</command-name><command-args><private>Ann</command-args>")
    agent.write("user", "Write a mail to <private>Ann", isMeta=True, turnCompanion=True)
    agent.did("AskUserQuestion", 'Answered: "Whom?"="<private>Ann"')
    moves_on(agent)
    assert "> Write a mail to <private>Ann" in agent.recap()
    assert b"Ann" not in user.stored_bytes()


def test_prompts_that_differ_only_in_a_secret_each_come_back_as_they_were(user):
    agent = agent_with_a_request(user)
    for password in "hunter2hunter2", "tr0ub4dor3xyz":
        agent.write("user", f"Use PASSWORD={password}")
    moves_on(agent)
    assert re.findall("PASSWORD=(.*)", agent.recap()) == ["hunter2hunter2", "tr0ub4dor3xyz"]


@pytest.mark.parametrize("scope", [[], *(["--session", name] for name in ("s1", "s", "conversation:s1"))], ids=str)
def test_a_purge_is_for_good(scope, user, agent):
    lines = archive(user).count("\n")
    user.cli("purge", "--yes", *scope)
    assert "Port the" not in searched(user, "exporter")
    agent.write("user", "A later request")
    assert "Port the" not in searched(user, "exporter")
    assert b"exporter" not in user.stored_bytes()
    assert archive(user).split("\n")[lines + 1] == "A later request"
    assert "exporter" in agent.path.read_text()


def test_it_can_be_turned_off(user, agent):
    user.env["CONTEXT_MODE_DISABLE"] = "sessions"
    agent.prompt("Go on")
    agent.compact()
    assert agent.ask_to_compact() == {}
    assert "`disable`" in user.cli("search", "exporter", "--source", "conversations", code=1)
    assert "`disable`" in user.cli("read", "conversation:s1", code=1)
    assert b"exporter" not in user.stored_bytes()
