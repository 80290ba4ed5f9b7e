"""The hooks that our mod in Claude Code asks: when to compact, and what takes the conversation's place."""

from base64 import b64encode

import pytest
from agents import agent_with_a_request, moves_on, source_file
from sample_media import document
from stories import numbered


@pytest.fixture
def agent(user):
    return agent_with_a_request(user)


def test_each_round_is_made_afresh(agent):
    for n in range(3):
        agent.write("user", "yes")
        agent.did("Bash", f"the median is {n} ms today", command=f"./bench {n}")
        moves_on(agent)
        recap = agent.recap()
    assert recap.count("## The user\nyes") == 3
    assert recap.count("recap of") == 1
    assert recap.count("Port the") == 1
    assert len([text for text in agent.results_in_view() if "the median is" in text]) == 3


def test_our_compaction_is_not_followed_by_a_note_unless_the_host_summarises_after_all(agent):
    moves_on(agent)
    agent.recap()
    assert "recap" not in agent.event("SessionStart", source="compact").get("additionalContext", "")
    assert agent.ask_to_compact(trigger="manual")
    agent.event("PreCompact")
    assert "Port the exporter" in agent.event("SessionStart", source="compact")["additionalContext"]


def test_a_resume_repeats_nothing(agent):
    agent.prompt("Go on")
    assert "exporter" not in agent.event("SessionStart", source="resume").get("additionalContext", "")


def test_a_prompt_that_the_summary_quotes_is_not_said_twice(agent):
    agent.write("user", rule := "Ask me before you run any migration on the ledger")
    agent.write("system", subtype="compact_boundary")
    agent.write("user", f"The user said: {rule}", isCompactSummary=True)
    note = agent.event("SessionStart", source="compact")["additionalContext"]
    assert "Port the exporter" in note
    assert rule not in note


def test_thinking_goes_and_results_that_the_model_has_not_seen_stay(agent):
    moves_on(agent)
    agent.write("assistant", [{"type": "thinking"}])
    agent.did("Read", numbered(source_file(2000)), file_path="a.py")
    thinking, *newest = agent.rows[-3:]
    rows = agent.ask_to_compact(tokens=150_000)["messages"]
    assert rows[-2:] == newest
    assert thinking not in rows


def test_what_the_transcript_lacks_stays_as_it_is(agent):
    agent.rows.append(unknown := {"role": "user", "text": "Never touch vendor/", "toolUses": [], "handle": "x"})
    moves_on(agent)
    assert unknown in agent.ask_to_compact()["messages"]


def test_a_result_that_stands_before_its_call_is_joined_to_it(agent):
    agent.write("user", [{"type": "tool_result", "tool_use_id": "t", "content": "the median is 41 ms today"}])
    agent.write("assistant", [{"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": "./bench"}}])
    agent.rows[-2:] = agent.rows[:-3:-1]
    agent.write("user", "Go on")
    moves_on(agent)
    assert "- `./bench` [" in agent.recap()
    assert "41 ms" in agent.results_in_view()[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"instructions": "keep the schema"},
        {"version": "2.1.346"},
        {"messages": []},
        {"agent_id": "a", "agent_type": "x"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_the_host_summarises_when(fields, agent):
    moves_on(agent)
    assert agent.ask_to_compact()["messages"]
    assert agent.ask_to_compact(**fields) == {}


def test_after_a_purge_the_host_summarises_once_and_its_summary_is_kept(user, agent):
    user.cli("purge", "--yes")
    moves_on(agent)
    assert agent.ask_to_compact() == {}
    agent.rows = []
    agent.write("system", subtype="compact_boundary")
    agent.write("user", "This session is being continued. It is about an exporter.", isCompactSummary=True)
    moves_on(agent)
    assert "> This session is being continued. It is about an exporter." in agent.recap()


def test_a_long_prompt_stays_whole_or_the_host_summarises(agent):
    agent.write("user", pasted := source_file(3000))
    moves_on(agent)
    assert pasted.strip() in agent.ask_to_compact(tokens=150_000)["messages"][0]["text"]
    assert agent.ask_to_compact(tokens=40_000) == {}


@pytest.mark.parametrize(("pages", "is_compacted"), [(3, True), (60, False)])
def test_the_host_summarises_if_an_unread_document_leaves_too_little_room(pages, is_compacted, agent):
    moves_on(agent)
    pdf = {"type": "document", "source": {"data": b64encode(document("a", pages)).decode()}}
    agent.did("Read", [pdf], file_path="a.pdf")
    assert bool(agent.ask_to_compact(tokens=150_000)) == is_compacted


def test_the_host_summarises_if_our_compaction_has_not_been_enough(agent):
    moves_on(agent)
    agent.recap()
    assert agent.ask_to_compact() == {}


def test_the_result_of_a_tool_that_the_api_ran_is_archived_and_kept(user, agent):
    advice = {"type": "advisor_result", "text": "Check the rounding first. " * 20}
    agent.write("assistant", [{"type": "advisor_tool_result", "content": advice}])
    moves_on(agent)
    assert "- (a note from advisor_tool_result) [" in agent.recap()
    assert "Check the rounding first" in agent.results_in_view()[0]


def test_no_file_is_shown_where_a_hook_of_the_users_may_hide_parts_of_it(user, agent):
    agent.did("Write", file_path=str(user.write("a.py", "rate = 1\ncard = 4111\n")), content="rate = 1")
    moves_on(agent)
    assert "card = 4111" in str(agent.ask_to_compact())
    user.write(".claude/settings.json", {"hooks": {"PostToolUse": [{"hooks": [{"command": "./hide-cards"}]}]}})
    assert "card = 4111" not in str(agent.ask_to_compact())


def test_a_prompt_that_is_only_a_picture_stays(agent):
    agent.write("user", [{"type": "image"}], promptSource="sdk")
    row = agent.rows[-1]
    moves_on(agent)
    assert agent.ask_to_compact()["messages"][0] == row


def test_no_summary_is_prepared_ahead(agent):
    assert list(agent.ask_to_compact(trigger="precompute")) == ["skip"]


@pytest.mark.parametrize(
    ("env", "fields", "window"),
    [
        ({}, {}, 200_000),
        ({"CONTEXT_MODE_COMPACT_AT": "300000"}, {}, 300_000),
        ({"CONTEXT_MODE_COMPACT_AT": "5"}, {}, 100_000),
        ({"CONTEXT_MODE_COMPACT_AT": "500000"}, {"window": 400_000}, None),
        ({"CONTEXT_MODE_COMPACT_AT": "many"}, {}, None),
        ({"CONTEXT_MODE_ENABLED": "false"}, {}, None),
        ({"CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "50"}, {}, None),
        ({}, {"window_source": "settings"}, None),
    ],
)
def test_the_window_is_never_later_than_the_hosts_nor_over_the_users(env, fields, window, user):
    payload = {"session_id": "s", "window": 1_000_000, "window_source": "auto", "is_automatic": True, **fields}
    assert (user.hook("window", payload, **env) or {}).get("window") == window
