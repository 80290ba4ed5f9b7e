"""Secrets are masked before they are stored, and confinement holds. Every key here is made up."""

import socket
import sys

import pytest
from support import handle, noisy_log

import context_mode

CORE = "Zq7wXk29" + "LmN4pRt8" * 4
SECRETS = [
    "ghp" + f"_{CORE}",
    "github" + f"_pat_11{CORE}",
    "sk" + f"-ant-api03-{CORE}",
    "sk" + f"_live_{CORE}",
    "xox" + f"b-1234-{CORE}",
    "AIza" + CORE[:35],
    "npm" + f"_{CORE}",
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{CORE}",
    f"postgres://app:{CORE}@db/x",
    f"Authorization: Basic {CORE}==",
    f'{{"authorization": "Bearer {CORE}"}}',
    f"curl -s -u me:{CORE} example.com",
    f"export AWS_SECRET_ACCESS_KEY={CORE}",
    f"STRIPE_KEY={CORE}",
    f"db_password: {CORE}",
    f'"apiKey": "{CORE}"',
    f'{{\\"client_secret\\":\\"{CORE}\\"}}',
    f"deploy --token {CORE}",
    f"AWS_SECRET_ACCESS_KEY=/{CORE}",
    f'"password": "$ec{CORE}"',
    f"Server=db;Pwd={CORE};",
    f"token: hvs.{CORE}",
    f'api_key: str = "{CORE}"',
    f"JWT_SECRET_PROD          = '{CORE}'",
    f"DB_PASSWORD=Ab3&{CORE}",
    f"- name: DB_PASSWORD\n  value: {CORE}",
    f"<password>{CORE}</password>",
    f"client-key-data: {CORE}",
    f'"auth": "{CORE}"',
    f"Cookie: a=1; session={CORE}",
    "\x1b[32mghp" + f"_{CORE}\x1b[0m",
    "------BEGIN PRIVATE" + f" KEY-----\n-{CORE}\n-{CORE}\n------END PRIVATE KEY-----",
    f"https://example.com/?access_token={CORE}&page=2",
    "-----BEGIN RSA PRIVATE" + f" KEY-----\n{CORE}\n{CORE}\n-----END RSA PRIVATE KEY-----",
]
ORDINARY = [
    "commit 131c86aadddfa5cb6dca8339c9d6294c4eacb8ac",
    "id=550e8400-e29b-41d4-a716-446655440000",
    '"integrity": "sha512-rVksvsnNCdJ/ohGc6xgPwyN8eheCxsiLM8mxuE=="',
    "token = get_token(request)",
    "password: str = field(repr=False)",
    "self.password = password",
    "const apiKey = process.env.API_KEY;",
    "API_KEY=$API_KEY",
    "max_tokens: 100000",
    "if token == expected_token_2:",
    '"js-tokens": "^4.0.0"',
    "--- PASS: TestCount2 (0.00s)",
    "task-management-system-for-teams-2024",
    "https://example.com:8080/a@b",
    "cache_key = 'user:12345:profile'",
    "SyntaxError: Unexpected token: identifier",
    "PWD=/home/user/project2",
    "tests/test_auth.py::test_token::test_case1 PASSED",
    "Authorization: Bearer <token>",
    "test_reset_password: FAILED",
    "check_password: failed",
    'print("password: " + pw + "!")',
    'credentials: "same-origin"',
    "password: SecretStr",
    "second_pass = result",
    "SECRET_KEY=settings.SECRET_KEY",
    "MAX_TOKEN=128000",
    '"cookie": "0.7.10"',
    'Unexpected token: "function"',
    '{"password": "Password must be at least 8 characters"}',
    "sk-1234-fix-login-redirect",
    "http://localhost:3000?email=a@b.com",
    'HEAD = "-----BEGIN PRIVATE KEY-----"; body = read(); FOOT = "-----END PRIVATE KEY-----"',
]


def test_each_form_is_masked_and_ordinary_text_is_not(server):
    server.call("ctx_index", content="\n".join(SECRETS + ORDINARY), source="all")
    stored = server.read_all("all").split("\n")
    assert [line for line in stored if CORE[:12] in line] == []
    assert stored[-len(ORDINARY) :] == ORDINARY and len(stored) == len("\n".join(SECRETS + ORDINARY).split("\n"))


