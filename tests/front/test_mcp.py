"""The protocol, in all five revisions."""

import json
import os
import sys

import pytest
import stress
from support import COMMAND, ROOT, TOOLS, eventually, handle, is_alive, noisy_log

META = "io.modelcontextprotocol/"
MODERN = {"_meta": {META + "protocolVersion": "2026-07-28", META + "clientCapabilities": {}}}
LEGACY = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]
ECHO = {"name": "ctx_execute", "arguments": {"language": "shell", "code": "echo hi"}}


@pytest.mark.parametrize("line", ["2.x", pytest.param("1.x", marks=pytest.mark.needs("mcp1"))])
def test_the_official_sdk(line, user):
    python = TOOLS / "mcp1/bin/python" if line == "1.x" else sys.executable
    done = user.run([python, ROOT / "tests/helpers/sdk_client.py", *COMMAND, "serve"])
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["sdk"][0] == line[0] and len(seen["tools"]) == 14 and seen["prompt"].startswith("Call ctx_bootstrap")
    assert seen["replies"][0].startswith("exit 0 · 9,000 lines") and seen["replies"][1].endswith("77: 77")


@pytest.mark.parametrize("version", [*LEGACY, "2026-07-28", "1999-01-01"])
def test_the_handshake(version, server):
    result = server.initialize(version)
    assert result["protocolVersion"] == (version if version in LEGACY else "2025-11-25")
    assert result["capabilities"] == {"tools": {}, "prompts": {}} and result["serverInfo"]["name"] == "context-mode"
    assert server.request("ping")["result"] == {}
    assert server.request("tools/call", ECHO)["result"] == {"content": [{"type": "text", "text": "exit 0\nhi"}]}
    assert server.request("resources/list")["result"] == {"resources": []}


def test_the_modern_revision(server):
    called = server.request("tools/call", ECHO | MODERN)["result"]
    assert called["resultType"] == "complete" and called["_meta"][META + "serverInfo"]["name"] == "context-mode"
    for method in "server/discover", "tools/list", "prompts/list", "resources/templates/list":
        result = server.request(method, MODERN)["result"]
        assert result["cacheScope"] == "private" and result["ttlMs"] > 0
    assert server.request("server/discover", MODERN)["result"]["supportedVersions"] == ["2026-07-28", *LEGACY[::-1]]
    assert server.request("ping", MODERN)["error"]["code"] == -32601
    assert server.request("tools/list", {"_meta": {META + "protocolVersion": "2026-07-28"}})["error"]["code"] == -32602
    error = server.request("tools/list", {"_meta": MODERN["_meta"] | {META + "protocolVersion": "2099"}})["error"]
    assert error["code"] == -32022 and error["data"]["requested"] == "2099"
    key = server.start("subscriptions/listen", MODERN)
    assert server.receive()["params"] == {"notifications": {}, "_meta": {META + "subscriptionId": key}}


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (b"{nope", -32700),
        (b"\xff\xfe", -32700),
        pytest.param(b"[" * 200_000, -32700, id="deep"),
        pytest.param(b"x" * 65_000_000, -32600, id="huge"),
        (b"[]", -32600),
        (b'[{"jsonrpc":"2.0","id":1,"method":"ping"}]', -32600),
        (b'{"jsonrpc":"2.0","id":true,"method":"ping"}', -32600),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600),
        (b'{"jsonrpc":"2.0","id":0,"method":"nope"}', -32601),
        (b'{"jsonrpc":"2.0","id":0,"method":"tools/call","params":{"name":"nope"}}', -32602),
        (b'{"jsonrpc":"2.0","id":0,"method":"tools/list","params":{"cursor":"x"}}', -32602),
        (b'{"jsonrpc":"2.0","id":0,"method":"prompts/get","params":[]}', -32602),
    ],
)
def test_errors(line, code, server):
    server.send(line)
    reply = server.receive()
    assert reply["error"]["code"] == code and reply.get("id", "absent") == (0 if b'"id":0' in line else "absent")
    assert server.request("ping")["result"] == {}


def test_notifications_and_stray_responses_get_no_answer(server):
    for message in {"method": "nope"}, {"id": 5, "result": {}}, {"method": "notifications/cancelled", "params": 3}:
        server.send({"jsonrpc": "2.0", **message})
    server.send({"jsonrpc": "2.0", "id": "1", "method": "ping"})
    assert server.receive() == {"jsonrpc": "2.0", "id": "1", "result": {}}


def test_batches_in_the_one_revision_that_has_them(server):
    server.initialize("2025-03-26")
    messages = [{"id": 8, "method": "tools/call", "params": ECHO}, {"method": "x"}, {"id": 9, "method": "ping"}]
    server.send([{"jsonrpc": "2.0", **message} for message in messages])
    assert [reply["id"] for reply in server.receive()] == [8, 9]


