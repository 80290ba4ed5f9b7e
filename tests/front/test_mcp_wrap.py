"""`wrap` stands in front of another MCP server, shrinks its large results, and ends with it."""

import json
import os
import shlex
import sys

import pytest
from support import COMMAND, TOOLS, eventually, handle, is_alive, noisy_log


@pytest.fixture
def wrapped(user):
    """The real filesystem server behind `wrap`. Its process id is in the file `inner`."""
    program = TOOLS / "filesystem/node_modules/.bin/mcp-server-filesystem"
    inner = ["sh", "-c", 'echo $$ > inner; exec "$@"', "sh", program, user.project]
    client = user.serve(command=[*COMMAND, "wrap", "--", *inner])
    client.initialize()
    return client


@pytest.mark.needs("filesystem")
def test_the_tools_are_listed_without_output_schemas(wrapped):
    tools = wrapped.request("tools/list")["result"]["tools"]
    assert len(tools) > 5
    assert [tool["name"] for tool in tools if "outputSchema" in tool] == []


@pytest.mark.needs("filesystem")
def test_source_passes_whole_both_ways(user, wrapped):
    source = "".join(f"def f{n}():\n    return {n}\n" for n in range(900))
    wrapped.call("write_file", path=str(user.project / "a.py"), content=source)
    assert wrapped.call("read_text_file", path=str(user.project / "a.py")) == source


@pytest.mark.needs("filesystem")
def test_a_log_is_digested_and_stored(user, wrapped, server):
    log = noisy_log(5600)
    path = user.write("app.log", log)
    assert path.stat().st_size > 300_000
    wrapped.request("tools/list")
    result = wrapped.wait(wrapped.start_call("read_text_file", path=str(path)))["result"]
    assert list(result) == ["content"]
    assert len(json.dumps(result)) < 2500
    assert "order 7731" in json.dumps(result)
    assert server.read_all(handle(result["content"][0]["text"])) + "\n" == log


@pytest.mark.needs("filesystem")
@pytest.mark.parametrize("side", ["client", "server", "signal"])
def test_either_sides_exit_ends_the_other(side, user, wrapped):
    inner = int((user.project / "inner").read_text())
    endings = {
        "client": wrapped.process.stdin.close,
        "server": lambda: os.kill(inner, 9),
        "signal": wrapped.process.terminate,
    }
    endings[side]()
    assert wrapped.process.wait(30) == (137 if side == "server" else 0)
    eventually(lambda: not is_alive(inner))


# Answers each call with app.log as a resource. It notes the end of its input and SIGTERM in `steps`, and outlives both.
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
    assert "order 7731" in reply
    assert len(reply) < 4000
    wrapped.close()
    assert (user.project / "steps").read_text() == "closed term "


@pytest.mark.slow
def test_a_servers_last_reply_reaches_a_client_that_is_slow_to_take_it(user):
    server = [sys.executable, "-c", "print('x' * 1_000_000)"]  # more than a pipe holds
    wrap = shlex.join([*user.command, "wrap", "--", *server])
    assert int(user.run(["sh", "-c", f"{wrap} | (sleep 5; wc -c)"], stdin="").stdout) == 1_000_001
