"""The user's permission rules hold in the real Claude Code, for its tools and for ours."""

import re

import pytest
from real_hosts import claude_beside_logs
from scripted_model import text_of
from support import noisy_log

pytestmark = pytest.mark.needs("claude")


@pytest.fixture
def claude(user, model):
    return claude_beside_logs(user, model)


@pytest.mark.parametrize("routing", ["auto", "strict", "off"])
@pytest.mark.parametrize("options", [[], ["--no-capture-failures"]], ids=["default", "no capture"])
def test_permissions_and_redirections_are_untouched(options, routing, user, claude):
    user.git("add", "app.log")
    user.write("app.log", noisy_log(900, "changed"))
    user.cli("install", "claude", *options)
    claude.mode = "acceptEdits"  # in which the host lets a command write into the project
    claude.permit(allow=["Bash(git diff:*)", "mcp__context-mode"], deny=["Bash(touch:*)"], ask=["Bash(mkdir:*)"])
    denied, allowed, redirected, ours_denied, ours_asked, ours_free = claude.results(
        claude.shell("touch x"),
        claude.shell("git diff --stat"),
        claude.shell("git diff > p"),
        claude.ours("ctx_execute", language="shell", code="touch x"),
        claude.ours("ctx_execute", language="shell", code="mkdir x"),
        claude.ours("ctx_execute", language="shell", code="echo free"),
        CONTEXT_MODE_ROUTING=routing,
    )
    assert denied["is_error"]
    assert ours_denied["is_error"]
    assert ours_asked["is_error"]
    assert not (user.project / "x").exists()
    assert [result for result in (allowed, redirected, ours_free) if result.get("is_error")] == []
    assert (user.project / "p").read_text() == user.git("diff")


READERS = ["cat", "head -1", "tail -1", "sort", "base64", "wc -l", "od -c", "grep x", "cut -c1", "uniq", "sed -n 1p"]


CALLS_BY_RULE = {
    "Bash(touch *)": [
        "touch x",
        "echo $((1<<2))\ntouch x",
        "(( 1 << 2 ))\ntouch x",
        "echo $(( $(touch x) + 1 ))",
        "A=1 touch x",
        "timeout 5 touch x",
        "true && touch x",
        "echo $(touch x)",
        "nice touch x",
    ],
    "Bash(git push:*)": ["git push", "git push origin main", "git status; git push"],
    "Read(./.env)": [f"{reader} .env" for reader in READERS]
    + ["cat pkg/.env", "cat < .env", "cd pkg && cat .env", "grep -r x .", "grep -rn x pkg", "cp .env copy", "cat .en*"]
    + ["diff .env app.log", "echo x > .env"],
    "Read(*.pem)": ["cat KEY.PEM", "cat pkg/a.pem", "cat pkg/*.pem"],
    "Read(secrets/**)": ["cat secrets/a", "cat pkg/secrets/a", "grep -r x secrets"],
    "Edit(locked.txt)": ["echo > locked.txt", "echo x >> locked.txt", "sed -i s/a/b/ locked.txt", "rm locked.txt"]
    + ["echo x | tee locked.txt", "mv app.log locked.txt", "cp pkg/locked.txt .", "echo x 2> locked.txt"],
    "Edit(secrets/**)": ["rm -rf secrets", "cp app.log secrets/", "sed -Ei s/a/b/ secrets/a", "mkdir secrets/new"],
    "Read(~/.aws/**)": ["cat $HOME/.aws/credentials", "cd; cat .aws/credentials", "ls ~/.aws"],
    "Read(./pkg/a.pem)": ["(cd secrets && ls); cat pkg/a.pem", "git diff pkg/a.pem", "pushd pkg; cat a.pem; popd"],
}


def test_what_the_host_refuses_our_tools_refuse(user, claude, server):
    for name in (
        ".env",
        "pkg/.env",
        "KEY.PEM",
        "pkg/a.pem",
        "secrets/a",
        "pkg/secrets/a",
        "locked.txt",
        "pkg/locked.txt",
    ):
        user.write(name, "x\n")
    user.write("../home/.aws/credentials", "x\n")
    claude.env["CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR"] = "1"
    refused_by_host = []
    for rule, calls in CALLS_BY_RULE.items():
        claude.permit(allow=["Bash"], deny=[rule])
        ours = [server.shell(call, error=None) for call in calls]
        for call, reply, result in zip(calls, ours, claude.results(*map(claude.shell, calls))):
            if result.get("is_error") and re.search("denied|blocked|[Pp]ermission", text_of(result["content"])):
                refused_by_host.append((rule, call, "Denied by" in reply))
    assert len(refused_by_host) >= 50
    assert [pair for pair in refused_by_host if not pair[2]] == []
