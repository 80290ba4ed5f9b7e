"""A conversation is whole, belongs to its repository, and lasts while its host can resume it."""

import json
import shutil
import sys

import pytest
from agents import Agent, agent_with_some_work, archive, moves_on, searched
from databases import change_database
from real_hosts import merge_json
from support import handle, noisy_log

import context_mode


@pytest.fixture
def agent(user):
    user.make_repository()
    return agent_with_some_work(user)


def days_pass(user, agent, days):
    """All is so much older, and a new conversation starts, which tidies up."""
    agent.last_wrote(days_ago=days)
    change_database(user, "store", "UPDATE sources SET created = created - ?, used = 0", days * 86400)
    change_database(user, "sessions", "UPDATE sessions SET seen = seen - ?", days * 86400)
    (user.data / "tidied").unlink()
    user.started("startup", "new")


def test_outputs_and_the_compacted_part_last_while_the_host_can_resume(user, agent):
    agent.prompt()
    output = handle(agent.bash("make", noisy_log(400)))
    moves_on(agent)
    agent.recap()
    days_pass(user, agent, 25)
    agent.event("SessionStart", source="resume")
    server = user.serve(CLAUDE_CODE_SESSION_ID="s1")
    assert "served request 7 " in server.call("ctx_read", source=output)
    assert "quota_limit is 7731" in server.search("quota_limit")
    days_pass(user, agent, 25)
    agent.path.unlink()
    (user.data / "tidied").unlink()
    assert "No source matches" in server.call("ctx_read", source=output, error=True)
    assert "quota_limit is 7731" in archive(user)


def test_a_fork_keeps_the_outputs_of_a_parent_that_is_gone(user, agent):
    agent.prompt()
    output = handle(agent.bash("make", noisy_log(400)))
    shutil.copy(agent.path, agent.path.with_stem("fork"))
    archive(user, "fork")
    days_pass(user, agent, 25)
    agent.path.unlink()
    (user.data / "tidied").unlink()
    assert "served request 7 " in user.serve().call("ctx_read", source=output)


def test_a_full_cache_takes_the_results_of_a_conversation_that_is_gone_and_leaves_its_words(user, agent):
    agent.did("Bash", noisy_log(30_000), command="./import --all")
    agent.say("It imported them all.")
    user.cli("run", stdin=noisy_log())
    before = archive(user).split("\n")
    for is_gone in False, True:
        if is_gone:
            agent.path.unlink()
        (user.data / "tidied").unlink()
        user.serve(CONTEXT_MODE_CACHE_MB="1").call("ctx_read")
        assert ("served request 9 " in archive(user)) != is_gone
    after = archive(user).split("\n")
    assert after.index("It imported them all.") == before.index("It imported them all.")
    assert after[after.index("#-- command: ./import --all") + 2].startswith("[This has left the cache")


def test_the_hosts_own_retention_holds_for_our_copy(user, agent):
    agent.prompt()
    agent.bash("make", noisy_log(400))
    assert "exporter" in searched(user, "parquet")
    merge_json(user.home / ".claude/settings.json", cleanupPeriodDays=7)
    days_pass(user, agent, 6)
    assert "exporter" in searched(user, "parquet")
    days_pass(user, agent, 8)
    assert [text for text in (b"exporter", b"order 7731", b"quota") if text in user.stored_bytes()] == []
    assert "exporter" not in searched(user, "parquet")


@pytest.mark.parametrize("is_archived", [True, False])
def test_a_renamed_folder_keeps_its_history_and_a_purge_finds_it(is_archived, user, agent):
    user.cli("run", stdin=noisy_log())
    if is_archived:
        archive(user)
    user.project = user.project.rename(user.folder / "renamed")
    assert "Port the exporter" in user.cli("handoff")
    assert "Purged 2 sources" in user.cli("purge", "--yes")
    assert [text for text in (b"exporter", b"order 7731") if text in user.stored_bytes()] == []


def test_a_plain_folder_with_only_folders_in_it_is_known_again(user):
    user.write("src/a.py", "")
    agent_with_some_work(user).prompt()
    user.project = user.project.rename(user.folder / "renamed")
    assert "Port the exporter" in user.cli("handoff")


