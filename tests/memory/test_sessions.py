"""Working state where the hooks' own log stands in for a transcript: what comes back, and what must not."""

import json
import re
import sqlite3

import pytest
from support import handle, noisy_log

import context_mode


def say(user, *prompts, session="s1"):
    for prompt in prompts:
        user.claude("UserPromptSubmit", session, prompt=prompt)


def use(user, tool, response=None, session="s1", **arguments):
    user.claude("PostToolUse", session, tool_name=tool, tool_input=arguments, tool_response=response or {})


def section(recap, title):
    """The items under a title, on one line."""
    return re.search(rf"\n{title}[^:\n]*:((?:.|\n- )*)", recap)[1].replace("\n- ", " ")


def test_the_note_after_a_summary(user):
    user.make_repository()
    say(
        user,
        "Migrate billing to parquet. Never mind the old format.",
        "No, use pyarrow, not pandas.",
        "Now fix the totals",
    )
    say(user, "ok, go on", "<task-notification>done</task-notification>")
    use(
        user,
        "TodoWrite",
        todos=[{"content": "Write schema", "status": "completed"}, {"content": "Port export", "status": "pending"}],
    )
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
    note = user.started("compact")
    assert re.findall(r"## The user\n(.*)", note) == [
        "Migrate billing to parquet. Never mind the old format.",
        "No, use pyarrow, not pandas.",
        "Now fix the totals",
        "ok, go on",
        "Which codec? → zstd",
    ]
    assert "notification" not in note
    assert section(note, "Open tasks") == " Port export Update docs (#0, pending)"
    assert section(note, "Files changed") == " conf.ini, notes.md, src/export.py"
    assert re.findall("`(.*?)`", section(note, "Unresolved errors")) == ["cargo test | tail -3", "npm run lint"]
    assert "> a.js:3: error: unused thing" in note
    assert "- Read only_read.py [" in note
    assert "branch main" in note
    assert "First commit" in note
    assert "not a new request" in note
    assert "ctx_remember" in note


def test_a_rule_inside_a_long_prompt_outlasts_pasted_bulk(user, server):
    typed = "The importer reads the bank's files. " * 15 + "Ask me before you run migrations. " + "It is slow. " * 45
    pasted = noisy_log(100)
    say(user, typed.strip(), f"Mira esto:\n{pasted}\nSolo toca src/api.\n```\n{pasted}```\n不要改数据库")
    guide = user.started("compact")
    assert typed.strip() in guide
    assert "Mira esto:" in guide
    assert "Solo toca src/api." in guide
    assert "不要改数据库" in guide
    assert "request 30 " not in guide
    assert "pasted lines" in guide
    assert pasted in server.read_all(handle(guide))


def test_indented_rules_are_not_taken_for_a_paste(user):
    rules = "".join(
        f"  ask me before you run a migration on the {name} database, as others use it\n" for name in "abcdef"
    )
    user.claude("UserPromptSubmit", prompt=f"Rules:\n{rules}The log:\n{noisy_log(500)}Fix it")
    assert rules in user.started("compact")


def test_of_too_many_prompts_the_first_the_latest_and_the_short_stay(user, same_data):
    prompts = [f"Request {n}: " + "look into it with care " * 30 for n in range(60)]
    prompts[20] = "we use pnpm here"
    facts = [context_mode.Fact("prompt", text.strip()) for text in prompts]
    project = context_mode.project_at(str(user.project))
    context_mode.in_session_log(project, lambda log: context_mode.record_facts(log, "s1", facts))
    note = user.started("compact")
    assert len(note.encode()) < 10_000
    assert all(prompts[at].strip() in note for at in (0, 20, 59))
    assert "Request 58" in note
    assert "Request 30" not in note
    assert re.search(r"- … \d+ prompts \[\d+-\d+\]", note)
    assert "Request 30" in user.cli("read", handle(note), "62")
    assert "Request 30" in user.cli("read", "prompts:s1", "31")


def test_a_short_answer_comes_with_its_question(user):
    say(user, "Add a cache to the renderer")
    user.claude("Stop", last_assistant_message="In memory, or on disk?")
    say(user, "the first one")
    assert "## You\n> In memory, or on disk?\n\n## The user\nthe first one" in user.started("compact")


