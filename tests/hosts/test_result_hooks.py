"""The hook after a tool call: which results it replaces, and which it leaves whole."""

import json

import pytest
from hook_events import LOG, replaced, use
from support import ROOT, handle, noisy_log

SOURCE = (ROOT / "tests/helpers/support.py").read_text()


def test_a_large_result_is_stored_and_replaced(user, server):
    answer = user.bash("make logs", LOG)
    assert set(answer["updatedToolOutput"]) == {"stdout", "stderr", "interrupted"}
    assert "order 7731" in replaced(answer)
    assert server.read_all(handle(replaced(answer))) + "\n" == LOG
    assert user.bash("make logs", LOG[:7000]) == {}  # a smaller one is not


@pytest.mark.parametrize(
    ("command", "output", "whole"),
    [
        ("cat src/app.py", SOURCE, True),
        ("cd src && sed -n 1,400p 'my app.py' | head -300", SOURCE, True),
        ("cat bin/deploy", SOURCE, True),
        ("git -C x diff main", SOURCE, True),
        ("grep -rn served src", SOURCE, True),
        ("find . -name '*.py' | xargs cat", SOURCE, True),
        ("cat app.log", LOG, False),
        ("tail -400 notes.txt", LOG, False),
        ("grep served app.log", LOG, False),
        ("cat rows.json", json.dumps(list(range(3000))), False),
        ("make test | head -500", LOG, False),
        ("cat a.py > b.py; make", LOG, False),
        ("echo cat a.py", LOG, False),
        ("sed -i s/a/b/ a.py && git diff --stat && pytest -v; head -3 a.py", LOG, False),
        ("pytest -v | grep -v WARN", LOG, False),
        ("cat a.py; make", SOURCE, True),
        ("rg -A 3 package.json src -g '!*.json'", SOURCE, True),
        ("cat src/file-lock.ts src/audit.log.ts", SOURCE, True),
        ("docker exec app cat /app/a.py", SOURCE, True),
        ("gh issue view 3", SOURCE, True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_the_agent_asked_to_read_stays_whole(command, output, whole, user):
    assert (user.bash(command, output) == {}) == whole


def test_an_image_stays_beside_a_digest(user):
    image = {"type": "image", "source": {"data": "AAAA"}}
    answer = use(user, "mcp__browser__snapshot", [{"type": "text", "text": LOG}, image])
    assert answer["updatedToolOutput"][1] == image


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("mcp__fs__read_file", {"path": "a.py"}), ("mcp__ide__getFileText", {}), ("mcp__ide__search_for_pattern", {})],
)
def test_source_that_another_server_reads_stays_whole(tool, arguments, user):
    assert use(user, tool, SOURCE, **arguments) == {}


def test_a_log_that_another_server_reads_is_replaced(user):
    assert replaced(use(user, "mcp__fs__read_file", LOG, path="a.log"))


def test_a_log_from_our_reader_or_the_hosts_stays_whole(user):
    assert use(user, "mcp__context-mode__ctx_read", LOG) == {}
    assert use(user, "Read", {"file": {"content": LOG}}) == {}


def test_the_setting_that_keeps_more_whole(user):
    user.data.mkdir()
    (user.data / "config.toml").write_text('keep_whole = ["make logs", "snapshot"]\n', encoding="utf-16")
    assert user.bash("CI=1 make logs -j2", LOG) == {}
    assert use(user, "mcp__browser__snapshot", LOG) == {}
    assert replaced(user.bash("make other", LOG))


def test_the_file_that_the_host_saved_a_commands_output_in_is_digested(user):
    path = user.write("tool-results/mcp-x.txt", noisy_log(9000))
    answer = use(user, "Bash", {"stdout": "start", "persistedOutputPath": str(path)}, command="cat a.py")
    assert "9,000 lines" in replaced(answer)


def test_a_file_that_a_notice_names_is_digested_only_in_the_hosts_own_folder(user):
    notice = "Error: result (500,000 characters) exceeds maximum allowed tokens. Output has been saved to {}.\nMore."
    path = user.write("tool-results/mcp-x.txt", noisy_log(9000))
    assert "9,000 lines" in replaced(use(user, "mcp__x__y", notice.format(path)))
    assert use(user, "mcp__x__y", notice.format(user.write("private.txt", LOG))) == {}


def test_a_failing_command_gets_a_line_only_if_its_ending_was_lost(user):
    assert "ctx_execute" in user.bash("make", "a\n\n... [20011 characters truncated] ...\n\nb", 2)["additionalContext"]
    assert user.bash("make", "a\n\n... [15000 characters truncated] ...\n\nb", 2) == {}


def test_subagents_without_our_tools_are_left_alone(user):
    user.write(".claude/agents/linter.md", "---\nname: linter\ntools: Bash, Read\n---\nLint.")
    assert "ctx_execute" in user.claude("SubagentStart", agent_id="a", agent_type="Explore")["additionalContext"]
    assert user.claude("SubagentStart", agent_id="b", agent_type="linter") == {}
    assert user.bash("make", LOG, agent_id="b", agent_type="linter") == {}
