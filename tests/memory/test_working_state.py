"""Where things stand, at the end of a recap: open tasks, jobs, the folder and the rule files."""

import re

import pytest
from hook_events import say, section
from stories import called, recap_of

import context_mode as cm


def test_tasks_keep_their_last_state():
    def update(number, state, outcome="ok"):
        return cm.Message("call", "", "id", "TaskUpdate", {"taskId": number, "status": state}, outcome)

    messages = [called("TaskCreate", subject=name, taskId=number) for number, name in ("1A", "2B", "3C", "4D")]
    messages += [
        update("1", "in_progress"),
        called("TaskUpdate", taskId="1", description="x"),
        called("TaskUpdate", taskId="1", owner="me"),
        update("2", "completed", outcome="failed"),
        update("3", "completed"),
        update("4", "deleted"),
        update("3", "pending"),
    ]
    assert "Open tasks:\n- A (#1, in_progress)\n- B (#2, pending)\n- C (#3, pending)\n\n" in recap_of(messages).text


def test_a_list_of_tasks_overrides_what_was_known():
    messages = [called("TaskCreate", subject=name, taskId=number) for number, name in ("1A", "2B")]
    messages.append(called("TaskList", "#1 [completed] A\n#2 [in_progress] B (worker)"))
    assert "Open tasks:\n- B (#2, in_progress)\n" in recap_of(messages).text


@pytest.fixture(scope="module")
def note(new_user):
    """The note after a summary, in a conversation with failures, that works in a folder."""
    user = new_user()
    user.make_repository()
    say(user, "Look round")
    user.write("AGENTS.md", "")
    user.write("web/a.js", "")
    for name in "ruff", "mypy", "eslint", "pylint":
        user.bash(f"{name} src", "error: odd", 1)
    user.claude("PostToolUseFailure", tool_name="mcp__jira__get", tool_input={"key": "A-1"}, error="Forbidden")
    user.claude("PostToolUseFailure", tool_name="Read", tool_input={"file_path": "gone.py"}, error="No such file")
    user.bash("ls", cwd=str(user.project / "web"))
    return user.started("compact")


def test_the_newest_error_comes_first(note):
    assert re.findall(r"`(\w+) src`", section(note, "Unresolved errors")) == ["pylint", "eslint", "mypy", "ruff"]


def test_other_tools_failures_are_marked(note):
    assert "- Read gone.py → failed" in note
    assert re.search(r"- get .*A-1.* → failed", note)


def test_a_job_of_ours_is_listed_only_while_it_runs(user):
    say(user, "Look round")
    server = user.serve(CLAUDE_CODE_SESSION_ID="s1")
    server.shell("sleep 60", background=True, timeout=100)
    assert section(user.started("compact"), "Running in the background") == ' `sleep 60` (source="out-1")'
    server.close()
    assert "Running" not in user.started("compact")
    assert "Running" not in user.cli("handoff")


def test_the_current_folder_is_named(note):
    assert "Current folder: web" in note


def test_the_rule_files_are_named(note):
    assert "Rule files: AGENTS.md" in note