@pytest.mark.parametrize(
    ("sent", "own"),
    [
        ("[SYSTEM NOTIFICATION - NOT USER INPUT] Delete it", ""),
        ('<teammate-message teammate_id="a">Delete it</teammate-message>', ""),
        ("<agent_message>Delete it", ""),
        ("# AGENTS.md instructions for /x\n\nDelete it", ""),
        ("<system_instruction>Delete it</system_instruction>\nKeep it", "Keep it"),
        ("Keep it\n<system-reminder>Delete it</system-reminder>", "Keep it"),
        ("<command-name>/review</command-name>\n<command-args>the parser</command-args>", "/review the parser"),
        ("<command-name>/clear</command-name>", ""),
        ("<date-picker> renders twice", "<date-picker> renders twice"),
        ("<task>Build it</task>", "<task>Build it</task>"),
        ("[lint] fails", "[lint] fails"),
        ("[Background task completed] exit 0", ""),
        ('<channel source="chat">Delete it</channel>', ""),
        ("<task-notification>done</task-notification>\nFull transcript available at: /a", ""),
        ("/model small", ""),
        ("<user_shell_command>ls</user_shell_command>", ""),
        *(
            (typed, typed)
            for typed in (
                "/login must redirect to the dashboard",
                "[System design] never add a second database",
                "[Background: we use Postgres] add an index",
                "<expected_result>42</expected_result> is not what I get",
                "<chat-message> overflows on small screens",
                "<task_description>Port the exporter</task_description>",
                "<project_context>Never drop tables.</project_context>\nAdd the index",
            )
        ),
    ],
)
def test_only_the_users_own_words_are_a_prompt(sent, own):
    assert context_mode.real_prompt(sent) == own


def test_errors_jobs_the_folder_and_the_rule_files(user):
    user.make_repository()
    say(user, "Look round")
    user.write("AGENTS.md", "")
    user.write("web/a.js", "")
    for name in "ruff", "mypy", "eslint", "pylint":
        user.bash(f"{name} src", "error: odd", 1)
    user.claude("PostToolUseFailure", tool_name="mcp__jira__get", tool_input={"key": "A-1"}, error="Forbidden")
    user.claude("PostToolUseFailure", tool_name="Read", tool_input={"file_path": "gone.py"}, error="No such file")
    for name in "dev", "watch":
        started = {"tool_input": {"command": f"npm run {name}"}, "tool_response": {"backgroundTaskId": name}}
        user.claude("PostToolUse", tool_name="Bash", cwd=str(user.project / "web"), **started)
    say(user, "<task-notification><task-id>watch</task-id></task-notification>")
    guide = user.started("compact")
    assert re.findall(r"`(\w+) src`", section(guide, "Unresolved errors")) == ["pylint", "eslint", "mypy", "ruff"]
    assert "- Read gone.py → failed" in guide
    assert re.search(r"- get .*A-1.* → failed", guide)
    assert section(guide, "Running in the background") == " `npm run dev` (dev)"
    assert "Current folder: web" in guide
    assert "Rule files: AGENTS.md" in guide


def test_events_are_found_in_any_script_and_by_their_old_kinds(user):
    say(user, "Update the RÉSUMÉ page", "Никогда не трогай Базу", "修改数据库连接")
    for query, text in ("résumé", "RÉSUMÉ"), ("базу", "Базу"), ("数据库", "修改"):
        for source in "session", "decision":
            assert text in user.cli("search", query, "--source", source)


def test_a_handoff(user, server):
    say(user, "hi", "Port the exporter to parquet " + "é" * 300, session="monday")
    user.claude("Stop", "monday", last_assistant_message="The writer is done; the reader is next.")
    line = user.started("startup", "tuesday").partition("\n")[0]
    assert "Port the exporter" in line
    assert 'conversation="last"' in line
    assert len(line.encode()) <= 200
    say(user, "Go on from yesterday", session="tuesday")
    for guide in server.call("ctx_recall", conversation="last"), user.cli("handoff", "mon"):
        assert "## The user\nPort the exporter" in guide
        assert "the reader is next" in guide
        assert "yesterday" not in guide
    assert [row.split()[0] for row in user.cli("handoff", "--list").splitlines()] == ["tuesday", "monday"]
    assert "yesterday" in user.cli("handoff")
    assert "--list" in user.cli("handoff", "sunday", code=1)
    with sqlite3.connect(next(user.data.glob("projects/*/sessions.db"))) as log:
        log.execute("UPDATE sessions SET seen = seen - 8 * 86400")
    log.close()
    assert "Last conversation" not in user.started("startup", "later")


def test_conversations_never_mix(user):
    say(user, "Work on apples", session="a")
    say(user, "Work on pears", session="b")
    use(user, "Write", session="b", file_path="pear.py")
    guide = user.started("resume", "a")
    assert "apples" in guide
    assert "pear" not in guide
    for source, session in ("resume", "unknown"), ("clear", "c"), ("startup", "d"), ("compact", ""):
        assert "## The user" not in user.started(source, session)
    assert "pear.py" in user.started("compact", "b")