@pytest.mark.slow
def test_calls_run_side_by_side_with_progress(server):
    waiting = {"language": "shell", "code": "until [ -e done ]; do sleep 0.05; done"}
    key = server.start("tools/call", {"name": "ctx_execute", "arguments": waiting, "_meta": {"progressToken": "p"}})
    first, second = server.receive()["params"], server.receive()["params"]
    assert first["progressToken"] == "p" and first["progress"] < second["progress"]
    assert server.request("ping")["result"] == {}
    server.shell("touch done")
    assert server.text(key) == "exit 0 (no output)"


@pytest.mark.parametrize("ending", stress.ENDINGS)
def test_nothing_is_left_behind(ending, user, server):
    stress.end_a_run(user, server, ending)
    if ending == "cancel":
        server.request("ping")
        assert not server.unclaimed
    elif ending != "timeout":
        assert server.process.wait(30) == 0


def test_it_ends_with_its_parent_though_its_input_stays_open(user):
    parent = user.serve(command=["sh", "-c", '"$@"; :', "sh", *COMMAND, "serve"])
    parent.start_call("ctx_execute", language="shell", code="echo $PPID > server; " + stress.FAMILY)
    pids = [*stress.started_family(user), (user.project / "server").read_text().strip()]
    parent.process.kill()
    stress.assert_nothing_is_left(user, pids)


def test_one_piped_line_gets_its_answer(user):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": ECHO}
    assert "exit 0\\nhi" in user.cli(stdin=json.dumps(request))


def test_the_fixed_text_is_small_and_stable(user):
    def fixed_text():
        server = user.serve()
        parts = [server.initialize()["instructions"], server.request("tools/list")["result"]]
        return json.dumps(parts, separators=(",", ":"), ensure_ascii=False)

    first = fixed_text()
    assert len((first + user.started("startup")).encode()) <= 8000
    assert first == fixed_text() and "additionalProperties" not in first and '"const"' not in first
    assert len(user.serve(CONTEXT_MODE_DISABLE="memory").request("tools/list")["result"]["tools"]) == 11


def test_a_server_started_outside_the_project(user):
    assert "The host named no project" in user.serve(cwd=user.home).shell("pwd")
    assert user.serve(cwd=user.home, CLAUDE_PROJECT_DIR=str(user.project)).shell("pwd") == f"exit 0\n{user.project}"
    server = user.serve("--project", "${workspaceFolder}", cwd=user.home)
    server.initialize(roots={})
    server.send({"jsonrpc": "2.0", "id": server.receive()["id"], "result": {"roots": [{"uri": user.project.as_uri()}]}})
    assert server.shell("pwd") == f"exit 0\n{user.project}"


@pytest.mark.needs("filesystem")
class TestWrap:
    @pytest.fixture
    def wrapped(self, user):
        program = TOOLS / "filesystem/node_modules/.bin/mcp-server-filesystem"
        inner = ["sh", "-c", 'echo $$ > inner; exec "$@"', "sh", program, user.project]
        client = user.serve(command=[*COMMAND, "wrap", "--", *inner])
        client.initialize()
        return client

    def test_a_log_is_digested_and_the_rest_passes(self, user, wrapped, server):

        log, source = noisy_log(5600), "".join(f"def f{n}():\n    return {n}\n" for n in range(900))
        tools = wrapped.request("tools/list")["result"]["tools"]
        assert len(tools) > 5 and not any("outputSchema" in tool for tool in tools)
        wrapped.call("write_file", path=str(user.project / "a.py"), content=source)
        assert wrapped.call("read_text_file", path=str(user.project / "a.py")) == source
        assert user.write("app.log", log).stat().st_size > 300_000
        result = wrapped.wait(wrapped.start_call("read_text_file", path=str(user.project / "app.log")))["result"]
        assert list(result) == ["content"] and len(json.dumps(result)) < 2500 and "order 7731" in json.dumps(result)
        assert server.read_all(handle(result["content"][0]["text"])) + "\n" == log

    @pytest.mark.parametrize("side", ["client", "server", "signal"])
    def test_either_sides_exit_ends_the_other(self, side, user, wrapped):
        inner = int((user.project / "inner").read_text())
        {
            "client": wrapped.process.stdin.close,
            "server": lambda: os.kill(inner, 9),
            "signal": wrapped.process.terminate,
        }[side]()
        assert wrapped.process.wait(30) == (137 if side == "server" else 0)
        eventually(lambda: not is_alive(inner))


STUBBORN_SERVER = """
import json, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: open("steps", "a").write("term "))
for line in sys.stdin:
    content = [{"type": "resource", "resource": {"uri": "log://a", "text": open("app.log").read()}}]
    print(json.dumps({"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": {"content": content}}), flush=True)
open("steps", "a").write("closed ")
time.sleep(60)
"""


def test_wrap_shrinks_a_resource_and_ends_its_server_by_steps(user):
    user.write("app.log", noisy_log())
    wrapped = user.serve(command=[*user.command, "wrap", "--", user.command[0], "-c", STUBBORN_SERVER])
    reply = wrapped.call("logs")
    assert "order 7731" in reply and len(reply) < 4000
    wrapped.close()
    assert (user.project / "steps").read_text() == "closed term "
