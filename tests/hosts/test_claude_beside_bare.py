"""One conversation in the real Claude Code's terminal, run twice: with the host's summary, and with our compaction.

Each feature of the host gets a marker. All that the host restores in its first request after a compaction must be
in ours, and no more often.
"""

import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from api_rules import check_request
from claude_terminal import Terminal
from compactions import OPENING, add_hook, work
from real_hosts import Claude, merge_json
from scripted_model import ScriptedModel, Step, text_of
from support import User, eventually

pytestmark = pytest.mark.needs("claude")
CONNECTING_SECONDS = 5  # the host sends a first request without the servers that have not connected by then
MARKERS = r"MARK[A-Z]+|Primary working directory|You are powered by|Plan mode is active|ExitWorktree\n"
# A server whose instructions and whose one tool each have a marker.
SERVER = """
import json, sys
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "instructions": "MARKSERVER",
                   "serverInfo": {"name": "other", "version": "1"}},
    "tools/list": {"tools": [{"name": "MARKTOOL", "inputSchema": {"type": "object"}}]},
}
for request in map(json.loads, sys.stdin):
    known = request["method"] in results
    reply = {"result": results[request["method"]]} if known else {"error": {"code": -32601, "message": "no"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def long_text(name, size):
    """A text with a marker at its start, in its middle and at its end."""
    half = "Follow this step with care.\n" * (size // 56)
    return f"MARK{name}START\n{half}MARK{name}MIDDLE\n{half}MARK{name}END\n"


def furnish(user, claude):
    user.make_repository()
    user.write("CLAUDE.md", "MARKROOT")
    user.write("sub/CLAUDE.md", "MARKNESTED")
    user.write("sub/a.py", "rate = 1\n")
    user.write(".claude/rules/python.md", "---\npaths: ['**/*.py']\n---\nMARKRULE")
    user.write(".claude/skills/port/SKILL.md", f"---\ndescription: MARKLISTED\n---\n{long_text('SKILL', 11_000)}")
    user.write(".claude/commands/start.md", f"---\ndescription: Starts\n---\n{long_text('COMMAND', 11_000)}")
    user.write(".claude/output-styles/terse.md", "---\nname: terse\n---\nMARKSTYLE")
    user.write(".claude/agents/slow.md", "---\nname: slow\ndescription: MARKAGENTTYPE\n---\nThe slow agent.")
    user.write(".claude/agents/busy.md", "---\nname: busy\ndescription: Works\n---\nThe busy agent.")
    server = {"command": sys.executable, "args": [str(user.write("server.py", SERVER))]}
    merge_json(user.home / ".claude.json", mcpServers={"other": server})
    merge_json(claude.settings, outputStyle="terse")
    claude.permit(allow=["Bash", "Agent", "Skill", "Monitor", "EnterPlanMode"], disableAutoMode="disable")
    add_hook(claude, "SessionStart", "echo MARKSTARTHOOK")


class Conversation:
    """`after` has the first request after each compaction, by how that came about."""

    def __init__(self, folder, has_us):
        self.user, self.model, self.after, self.names = User(folder), ScriptedModel(), {}, {}
        self.claude = Claude(self.user, self.model)
        furnish(self.user, self.claude)
        if has_us:
            self.user.cli("install", "claude")
        over = threading.Event()
        self.model.other_agents["The slow agent."] = [lambda _: over.wait() and Step()]
        try:
            with Terminal(self.claude) as terminal:
                time.sleep(CONNECTING_SECONDS)
                self.first_day(terminal)
            self.claude.mode = "plan"
            with Terminal(self.claude, "--continue", name="again") as terminal:
                time.sleep(CONNECTING_SECONDS)
                self.second_day(terminal)
        finally:
            over.set()
            self.model.close()

    def noting(self, name, step):
        """A step that keeps the request which it answers."""
        return lambda request: self.after.setdefault(name, request) and step

    def filling(self, name):
        *steps, onward = work(self.claude, name.replace(" ", "-"), self.claude.full_context)
        return [*steps, self.noting(name, onward)]

    def write_plan(self, request):
        text = text_of(request["messages"])
        patterns = {"agent": r"agentId: (\w+)", "monitor": r"\(task (\w+)", "shell": r"with ID: (\w+)"}
        patterns["plan"] = r"(/\S+/plans/\S+\.md)"
        self.names = {kind: re.search(pattern, text)[1] for kind, pattern in patterns.items()}
        return Step("Write", {"file_path": self.names["plan"], "content": long_text("PLAN", 20_000)})

    def wait_for_subagent(self, _):
        eventually(lambda: not self.model.other_agents["The busy agent."])
        return self.claude.shell("sleep 1")

    def first_day(self, terminal):
        read = Step("Read", {"file_path": str(self.user.project / "sub/a.py")})
        terminal.ask(
            "/start",
            Step("Skill", {"skill": "port"}),
            read,
            Step("Agent", {"description": "Wait", "prompt": "Wait", "subagent_type": "slow"}),
            Step("Monitor", {"description": "Watch", "command": "sleep 301", "timeout_ms": 300_000}),
            Step("Bash", {"command": "sleep 302", "run_in_background": True}),
            Step("EnterPlanMode"),
            self.write_plan,
            *self.filling("mid-turn"),
            *self.filling("second"),
            *work(self.claude, "more", 100),
        )
        terminal.compact()
        self.model.other_agents["The busy agent."] = [Step("Skill", {"skill": "port"}), read, *self.filling("subagent")]
        start = Step("Agent", {"description": "Look", "prompt": "Look", "subagent_type": "busy"})
        terminal.ask("Go on", self.noting("/compact", start), self.wait_for_subagent, *work(self.claude, "last", 100))
        terminal.compact()

    def second_day(self, terminal):
        terminal.ask("Good morning", self.noting("resume", self.claude.shell("echo up")), *self.filling("after resume"))

    def markers(self, name):
        """How often each marker stands in a request. Ids and paths rightly come up in several places, so count once."""
        text = text_of(self.after[name]["messages"])
        return Counter(re.findall(MARKERS, text) + [kind for kind, value in self.names.items() if value in text])


@pytest.fixture(scope="module")
def conversations(tmp_path_factory):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(Conversation, [tmp_path_factory.mktemp("user") for _ in range(2)], [False, True]))


def test_all_that_the_host_restores_is_in_our_first_request_once(conversations):
    bare, ours = conversations
    assert list(ours.after) == ["mid-turn", "second", "/compact", "subagent", "resume", "after resume"]
    assert len(bare.markers("mid-turn")) >= 25
    wrong = {}
    for name, request in ours.after.items():
        assert OPENING in text_of(request)
        assert OPENING not in text_of(bare.after[name])
        found = ours.markers(name)
        for marker, count in bare.markers(name).items():
            if not 1 <= found.get(marker, 0) <= count:
                wrong[name, marker] = found.get(marker, 0)
    assert wrong == {}

    for request in ours.model.requests:
        check_request(request)
        assert text_of(request["messages"]).count("MARKLISTED") <= 1
    assert not [request for request in ours.model.side_requests if "<summary>" in text_of(request["messages"][-1:])]
    assert "Running in the background" not in text_of(ours.after["after resume"])
    assert ours.user.errors() == ""