def test_no_route_stores_a_secret(user, server):
    text, key = "\n".join(SECRETS), SECRETS[0]
    user.write("keys.txt", text)
    # The private key straddles the first block's end.
    user.write("app.log", "x" * 65_480 + "\n" + SECRETS[-1] + "\n" + noisy_log(failure=f"ERROR {key}") + text)
    assert CORE not in server.shell(f"cat app.log # {key}", intent="secret token")
    server.call("ctx_batch_execute", commands=[{"label": key, "command": f"cat keys.txt # {key}"}], queries=[key])
    server.call("ctx_read", source=handle(server.shell("cat keys.txt; sleep 99", background=True, timeout=300)))
    server.call("ctx_index", path="keys.txt", source=key)
    server.call("ctx_remember", content=text)
    user.cli("memory", "import", "-", stdin=f"## pattern\n- also {key}")
    user.cli("run", "--", "sh", "-c", f"cat app.log # {key}")
    user.claude("UserPromptSubmit", prompt=f"Always use {key} here.\n{text}")
    user.bash(f"deploy {key}; export GH_TOKEN={CORE}; git push https://me:{CORE}@example.com", noisy_log() + text)
    user.bash(f"deploy --token {CORE}", f"error: bad {key}", 1)
    user.claude(
        "PostToolUse",
        tool_name="mcp__x__y",
        tool_input={"password": CORE, "body": text},
        tool_response=noisy_log() + text,
    )
    user.claude("PreCompact")
    user.hook("posttooluse", f"{{{key}")
    server.search("masked")
    assert b"[masked]" in user.stored_bytes() and CORE[:12].lower().encode() not in user.stored_bytes().lower()


confinable = pytest.mark.skipif(context_mode.landlock_version() < 4, reason="needs Landlock")
WRITERS = {
    "shell": "echo x > '{}'",
    "python": "open('{}', 'w').write('x')",
    "javascript": "require('fs').writeFileSync('{}', 'x')",
}
CALLERS = {
    "shell": "exec 3<>/dev/tcp/127.0.0.1/{}",
    "python": "import socket; socket.create_connection(('127.0.0.1', {}))",
    "javascript": "require('net').connect({}, '127.0.0.1', () => process.exit())",
}


@confinable
@pytest.mark.parametrize("level", ["workspace", "offline"])
@pytest.mark.parametrize("language", WRITERS)
def test_confinement(language, level, user):
    if language == "javascript" and not user.has("node"):
        pytest.skip("node is not installed")
    (listed := user.folder / "listed").mkdir()
    (user.project / "link").symlink_to(user.home)
    server = user.serve(CONTEXT_MODE_SANDBOX=level, CONTEXT_MODE_SANDBOX_PATHS=str(listed))
    for folder, allowed in (user.project, True), (listed, True), (user.home, False), (user.project / "link", False):
        server.call("ctx_execute", language=language, code=WRITERS[language].format(folder / "x"), error=not allowed)
        assert (folder / "x").exists() == allowed
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = CALLERS[language].format(listener.getsockname()[1])
        server.call("ctx_execute", language=language, code=code, error=level == "offline")
    assert 'source="out-1"' in server.shell("seq 9000")  # the server itself stays free


@confinable
def test_a_normal_test_run_works_confined(user):
    user.write("test_it.py", "def test_it(tmp_path):\n    (tmp_path / 'a').write_text('a')\n")
    user.make_repository()
    server = user.serve(CONTEXT_MODE_SANDBOX="offline")
    assert "1 passed" in server.shell(f"{sys.executable} -m pytest > /dev/stdout 2> /dev/null && git add . && mktemp")
    assert "sandbox = offline" in server.call("ctx_doctor")


def test_it_refuses_to_run_where_confinement_cannot_be_had(user):
    no_landlock = user.command[-1].replace("sys.exit(", "context_mode.landlock_version = int; sys.exit(")
    server = user.serve(command=[*user.command[:-1], no_landlock, "serve"], CONTEXT_MODE_SANDBOX="workspace")
    assert "needs Landlock" in server.shell("touch ran", error=True) and not (user.project / "ran").exists()
    assert not list(user.temp.iterdir())
