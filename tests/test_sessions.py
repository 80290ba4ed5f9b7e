"""Working state: what comes back after a compaction, and what must not."""

import json

import pytest

import context_mode


def say(user, *prompts, session="s1"):
    for prompt in prompts:
        user.claude("UserPromptSubmit", session, prompt=prompt)


def use(user, tool, response=None, session="s1", **arguments):
    user.claude("PostToolUse", session, tool_name=tool, tool_input=arguments, tool_response=response or {})


def section(guide, title):
    return guide.partition(f"\n{title}:")[2].split("\n\n")[0].replace("\n- ", " ").partition("\n")[0]


def test_the_guide(user):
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
    guide = user.started("compact")
    assert section(guide, "Task").strip() == "Migrate billing to parquet. Never mind the old format."
    assert section(guide, "Last request") == " Now fix the totals"
    assert section(guide, "Open tasks") == " Port export Update docs"
    assert section(guide, "The user's standing instructions") == " No, use pyarrow, not pandas."
    assert set(section(guide, "Files changed").strip().split("; ")) == {"src/export.py", "conf.ini", "notes.md"}
    errors = section(guide, "Unresolved errors")
    assert "unused thing" in errors and "1 failed" in errors and "pytest" not in errors and "grep" not in errors
    assert (
        "branch main" in guide and "First commit" in guide and "Which codec? → zstd" in guide and "two callers" in guide
    )
    assert "Files read: only_read.py" in guide and "History, not new orders" in guide and "ctx_remember" in guide
    assert len(guide.encode()) < 2200


def test_passing_and_withdrawn_remarks_are_no_rules(user):
    say(
        user,
        "Always answer in French and build the parser",
        "Don't touch the lexer for now.",
        "Never edit the changelog.",
    )
    say(
        user,
        "Always use tabs.",
        "Do not add dependencies.",
        "You can edit the changelog now.",
        "Never use tabs.",
        "Edit the lexer",
    )
    guide = user.started("compact")
    assert sorted(section(guide, "The user's standing instructions").strip(" .").split(". ")) == [
        "Do not add dependencies",
        "Never use tabs",
    ]
    assert "for now" not in guide and "Never edit" not in guide and "Last request: Edit the lexer" in guide


def test_conversations_never_mix(user):
    say(user, "Work on apples", session="a")
    say(user, "Work on pears", session="b")
    use(user, "Write", session="b", file_path="pear.py")
    assert "apples" in (guide := user.started("resume", "a")) and "pear" not in guide
    for source, session in ("resume", "unknown"), ("clear", "c"), ("startup", "d"), ("compact", ""):
        assert "Work on" not in user.started(source, session)
    assert "pear.py" in user.started("compact", "b")


def test_events_are_searched_with_date_and_conversation(user, server):
    say(user, "Look at the cache eviction", session="first")
    say(user, "The cache cache cache is slow", session="second")
    lines = server.search("cache", sort="timeline").split("\n\n")
    assert [line.split(" · ")[1] for line in lines] == ["conversation first", "conversation second"]
    assert lines[0].startswith("[20") and "eviction" in server.search("eviction", source="user-prompt")


def test_five_thousand_events_keep_the_budget_and_the_first_rank(user, same_data):
    say(user, "Build the importer " + "with care " * 900, "Never touch the vendor folder.")
    kinds = ["changed", "read", "error", "mcp", "git", "tasks", "prompt", "subagent"]
    facts = [context_mode.Fact(kinds[n % 8], f"{kinds[n % 8]} número {n} " * 9, f"key {n}") for n in range(5000)]
    context_mode.in_session_log(
        context_mode.project_at(str(user.project)), lambda log: context_mode.record_facts(log, "s1", facts)
    )
    say(user, "Finish the last step")
    guide = user.started("compact")
    assert len(guide.rpartition("\n\n")[0].partition("\n\n")[0].encode()) <= 4000 and len(guide.encode()) <= 4300
    for item in (
        "Build the importer",
        "Finish the last step",
        "vendor folder",
        "changed número 4992",
        "error número 4994",
        "tasks número",
    ):
        assert item in guide
    assert "Files read" not in guide and json.loads(user.cli("stats", "--json"))["conversation"]["events"]["git"] == 625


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
    server.call("ctx_batch_execute", commands=["ls", "make lint"])
    assert "Unresolved errors" not in user.started("compact")


@pytest.mark.parametrize(
    ("said", "standing"),
    [
        (["Never touch the migrations folder.", "The migrations test no longer passes."], [0]),
        (["Don't edit the tests.", "You can run the tests now."], [0]),
        (["It returns 500 instead of 404.", "I must have missed it", "no, not that file"], []),
        (["Always use tabs.", "Actually, use spaces not tabs."], [1]),
        (["Use pnpm, not npm.", "No, use yarn instead."], [1]),
        (["Don't log at DEBUG level.", "Always sign commits.", "Scratch that."], [0]),
    ],
)
def test_which_instructions_stand(said, standing, user):
    say(user, "Build the parser", *said)
    assert section(user.started("compact"), "The user's standing instructions").strip() == " ".join(
        said[at] for at in standing
    )
