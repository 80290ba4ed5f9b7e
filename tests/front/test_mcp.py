"""The protocol, in all five revisions."""

import json
import sys

import pytest
from support import COMMAND, ROOT, TOOLS

pytest_plugins = ["shared_server"]

META = "io.modelcontextprotocol/"
MODERN = {"_meta": {META + "protocolVersion": "2026-07-28", META + "clientCapabilities": {}}}
LEGACY = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]
ECHO = {"name": "ctx_execute", "arguments": {"language": "shell", "code": "echo hi"}}


@pytest.mark.parametrize("line", ["2.x", pytest.param("1.x", marks=pytest.mark.needs("mcp1"))])
def test_the_official_sdk_can_use_the_server(line, user):
    python = TOOLS / "mcp1/bin/python" if line == "1.x" else sys.executable
    done = user.run([python, ROOT / "tests/helpers/sdk_client.py", *COMMAND, "serve"])
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["sdk"][0] == line[0]
    assert len(seen["tools"]) == 14
    assert seen["prompt"].startswith("Call ctx_bootstrap")
    assert seen["replies"][0].startswith("exit 0 · 9,000 lines")
    assert seen["replies"][1].endswith("77: 77")


@pytest.mark.parametrize("version", [*LEGACY, "2026-07-28", "1999-01-01"], scope="class")
class TestAfterAHandshake:
    @pytest.fixture(scope="class")
    @staticmethod
    def client(version, module_user):
        return module_user.serve()

    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def handshake(version, client):
        return client.initialize(version)

    def test_the_version_is_the_clients_or_else_the_last_with_a_handshake(self, version, handshake):
        assert handshake["protocolVersion"] == (version if version in LEGACY else "2025-11-25")

    def test_the_server_has_said_what_it_is(self, handshake):
        assert handshake["capabilities"] == {"tools": {}, "prompts": {}}
        assert handshake["serverInfo"]["name"] == "context-mode"

    def test_a_ping_is_answered(self, client):
        assert client.request("ping")["result"] == {}

    def test_a_tool_gives_plain_content(self, client):
        assert client.request("tools/call", ECHO)["result"] == {"content": [{"type": "text", "text": "exit 0\nhi"}]}

    def test_there_are_no_resources(self, client):
        assert client.request("resources/list")["result"] == {"resources": []}


class TestTheModernRevision:
    def test_a_result_is_complete_and_names_the_server(self, shared_server):
        result = shared_server.request("tools/call", ECHO | MODERN)["result"]
        assert result["resultType"] == "complete"
        assert result["_meta"][META + "serverInfo"]["name"] == "context-mode"

    @pytest.mark.parametrize("method", ["server/discover", "tools/list", "prompts/list", "resources/templates/list"])
    def test_a_list_may_be_cached_privately(self, method, shared_server):
        result = shared_server.request(method, MODERN)["result"]
        assert result["cacheScope"] == "private"
        assert result["ttlMs"] > 0

    def test_discovery_lists_the_versions_newest_first(self, shared_server):
        result = shared_server.request("server/discover", MODERN)["result"]
        assert result["supportedVersions"] == ["2026-07-28", *LEGACY[::-1]]

    def test_there_is_no_ping(self, shared_server):
        assert shared_server.request("ping", MODERN)["error"]["code"] == -32601

    def test_a_request_needs_the_clients_capabilities(self, shared_server):
        reply = shared_server.request("tools/list", {"_meta": {META + "protocolVersion": "2026-07-28"}})
        assert reply["error"]["code"] == -32602

    def test_an_unknown_version_is_refused_by_name(self, shared_server):
        reply = shared_server.request("tools/list", {"_meta": MODERN["_meta"] | {META + "protocolVersion": "2099"}})
        assert reply["error"]["code"] == -32022
        assert reply["error"]["data"]["requested"] == "2099"

    def test_a_subscription_is_acknowledged(self, shared_server):
        key = shared_server.start("subscriptions/listen", MODERN)
        assert shared_server.receive()["params"] == {"notifications": {}, "_meta": {META + "subscriptionId": key}}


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
def test_a_bad_message_gets_its_error_and_the_server_goes_on(line, code, shared_server):
    shared_server.send(line)
    reply = shared_server.receive()
    assert reply["error"]["code"] == code
    assert reply.get("id", "absent") == (0 if b'"id":0' in line else "absent")
    assert shared_server.request("ping")["result"] == {}


def test_notifications_and_stray_responses_get_no_answer(shared_server):
    for message in {"method": "nope"}, {"id": 5, "result": {}}, {"method": "notifications/cancelled", "params": 3}:
        shared_server.send({"jsonrpc": "2.0", **message})
    shared_server.send({"jsonrpc": "2.0", "id": "1", "method": "ping"})
    assert shared_server.receive() == {"jsonrpc": "2.0", "id": "1", "result": {}}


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
    assert first["progressToken"] == "p"
    assert first["progress"] < second["progress"]
    assert server.request("ping")["result"] == {}
    server.shell("touch done")
    assert server.text(key) == "exit 0 (no output)"


def test_one_piped_line_gets_its_answer(user):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": ECHO}
    assert "exit 0\\nhi" in user.cli(stdin=json.dumps(request))
