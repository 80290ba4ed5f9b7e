"""`log`: each result that we changed, as the model got it and as it was."""

import re

import pytest
from agents import Agent, source_file
from hook_events import LOG
from reports import printed, stats

TEXT = source_file()
KEY = "ghp_" + "a1B2" * 9


@pytest.fixture
def agent(user):
    agent = Agent(user)
    agent.prompt("Port the exporter")
    return agent


def test_the_log_lists_changes_with_the_newest_last(user, agent):
    agent.bash("make test", LOG)
    agent.read("a.py", TEXT)
    agent.read("a.py", TEXT)
    rows = [re.split(r"  +", line.strip()) for line in user.cli("log").split("\n")[1:3]]
    assert [(row[0], row[2], row[3]) for row in rows] == [("1", "make test", "digests"), ("2", "Read a.py", "repeats")]
    assert rows[0][4] == "21 KB"


@pytest.mark.parametrize(
    ("command", "output"),
    [("make test", LOG), ("grep -rn total .", "".join(f"./src/shop/orders.py:{n}:total\n" for n in range(1, 60)))],
    ids=["digest", "tidied"],
)
def test_the_log_has_what_the_model_got_and_the_original(command, output, user, agent):
    given = agent.bash(command, output)
    assert given.strip() != output.strip()
    assert printed(user, "log", "1").strip() == given.strip()
    assert printed(user, "log", "1", "--original") == output


def test_the_original_of_a_read_has_its_line_numbers(user, agent):
    whole = agent.read("a.py", TEXT)
    agent.read("a.py", TEXT)
    assert printed(user, "log", "1", "--original") == whole + "\n"


def test_a_compaction_is_in_the_log_with_the_conversation_up_to_then(user, agent):
    agent.did("Grep", "hit\n" * 6000, pattern="hit")
    agent.say("Going on.")
    recap = agent.recap()
    agent.prompt("A later request")
    user.cli("handoff")  # which archives that too
    assert "(the conversation)" in user.cli("log")
    assert printed(user, "log", "1").startswith(recap)
    original = printed(user, "log", "1", "--original")
    assert original.count("hit\n") == 6001
    assert "A later request" not in original


def test_the_log_is_masked_and_leaves_out_private_text(user, agent):
    for _ in range(2):
        agent.read("a.py", f"{TEXT}key = '{KEY}'\n# <private>my address</private>\n")
    assert "key = '[masked]'\n82\t# [private]" in printed(user, "log", "1", "--original")
    assert KEY.encode() not in user.stored_bytes()


def test_with_sessions_disabled_the_log_keeps_only_sizes(user, agent):
    user.env["CONTEXT_MODE_DISABLE"] = "sessions"
    for _ in range(2):
        agent.read("a.py", TEXT)
    assert "Read a.py" in user.cli("log")
    assert "`sessions` is disabled" in user.cli("log", "1", code=1)
    assert b"as agreed" not in user.stored_bytes()


def test_a_purge_empties_the_log(user, agent):
    for _ in range(2):
        agent.read("a.py", TEXT)
    user.cli("purge", "--yes")
    assert user.cli("log").startswith("No result has been changed")
    assert b"as agreed" not in user.stored_bytes()


def test_the_oldest_texts_go_when_the_cache_is_full_and_the_prompts_stay(user, agent):
    for n in range(8):
        agent.bash(f"grep -rn x{n} .", "".join(f"./src/shop/orders.py:{line}:x{n}\n" for line in range(1, 700)))
    (user.data / "tidied").unlink(missing_ok=True)
    user.env["CONTEXT_MODE_CACHE_MB"] = "3"
    user.started("startup", "s2")
    assert "has left the cache" in user.cli("log", "1", code=1)
    assert "699:x7" in printed(user, "log", "8")
    assert stats(user)["project"]["events"]["prompt"] == 1


@pytest.mark.parametrize("arguments", [["9"], ["--original"], ["9" * 30]])
def test_a_wrong_number_names_the_way_out(arguments, user):
    assert "context-mode log" in user.cli("log", *arguments, code=1)


def test_wide_characters_keep_a_row_of_the_log_in_line(user, agent):
    agent.bash("make " + "测" * 40, LOG)
    heading, row = user.cli("log").split("\n")[:2]
    assert len(row) + row.count("测") == len(heading)


@pytest.mark.parametrize(
    ("command", "output", "reason"),
    [
        ("./poll", "waiting for the job\n" * 900, 'It is machine output, by the rule "lines of few shapes".'),
        (
            "grep -rn total .",
            "./src/shop/orders.py:7:total\n" * 500,
            'It is reading, by the rule "the call only reads".',
        ),
    ],
    ids=["machine output", "reading"],
)
def test_the_log_names_the_rule_that_decided_the_kind(command, output, reason, user, agent):
    agent.bash(command, output)
    assert reason in user.run([*user.command, "log", "1"]).stderr