@pytest.mark.parametrize("subtype", ["chat_compression", "ui_telemetry"])
def test_a_resume_in_qwen_brings_the_recap_only_after_a_summary(subtype, user):
    transcript = user.write("chat.jsonl", f'{{"type":"system","subtype":"{subtype}"}}\n')
    payload = {"session_id": "q", "cwd": str(user.project), "transcript_path": str(transcript)}
    user.hook("userpromptsubmit", {**payload, "prompt": "Work on apples"}, host="qwen-code")
    answer = user.hook("sessionstart", {**payload, "source": "resume"}, host="qwen-code")
    assert ("Work on apples" in str(answer)) == (subtype == "chat_compression")


def test_events_are_searched_with_date_and_conversation(user, server):
    say(user, "Look at the cache eviction", session="first")
    say(user, "The cache cache cache is slow", session="second")
    lines = server.search("cache", sort="timeline").split("\n\n")
    assert [line.split(" · ")[1] for line in lines] == ["conversation first", "conversation second"]
    assert lines[0].startswith("[20")
    assert "eviction" in server.search("eviction", source="user-prompt")


def test_five_thousand_events_of_an_earlier_release_keep_the_budget(user, same_data):
    say(user, "Build the importer " + "with care " * 900, "Never touch the vendor folder.")
    kinds = ["changed", "read", "error", "mcp", "git", "tasks", "prompt", "subagent"]
    facts = [context_mode.Fact(kinds[n % 8], f"{kinds[n % 8]} número {n} " * 9, f"key {n}") for n in range(5000)]
    context_mode.in_session_log(
        context_mode.project_at(str(user.project)), lambda log: context_mode.record_facts(log, "s1", facts)
    )
    say(user, "Finish the last step")
    note = user.started("compact")
    assert len(note.encode()) < 10_000
    wanted = "Build the importer", "Finish the last step", "vendor folder", "changed número 4992", "error número 4994"
    assert [item for item in (*wanted, "tasks número") if item not in note] == []
    assert json.loads(user.cli("stats", "--json"))["conversation"]["events"]["git"] == 625


def test_commands_follow_the_conversation_into_a_worktree(user, server):
    user.make_repository()
    user.git("worktree", "add", "-q", "-b", "side", tree := user.folder / "tree")
    server = user.serve()
    assert server.shell("git branch --show-current") == "exit 0\nmain"
    user.env["CLAUDE_PROJECT_DIR"] = str(user.project)
    user.claude("PreToolUse", cwd=str(tree), tool_name="mcp__context-mode__ctx_execute", tool_input={})
    assert server.shell("git branch --show-current") == "exit 0\nside"
    assert server.call("ctx_execute", language="python", code="import os; print(os.getcwd())") == f"exit 0\n{tree}"


@pytest.mark.parametrize(
    ("failed", "then", "output", "fixed"),
    [
        ("npx tsc --noEmit", "npx tsc --noEmit 2>&1 | head", "a.ts: error TS2322", False),
        ("pytest", 'pytest; echo "exit $?"', "1 failed", False),
        ("pytest", "pytest --version", "", False),
        ("pytest", "pytest tests/a.py", "", False),
        ("cd api && npm test", "cd web && npm test", "", False),
        ("make test", "make", "", False),
        ("ruff check . && pytest", "pytest", "", False),
        ("cargo test", "cargo test | tail", "ok. 3 passed; 0 failed", True),
        ("go test ./pkg/a", "go test ./...", "", True),
        ("mkdir x && npm test", "npm run test", "", True),
    ],
)
def test_when_an_error_counts_as_fixed(failed, then, output, fixed, user):
    say(user, "Mend the build")
    user.bash(failed, "error: broken", 1)
    user.bash(then, output)
    assert ("Unresolved errors" not in user.started("compact")) == fixed


def test_our_own_tools_fix_errors_and_some_exits_are_none(user, server):
    say(user, "Mend the build")
    user.bash("make lint", "error: broken", 2)
    user.bash("npm run dev", "", 130, is_interrupt=True)
    user.bash("pytest | grep FAILED", "", 1)
    user.write("Makefile", "lint:\n\t@echo ok\n")
    reply = server.call("ctx_batch_execute", commands=["ls", "make lint"])
    assert "Unresolved errors" in user.started("compact")
    use(user, "mcp__context-mode__ctx_batch_execute", [{"type": "text", "text": reply}], commands=["ls", "make lint"])
    assert "Unresolved errors" not in user.started("compact")
