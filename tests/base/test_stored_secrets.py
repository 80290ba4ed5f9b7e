"""Secrets are masked before they are stored, on every route. Every key here is made up."""

import pytest
from support import handle, noisy_log

pytest_plugins = ["shared_server"]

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
MIXED = "\n".join(SECRETS + ORDINARY)


@pytest.fixture
def stored_lines(shared_server):
    shared_server.call("ctx_index", content=MIXED, source="all")
    return shared_server.read_all("all").split("\n")


def test_each_form_of_secret_is_masked(stored_lines):
    assert [line for line in stored_lines if CORE[:12] in line] == []


def test_ordinary_text_is_stored_as_it_is(stored_lines):
    assert stored_lines[-len(ORDINARY) :] == ORDINARY


def test_masking_keeps_the_number_of_lines(stored_lines):
    assert len(stored_lines) == len(MIXED.split("\n"))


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
    assert b"[masked]" in user.stored_bytes()
    assert CORE[:12].lower().encode() not in user.stored_bytes().lower()
