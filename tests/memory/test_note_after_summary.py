"""The note that follows a host's own summary, where the hooks stand in for a transcript."""

import re

import pytest
from hook_events import say, section, use
from reports import stats
from support import handle, noisy_log

import context_mode


@pytest.fixture(scope="module")
def note(new_user):
    """The note for a conversation with every kind of event."""
    user = new_user()
    user.make_repository()
    say(user, "Migrate billing to parquet. Never mind the old format.")
    say(user, "No, use pyarrow, not pandas.", "Now fix the totals")
    say(user, "ok, go on", "<task-notification>done</task-notification>")
    todos = [{"content": "Write schema", "status": "completed"}, {"content": "Port export", "status": "pending"}]
    use(user, "TodoWrite", todos=todos)
    for number, subject in enumerate(["Update docs", "Drop csv"]):
        use(user, "TaskCreate", {"task": {"id": str(number)}}, subject=subject)
    use(user, "TaskUpdate", taskId="1", status="completed")
    use(user, "Read", file_path=str(user.project / "only_read.py"))
    use(user, "Edit", file_path=str(user.project / "src/export.py"))
    use(user, "AskUserQuestion", {"answers": {"Which codec?": "zstd"}})
    use(user, "Agent", {"content": [{"type": "text", "text": "Found two callers"}]}, description="Find callers")
    user.bash("sed -i 's/a/b/' conf.ini && echo x > notes.md; ls 2>/dev/null > /dev/null")
    user.bash("pytest tests/test_a.py -x", "E   KeyError: 'total'", 1)
    user.bash("npm run lint", "noise\na.js:3: error: unused thing\nmore", 1)
    user.bash("grep nothing a.py", "", 1)
    user.bash("python -m pytest", "9 passed")
    user.bash("cargo test | tail -3", "test result: FAILED. 3 passed; 1 failed")
    assert user.claude("PreCompact") == {}
    return user.started("compact")


def test_it_has_the_users_words_and_no_notification(note):
    assert re.findall(r"## The user\n(.*)", note) == [
        "Migrate billing to parquet. Never mind the old format.",
        "No, use pyarrow, not pandas.",
        "Now fix the totals",
        "ok, go on",
    ]
    assert "## The user, asked “Which codec?”\nzstd" in note
    assert "notification" not in note


def test_it_has_the_open_tasks(note):
    assert section(note, "Open tasks") == " Port export Update docs (#0, pending)"


def test_it_tells_changed_files_from_those_only_read(note):
    assert section(note, "Files changed") == " conf.ini, notes.md, src/export.py"
    assert "- Read only_read.py [" in note


def test_it_has_the_unresolved_errors_with_their_message(note):
    assert re.findall("`(.*?)`", section(note, "Unresolved errors")) == ["cargo test | tail -3", "npm run lint"]
    assert "> a.js:3: error: unused thing" in note


def test_it_has_the_branch_and_the_last_commit(note):
    assert "branch main" in note
    assert "First commit" in note


def test_it_says_how_it_is_to_be_used(note):
    assert "not a new request" in note
    assert "ctx_remember" in note


def test_a_rule_inside_a_long_prompt_outlasts_pasted_bulk(user, server):
    typed = "The importer reads the bank's files. " * 15 + "Ask me before you run migrations. " + "It is slow. " * 45
    pasted = noisy_log(100)
    say(user, typed.strip(), f"Mira esto:\n{pasted}\nSolo toca src/api.\n```\n{pasted}```\n不要改数据库")
    note = user.started("compact")
    assert typed.strip() in note
    assert "Mira esto:" in note
    assert "Solo toca src/api." in note
    assert "不要改数据库" in note
    assert "request 30 " not in note
    assert "pasted lines" in note
    assert pasted in server.read_all(handle(note))


def test_indented_rules_are_not_taken_for_a_paste(user):
    rules = "".join(
        f"  ask me before you run a migration on the {name} database, as others use it\n" for name in "abcdef"
    )
    user.claude("UserPromptSubmit", prompt=f"Rules:\n{rules}The log:\n{noisy_log(500)}Fix it")
    assert rules in user.started("compact")


def record(user, messages):
    """Passes messages on as hooks do, without a process for each."""
    recording = context_mode.Recording("claude", "s1")
    context_mode.leave_for_history(context_mode.project_at(str(user.project)), recording, messages)


def test_of_too_many_prompts_the_first_the_latest_and_the_short_stay(user, same_data):
    prompts = [f"Request {n}: " + "look into it with care " * 30 for n in range(60)]
    prompts[20] = "we use pnpm here"
    record(user, [context_mode.Message("user", text.strip()) for text in prompts])
    note = user.started("compact")
    assert len(note.encode()) < 10_000
    for at in 0, 20, 59:
        assert prompts[at].strip() in note
    assert "Request 58" in note
    assert "Request 30" not in note
    assert re.search(r"- … \d+ prompts \[\d+-\d+\]", note)
    assert "Request 30" in user.cli("read", handle(note), "62")


def test_five_thousand_events_of_an_earlier_release_keep_the_budget(user, same_data):
    say(user, "Build the importer " + "with care " * 900, "Never touch the vendor folder.")
    kinds = ["changed", "read", "error", "mcp", "git", "tasks", "prompt", "subagent"]
    events = [(kinds[n % 8], f"{kinds[n % 8]} número {n} " * 9) for n in range(5000)]
    record(user, [context_mode.Message("note", text, tool=kind, status=context_mode.LOGGED) for kind, text in events])
    say(user, "Finish the last step")
    note = user.started("compact")
    assert len(note.encode()) < 10_000
    for words in "Build the importer", "Finish the last step", "vendor folder":
        assert words in note
    for fact in "changed número 4992", "error número 4994", "tasks número":
        assert fact in note
    assert stats(user)["conversation"]["events"]["git"] == 625


def test_a_short_answer_comes_with_its_question(user):
    say(user, "Add a cache to the renderer")
    user.claude("Stop", last_assistant_message="In memory, or on disk?")
    say(user, "the first one")
    assert "## You\n> In memory, or on disk?\n\n## The user\nthe first one" in user.started("compact")


def test_conversations_never_mix(user):
    say(user, "Work on apples", session="a")
    say(user, "Work on pears", session="b")
    use(user, "Write", session="b", file_path="pear.py")
    note = user.started("resume", "a")
    assert "apples" in note
    assert "pear" not in note
    for source, session in ("resume", "unknown"), ("clear", "c"), ("startup", "d"), ("compact", ""):
        assert "## The user" not in user.started(source, session)
    assert "pear.py" in user.started("compact", "b")