def test_another_repository_at_the_old_path_gets_none_of_it(user, agent):
    archive(user)
    agent.path.unlink()
    moved = user.project.rename(user.folder / "renamed")
    user.project.mkdir()
    user.make_repository()
    assert "exporter" not in user.started("startup", "new")
    assert "Port the exporter" in user.cli("handoff", cwd=moved)


def test_a_clone_that_was_away_for_a_while_still_has_its_history(user, agent):
    user.git("remote", "add", "origin", "https://example.com/shop.git")
    archive(user)
    agent.path.unlink()
    away = user.project.rename(user.folder / "away")
    shutil.copytree(away, clone := user.folder / "clone", copy_function=shutil.copy)
    assert "Port the exporter" in user.cli("handoff", cwd=clone)
    away.rename(user.project)
    assert "Port the exporter" in user.cli("handoff")


def test_a_purge_during_an_intake_holds(user, agent, same_data):
    with context_mode.open_history(context_mode.project_at(str(user.project))) as history:
        user.cli("purge", "--yes")
        context_mode.up_to_date(history, history.register(context_mode.Recording("claude", "s1", "", str(agent.path))))
    assert b"exporter" not in user.stored_bytes()


@pytest.mark.parametrize("command", ["git -C ~/context-mode log", 'grep -rn "context-mode search" .'])
def test_a_command_that_only_names_us_is_archived_whole(command, user, agent):
    agent.did("Bash", "a line to keep", command=command)
    assert "a line to keep" in archive(user)


def test_a_deleted_worktree_loses_nothing(user):
    user.make_repository()
    user.git("worktree", "add", "-q", worktree := user.folder / "feature")
    user.hook("sessionstart", {"session_id": "other", "cwd": str(worktree)})
    agent = Agent(user)
    agent.folder = worktree
    agent.write("user", "Port the exporter")
    user.git("worktree", "remove", worktree)
    assert "Port the exporter" in user.cli("handoff")


def test_a_conversation_from_before_the_install_is_found_by_all(user, agent, server):
    ways = [["handoff"], ["handoff", "s"], ["handoff", "--list"]]
    for way in ways:
        shutil.rmtree(user.data, ignore_errors=True)
        assert "Port the exporter" in user.cli(*way)
    shutil.rmtree(user.data)
    assert "Port the exporter" in user.serve(CLAUDE_CODE_SESSION_ID="new").call("ctx_recall", conversation="last")


def test_a_prompt_that_was_taken_back_is_marked_in_a_search(user, agent):
    leaf = agent.leaf
    agent.write("user", "Use pandas")
    assert "undone" not in searched(user, "pandas")
    agent.leaf = leaf
    agent.write("user", "Use pyarrow")
    assert "· the user · undone]" in searched(user, "pandas")
    assert "· prompt · undone]" in user.cli("search", "pandas", "--source", "prompt")
    assert "undone" not in searched(user, "pyarrow")


def test_a_packed_transcript_is_read_or_else_named(user):
    words = [{"type": "input_text", "text": "Port the exporter"}]
    lines = [
        {"type": "session_meta", "payload": {"id": "t1", "cwd": str(user.project)}},
        {"type": "response_item", "payload": {"type": "message", "role": "user", "content": words}},
    ]
    text = "".join(json.dumps(line) + "\n" for line in lines).encode()
    frame = b"\x28\xb5\x2f\xfd\x00\x00" + (len(text) << 3 | 1).to_bytes(3, "little") + text  # one block, not packed
    user.write(user.home / ".codex/sessions/rollout-t1.jsonl.zst", frame)
    expected = "Port the exporter" if sys.version_info >= (3, 14) else "Skipped rollout-t1.jsonl.zst"
    assert expected in searched(user, "exporter")
    assert expected in user.cli("handoff", "--list")
    user.write(user.home / ".codex/sessions/rollout-t2.jsonl.zst", frame[:40])
    assert "rollout-t2.jsonl.zst" in searched(user, "exporter")
