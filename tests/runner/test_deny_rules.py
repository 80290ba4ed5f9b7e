"""The user's rules against commands hold inside our tools."""

import pytest
from config_file import rules

pytest_plugins = ["shared_server"]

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


@pytest.fixture
def no_touch(shared_user, shared_server):
    """A server whose user both denies and allows `touch`."""
    rules(shared_user, deny=["Bash(touch *)"], allow=["Bash(touch *)"])
    return shared_server


def files_in(user):
    return sorted(path.name for path in user.project.iterdir())


def test_shell_that_runs_a_denied_command_is_refused(no_touch, shared_user):
    assert [code for code in REFUSED if "Denied by" not in no_touch.shell(code, error=None)] == []
    assert files_in(shared_user) == [".claude"]


def test_shell_that_only_mentions_a_denied_command_runs(no_touch, shared_user):
    assert [code for code in ALLOWED if "Denied by" in no_touch.shell(code, error=None)] == []
    assert files_in(shared_user) == [".claude"]


def test_one_denied_command_stops_a_whole_batch(no_touch, shared_user):
    assert "Denied by" in no_touch.call("ctx_batch_execute", commands=["echo > y", "touch x"], error=True)
    assert files_in(shared_user) == [".claude"]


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
def test_a_plain_shell_call_in_another_language_is_refused(language, code, shared_user, shared_server):
    rules(shared_user, deny=["Bash(touch x:*)"])
    assert "Denied by" in shared_server.call("ctx_execute", language=language, code=code, error=True)


def test_every_scope_counts_and_deny_wins(user, server):
    rules(user, "../home/.claude/settings.json", deny=["Bash(git push:*)"])
    rules(user, ".claude/settings.local.json", ask=["Bash(git *)"], deny=["WebFetch(domain:localhost)"])
    assert "Denied by" in server.shell("git status; git -C . push", error=True)
    assert "Denied by" in server.call("ctx_fetch_and_index", url="http://LOCALHOST:1/", error=True)


def test_settings_are_read_leniently(shared_user, shared_server):
    settings = '// mine\r\n{"permissions": {"deny": ["Bash(touch *)",],},}'
    shared_user.write(".claude/settings.json", settings.encode("utf-16"))
    assert "Denied by" in shared_server.shell("touch x", error=True)


def test_settings_that_break_are_never_skipped(shared_user, no_touch):
    no_touch.shell("true")
    shared_user.write(".claude/settings.json", '{"permissions": {"deny": [')
    assert "settings.json: a missing or malformed value on line 1" in no_touch.shell("true", error=True)
