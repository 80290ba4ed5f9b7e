"""`history`, by which a person lists, searches and reads their conversations."""

import json
import os
import pty
import shutil
import subprocess

import pytest
from agents import Agent
from support import User


def conversation(user, session, day, request, answer="It is done."):
    agent = Agent(user, session=session)
    stamp = {"timestamp": f"{day}T10:00:00Z"}
    agent.write("user", request, **stamp)
    agent.write("assistant", [{"type": "text", "text": answer}], **stamp)
    return agent


@pytest.fixture
def past(user):
    """Two conversations here, and one in a project whose folder is gone."""
    conversation(user, "aaaa1111-spring", "2026-04-02", "How shall we round prices?", "We round half to even.")
    conversation(user, "aaaa2222-autumn", "2026-10-20", "Port the exporter, and round nothing")
    other = User(user.folder)
    other.project = user.folder / "garden"
    other.project.mkdir()
    conversation(other, "bbbb", "2026-06-01", "Make the pond round")
    other.project.rmdir()


def ids(user, *arguments):
    return [item["id"] for item in json.loads(user.run([*user.command, "history", "--json", *arguments]).stdout)]


def test_it_lists_the_conversations_with_date_host_size_and_title(past, user):
    assert user.cli("history").splitlines() == [
        "aaaa2222  2026-10-20 10:00  claude  1 prompt     Port the exporter, and round nothing",
        "aaaa1111  2026-04-02 10:00  claude  1 prompt     How shall we round prices?",
    ]
    assert "bbbb      2026-06-01 10:00  claude  garden  " in user.cli("history", "--all")


def test_the_name_that_the_user_gave_is_the_title_and_is_found(user):
    agent = conversation(user, "s1", "2026-04-02", "Look at this, please")
    with agent.path.open("a") as file:
        print(json.dumps({"type": "custom-title", "customTitle": "Walrus audit"}), file=file)
    assert user.cli("history").endswith("Walrus audit\n")
    assert ids(user, "walrus") == ["s1"]


@pytest.mark.parametrize("words", [[], ["round"]], ids=["list", "search"])
@pytest.mark.parametrize(
    "options, expected",
    [
        ("--since 2026-05", "aaaa2222-autumn"),
        ("--until 2026-04-02", "aaaa1111-spring"),
        ("--since 2026 --until 2026-04", "aaaa1111-spring"),
        ("--all --since 2026-05 --until 2026-09", "bbbb"),
        ("--since yesterday", ""),
        ("--until 2025", ""),
    ],
)
def test_dates_narrow_it(options, expected, words, past, user):
    assert ids(user, *words, *options.split()) == expected.split()


def test_a_search_groups_its_hits_under_their_conversations(past, user):
    lines = user.cli("history", "round", "prices").splitlines()
    assert lines[:5] == [
        "aaaa1111  2026-04-02 10:00  claude  1 prompt     How shall we round prices?",
        "  the user, 2026-04-02 10:00",
        "    2: How shall we round prices?",
        "  the agent, 2026-04-02 10:00",
        "    4: We round half to even.",
    ]
    assert "--all covers every project" in user.cli("history", "pond")


def test_no_conversation_takes_all_the_room_and_a_search_can_be_narrowed(past, user):
    agent = conversation(user, "cccc", "2026-11-01", "Round the taxes")
    for name in "abcdef":
        agent.say(f"Now I round the part {name}.")
    assert "--in cccc shows more." in user.cli("history", "round")
    assert "These hits lack: taxes." in user.cli("history", "exporter", "taxes")
    assert user.cli("history", "round", "--in", "cc").count("Now I round") == 6
    assert "Now I round" not in user.cli("history", "round", "--who", "user")
    assert len(ids(user, "round", "--limit", "2")) == 2
    assert ids(user, '"Round Nothing"') == ["aaaa2222-autumn"]


def test_a_busy_conversation_hides_no_other(user):
    conversation(user, "quiet", "2026-04-02", "Hello there").write("user", "Is that a zebra?")
    busy = Agent(user, session="busy")
    for n in range(150):
        busy.say(f"A zebra {'z' * (n % 9)} {chr(97 + n % 26)}")
    assert "quiet" in ids(user, "zebra")
    assert ids(user, "zebra", "--who", "user") == ["quiet"]


def test_it_shows_a_conversation_as_markdown_with_the_way_to_resume_it(user):
    agent = conversation(user, "s1", "2026-04-02", "# Rounding\nHow shall we round?", "Like this:\n```py\n# half up")
    agent.did("Bash", "Exit code 1\nsecret detail", failed=True, command="make test")
    agent.did("Read", "text", file_path=str(user.project / "prices.py"))
    leaf = agent.leaf
    agent.write("user", "Use floats")
    agent.leaf = leaf
    agent.write("user", "Use cents")
    page = user.cli("history", "--show", "s")
    assert f"```sh\ncd {user.project} && claude --resume s1\n```" in page
    assert "## User · 2026-04-02 10:00\n\n\\# Rounding\nHow shall we round?\n\n## Agent\n" in page
    assert "```py\n# half up\n```\n\n- `make test` → exit 1 [8-12]\n- Read prices.py [13-16]\n" in page
    assert "Use floats" not in page
    assert json.loads(user.cli("history", "--show", "s1", "--json"))["messages"][-1]["text"] == "Use cents"
    agent.path.unlink()
    assert "resume" not in user.cli("history", "--show", "s1")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--since", "last spring"], '`since` is "last spring", which is no date'),
        (["--until", "2026-02-30"], "which is no date"),
        (["--since", "2026-05", "--until", "2026-03"], "swap them"),
        (["--show", "aaaa"], "aaaa1111-spring"),
        (["--show", "zz"], "No conversation has an id"),
        (["--show", "bbbb", "pond"], "takes no words"),
    ],
)
def test_a_mistake_gets_its_cause(arguments, cause, past, user):
    assert cause in user.cli("history", *arguments, code=1)


def test_a_conversation_of_a_project_that_is_gone_is_shown_from_anywhere(past, user):
    assert "Make the pond round" in user.cli("history", "--show", "bb")
    shutil.rmtree(user.home / ".claude")
    assert "garden" in user.cli("history", "--all", "pond")
    assert "Make the pond round" in user.cli("read", "conversation:bbbb")


def on_a_terminal(user, *arguments):
    ours, theirs = pty.openpty()
    subprocess.run([*user.command, *arguments], cwd=user.project, env=user.env, stdout=theirs, stderr=theirs)
    text = os.read(ours, 100_000).decode()
    for end in ours, theirs:
        os.close(end)
    return text


def test_a_terminal_gets_progress_and_marked_matches_but_no_stored_control_code(past, user):
    conversation(user, "s1", "2026-04-02", "A walrus \x9b2J\x07 and \u202eits\r\x08 tusks")
    shown = on_a_terminal(user, "history", "walrus")
    assert "Reading conversation 2 of 3" in shown
    assert "A \x1b[1;33mwalrus\x1b[m" in shown
    for text in shown, user.cli("history"), user.cli("history", "--show", "s1"):
        assert not set(text) & set("\x9b\x07\x08\u202e")
