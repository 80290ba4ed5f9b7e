"""The user's deny and ask rules hold inside our tools."""

import pytest

REFUSED = [
    "touch x",
    "(touch x)",
    "{ touch x; }",
    "A=1 touch x",
    "env -i A=1 touch x",
    "bash -lc 'touch x'",
    "/usr/bin/touch x",
    "command touch x",
    "time touch x",
    "timeout -s 9 5 touch x",
    "nohup touch x",
    "echo x | xargs -n 1 touch",
    "if true; then touch x; fi",
    "for n in 1; do touch x; done",
    "touch\tx",
    "# it's fine\ntouch x",
    "true && touch x",
    "echo $(touch x)",
    'echo "`touch x`"',
    "cat <(touch x)",
    "eval 'touch x'",
    "case a in a) touch x;; esac",
    "cat <<E\n$(touch x)\nE",
    "sh <<'E'\ntouch x\nE",
    "f() { touch x; }; f",
    "'tou'ch x",
    "to\\uch x",
    "2>/dev/null touch x",
    "find . -exec touch x \\;",
    "echo 'touch x' | sh",
    "true &\ntouch x",
    "echo ${v:-$(touch x)}",
]
ALLOWED = [
    "# touch x",
    "echo 'touch x'",
    'echo "a; touch x"',
    "cat <<E\ntouch x\nE",
    "cat <<'E'\n$(touch x)\nE",
    "echo touch",
    "command -v touch",
    "a=(touch x)",
    "for touch in x; do :; done",
    "case x in touch) :;; esac",
    "echo a#b touch x",
]


def rules(user, name=".claude/settings.json", **permissions):
    user.write(name, {"permissions": permissions})


def test_shell_is_judged_by_what_it_runs(user, server):
    rules(user, deny=["Bash(touch *)"], allow=["Bash(touch *)"])
    assert [code for code in REFUSED if "Denied by" not in server.shell(code, error=None)] == []
    assert [code for code in ALLOWED if "Denied by" in server.shell(code, error=None)] == []
    assert "Denied by" in server.call("ctx_batch_execute", commands=["echo > y", "touch x"], error=True)
    assert sorted(path.name for path in user.project.iterdir()) == [".claude"]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; os.system('touch x')"),
        ("python", 'import subprocess; subprocess.run(["touch", "x"])'),
        ("js", 'require("child_process").execSync(`touch x`)'),
        ("js", 'spawnSync("sh", ["-c", "touch x"])'),
        ("ruby", "`touch x`"),
        ("go", 'exec.Command("touch", "x").Run()'),
        ("rust", 'Command::new("touch").arg("x").status();'),
        ("elixir", 'System.cmd("touch", ["x"])'),
    ],
)
def test_plain_shell_calls_in_other_languages(language, code, user, server):
    rules(user, deny=["Bash(touch x:*)"])
    assert "Denied by" in server.call("ctx_execute", language=language, code=code, error=True)


