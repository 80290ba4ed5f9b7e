"""A conversation's archive: its lines keep their numbers, whatever happens to the transcript."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from agents import agent_with_some_work, archive, searched, source_file
from hypothesis import given
from hypothesis import strategies as st

import context_mode as cm

LINES = st.sampled_from(["#== user | now", "#-- result", " #-- a: b", "", "é ─ x", "a\rb", "#==", "x = 1"])


TEXTS = st.lists(LINES, max_size=5).map("\n".join)


@pytest.fixture
def agent(user):
    return agent_with_some_work(user)


@pytest.mark.slow
@given(st.lists(st.tuples(TEXTS, st.dictionaries(st.sampled_from(["a", "result", "b_c"]), TEXTS | st.lists(TEXTS)))))
def test_any_text_reads_back_and_none_can_pose_as_a_heading(parts):
    messages = [cm.Message("call", text, "id", "Bash", args, "exit 1") for text, args in parts]
    messages += [cm.Message("user", text) for text, _ in parts]
    for message in messages:
        text = cm.archive_text(message)
        item = cm.parse_message(text, "", 1)
        assert item.message == message
        assert item.last == text.count("\n") == cm.emptied(text, "Gone", 5).count("\n")
        assert "\n#== " not in text


def test_lines_keep_their_numbers_as_it_grows_and_when_it_is_made_again(user, agent):
    first = archive(user)
    agent.did("Read", source_file(400), file_path="a.py")
    agent.recap()
    agent.write("user", "Go on")
    grown = archive(user)
    assert grown.startswith(first)
    assert grown.count("Port the exporter") == 1
    assert grown.count("def step_7(") == 1
    shutil.rmtree(user.data)
    assert archive(user) == grown


def test_it_outlasts_the_hosts_transcript(user, agent):
    agent.prompt("Go on")
    before = archive(user)
    agent.path.unlink()
    assert archive(user) == before
    assert "rounds half to even" in user.cli("handoff")


def test_a_rewritten_transcript_is_told_afresh_and_the_old_lines_stay(user, agent):
    before = archive(user)
    agent.path.write_text("")
    agent.write("user", "Something else")
    assert archive(user).startswith(before)
    assert re.findall(r"## The user\n(.*)", user.cli("handoff", "s1")) == ["Something else"]


def test_processes_that_archive_at_once_store_each_message_once(user, agent):
    for n in range(300):
        agent.did("Read", source_file(300, f"part{n}"), file_path="a.py")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: searched(user, "parquet"), range(4)))
    assert archive(user).count("#== call") == 301
