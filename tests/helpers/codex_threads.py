"""The real Codex through its app server, which is how an editor goes back in a thread, or forks it."""

from support import tool_folder


class CodexThreads:
    """`host` is a `Codex` that has been set up."""

    def __init__(self, host):
        self.host = host
        program = tool_folder("codex") / "codex"
        self.client = host.user.serve(command=[program, "--dangerously-bypass-hook-trust", "app-server"], **host.env)
        self.ask("initialize", clientInfo={"name": "test", "version": "1"}, capabilities={"experimentalApi": True})
        self.client.send({"method": "initialized"})

    def ask(self, method, **params):
        reply = self.client.request(method, params)
        assert "result" in reply, reply
        return reply["result"]

    def start(self):
        """Starts a thread, and gives its id."""
        options = {"cwd": str(self.host.user.project), "approvalPolicy": "never", "sandbox": "danger-full-access"}
        return self.ask("thread/start", **options)["thread"]["id"]

    def turn(self, thread, prompt, *steps):
        """Runs one turn to its end, and gives its id."""
        self.host.model.script[:] = steps
        turn = self.ask("turn/start", threadId=thread, input=[{"type": "text", "text": prompt}])["turn"]["id"]
        while self.client.receive().get("method") != "turn/completed":
            continue
        return turn

    def go_back(self, thread, turn):
        """Takes back this turn, and all after it."""
        self.ask("thread/revert", threadId=thread, beforeTurnId=turn)

    def fork(self, thread):
        return self.ask("thread/fork", threadId=thread)["thread"]["id"]