@pytest.mark.parametrize(
    "rule", ["./docs/private.txt", "private.txt", "docs/**", "/docs/*.txt", "**/priv*", "/{project}/docs"]
)
def test_read_rules_hold_in_every_file_tool(rule, user, server):
    user.write("docs/private.txt", "classified")
    (user.project / "link.txt").symlink_to("docs/private.txt")
    server.call("ctx_index", path="docs/private.txt")
    rules(user, deny=[f"Read({rule.format(project=user.project)})"])
    for path in "docs/private.txt", "link.txt", "docs/../docs/private.txt":
        assert "Denied by" in server.call("ctx_index", path=path, error=True)
        assert "Denied by" in server.call("ctx_execute_file", path=path, language="shell", code="true", error=True)
    assert "Denied by" in server.shell("cat docs/private.txt", error=True)
    assert "Denied by" in server.shell("cd docs && grep x private.txt", error=True)
    assert "Denied by" in server.shell("cat private.txt", cwd="docs", error=True)
    assert "Denied by" not in server.shell("grep docs/private.txt /dev/null", error=True)
    assert "forbidden by a Read rule" in server.call("ctx_index", path=".")
    assert "No match" in server.search("classified")


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ("grep -rn TOKEN .", True),
        ("grep -rn TOKEN --include=*.py .", False),
        ("grep -rn TOKEN . --exclude .env --exclude-dir=config", False),
        ("jq .env package.json", False),
        ("jq . .env", True),
        ("(cd src); cat config/prod.json", True),
        ("cd src; cd -; cat config/prod.json", True),
        ("bash -c 'cd src'; cat $PWD/config/prod.json", True),
        ("cd src; cat config/prod.json", False),
        ("grep -r TOKEN --exclude=*.log --include=*.py .", True),
        ("grep -r TOKEN --exclude-dir=config config/prod.json", True),
        ("wc -l *", False),
        ("git diff -- . ':!.env'", False),
        ("git log --grep .env", False),
        ("ls . config", False),
    ],
)
def test_a_path_rule_holds_for_the_files_that_a_command_opens(code, is_refused, user, server):
    for name in ".env", "config/prod.json", "src/a.py":
        user.write(name, "TOKEN")
    (user.project / "secrets").mkdir()
    rules(user, deny=["Read(./.env)", "Read(./config/prod.json)", "Read(./secrets/**)"])
    assert ("Denied by" in server.shell(code, error=None)) == is_refused


def test_every_scope_counts_and_deny_wins(user, server):
    rules(user, "../home/.claude/settings.json", deny=["Bash(git push:*)"])
    rules(user, ".claude/settings.local.json", ask=["Bash(git *)"], deny=["WebFetch(domain:localhost)"])
    assert "Denied by" in server.shell("git status; git -C . push", error=True)
    assert "Denied by" in server.call("ctx_fetch_and_index", url="http://LOCALHOST:1/", error=True)


def test_ask_is_put_by_the_hook_or_else_refused(user, server):
    rules(user, ask=["Bash(echo *)"])
    arguments = {"language": "shell", "code": "echo asked"}
    assert "host's own shell" in server.call("ctx_execute", error=True, **arguments)
    answer = user.claude("PreToolUse", tool_name="mcp__context-mode__ctx_execute", tool_input=arguments)
    assert answer["permissionDecision"] == "ask"
    assert server.call("ctx_execute", **arguments) == "exit 0\nasked"
    assert "host's own shell" in server.call("ctx_execute", error=True, **arguments)
    assert (
        user.claude("PreToolUse", tool_name="mcp__context-mode__ctx_execute", tool_input={**arguments, "code": "true"})
        == {}
    )


def test_settings_are_read_leniently_and_never_skipped(user, server):
    user.write(".claude/settings.json", '// mine\r\n{"permissions": {"deny": ["Bash(touch *)",],},}'.encode("utf-16"))
    assert "Denied by" in server.shell("touch x", error=True)
    user.write(".claude/settings.json", '{"permissions": {"deny": [')
    assert "settings.json: a missing or malformed value on line 1" in server.shell("true", error=True)


def test_an_approval_covers_one_call(user, server):
    user.write(".claude/settings.json", {"permissions": {"ask": ["Bash(touch *)"]}})
    arguments = {"language": "shell", "code": "touch x"}

    def ask():
        user.claude("PreToolUse", tool_name="mcp__context-mode__ctx_execute", tool_input=arguments, tool_use_id="a")

    def call(**meta):
        return server.text(
            server.start("tools/call", {"name": "ctx_execute", "arguments": arguments, "_meta": meta}), None
        )

    ask()
    assert "needs their approval" in call(**{"claudecode/toolUseId": "b"})
    ask()
    user.claude("UserPromptSubmit", prompt="No, do not")
    assert "needs their approval" in call()
    ask()
    assert call(**{"claudecode/toolUseId": "a"}).startswith("exit 0")
