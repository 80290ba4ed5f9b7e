"""A throwaway user, and the product's real entry points: shared by the tests and the benchmarks."""

import itertools
import json
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULE = ROOT / "context_mode.py"
TOOLS = Path(os.environ.get("CONTEXT_MODE_TEST_TOOLS", ROOT / "no-tools"))
# Importing the module uses its cached bytecode, as the installed launcher does.
START = f"import sys; sys.path.append({str(ROOT)!r}); import context_mode; sys.exit(context_mode.main())"
COMMAND = [sys.executable, "-I", "-S", "-c", START]
PATIENCE = 120  # seconds
UNTHROTTLED = {"CONTEXT_MODE_SEARCH_MAX_RESULTS_AFTER": "1000000", "CONTEXT_MODE_SEARCH_BLOCK_AFTER": "1000000"}


def tool_folder(name):
    """Where `.ci/install-tools` puts the programs of this tool."""
    return TOOLS / name / ("bin" if name == "node" else "node_modules/.bin")


def eventually(condition, seconds=30):
    """Waits until `condition` gives a true value, and returns that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")  # a zombie has ended


def handle(reply):
    """The label of the stored text that a reply names, such as "out-1"."""
    return re.search(r'source="([^"]+)"', reply)[1]


def addressed_calls(recap):
    """Each shell command that a recap has a line for, with its lines in the archive."""
    return dict(re.findall(r"(?m)^- `(.+)`(?: → .+)? \[(\d+-\d+)\]$", recap))


def noisy_log(lines=3000, failure="ERROR payment failed for order 7731"):
    """A log of like lines, with `failure` in the middle."""
    rows = [f"2026-01-05 10:{n // 60 % 60:02}:{n % 60:02} INFO served request {n} in {n % 97} ms" for n in range(lines)]
    rows[lines // 2] = f"2026-01-05 10:25:00 {failure}"
    return "\n".join(rows) + "\n"


class User:
    """An empty home and a project. Nothing of the real environment comes along but the way to programs."""

    def __init__(self, folder, home="home"):
        self.folder = Path(folder).resolve()
        self.home, self.project, self.temp = (self.folder / name for name in (home, "project", "temp"))
        for path in self.home, self.project, self.temp:
            path.mkdir(parents=True, exist_ok=True)
        self.data = self.home / ".context-mode"
        path = [tool_folder("node"), Path(sys.executable).parent, os.environ["PATH"]]
        self.env = {"HOME": str(self.home), "PATH": os.pathsep.join(map(str, path)), "TMPDIR": str(self.temp)}
        self.env |= {"USERPROFILE": str(self.home), "LANG": "C.UTF-8"}
        self.env |= {name: os.environ[name] for name in ("SYSTEMROOT", "PATHEXT", "COMSPEC") if name in os.environ}
        self.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))
        self.command = COMMAND
        self.clients = []
        self.calls = itertools.count()

    def close(self):
        """Ends the servers. One sees the end of its input at once, but looks for a signal only now and then."""
        for client in self.clients:
            client.close_input()
        for client in self.clients:
            client.close()

    def write(self, name, content):
        """Writes text, bytes or JSON to a file in the project, and gives its path."""
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content) if isinstance(content, (dict, list)) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def run(self, argv, stdin="", cwd=None, **env):
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        options = {"cwd": cwd or self.project, "env": self.env | env, "timeout": PATIENCE * 3}
        done = subprocess.run([str(word) for word in argv], input=data, capture_output=True, **options)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode(errors="replace")
        return done

    def cli(self, *arguments, code=0, **options):
        """All that a command of the product prints. It must exit with `code`."""
        done = self.run([*self.command, *arguments], **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def git(self, *arguments, cwd=None):
        done = self.run(["git", "-c", "user.name=u", "-c", "user.email=u@example.com", *arguments], cwd=cwd)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def make_repository(self, cwd=None):
        self.git("init", "-q", "-b", "main", cwd=cwd)
        self.git("commit", "-q", "--allow-empty", "-m", "First commit", cwd=cwd)

    def hook(self, event, payload, host="claude", **options):
        """The hook's answer: JSON where it is that, or else text."""
        stdin = payload if isinstance(payload, (bytes, str)) else json.dumps(payload)
        done = self.run([*self.command, "hook", host, event], stdin, **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if done.stdout.startswith("{") else done.stdout

    def claude(self, event, session="s1", **fields):
        """One of Claude Code's events; gives the `hookSpecificOutput`."""
        payload = {"session_id": session, "cwd": str(self.project), "hook_event_name": event, **fields}
        if "tool_name" in fields:
            payload.setdefault("tool_use_id", f"toolu_{next(self.calls)}")
        answer = self.hook(event.lower(), payload)
        return answer.get("hookSpecificOutput", {}) if isinstance(answer, dict) else {}

    def bash(self, command, output="", code=0, **fields):
        """Tells the hook that Claude Code has run a command. The answer is empty if the output is left as it is."""
        fields |= {"tool_name": "Bash", "tool_input": {"command": command}}
        if code:
            return self.claude("PostToolUseFailure", error=f"Exit code {code}\n{output}", **fields)
        return self.claude("PostToolUse", tool_response={"stdout": output, "stderr": ""}, **fields)

    def started(self, source, session="s1"):
        """What the agent is told when a session starts."""
        return self.claude("SessionStart", session, source=source).get("additionalContext", "")

    def serve(self, *arguments, command=None, cwd=None, **env):
        """Starts an MCP server, the product's unless `command` names another, and gives its client."""
        argv = [*(command or [*self.command, "serve"]), *arguments]
        self.clients.append(Client(argv, cwd or self.project, self.env | env))
        return self.clients[-1]

    def errors(self):
        log = self.data / "errors.log"
        return log.read_text() if log.exists() else ""

    def stored_bytes(self):
        """The content of every file in the data folder."""
        return b"".join(path.read_bytes() for path in self.data.rglob("*") if path.is_file())

    def has(self, program):
        return shutil.which(program, path=self.env["PATH"])


class Client:
    """A plain MCP client on stdio, which can also send what no SDK would."""

    def __init__(self, argv, cwd, env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([str(word) for word in argv], cwd=cwd, env=env, **pipes)
        self.ids, self.patience = itertools.count(1), PATIENCE
        self.inbox, self.unclaimed = queue.Queue(), []
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.inbox.put(line)
        self.inbox.put(None)

    def send(self, message):
        self.process.stdin.write((message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n")
        self.process.stdin.flush()

    def receive(self):
        line = self.inbox.get(timeout=self.patience)
        if line is None or not line.endswith(b"\n"):
            raise EOFError("the server ended")
        return json.loads(line.decode())

    def start(self, method, params=None):
        """Sends a request, and gives the key to wait for."""
        key = next(self.ids)
        self.send({"jsonrpc": "2.0", "id": key, "method": method, "params": params or {}})
        return key

    def wait(self, key):
        """The response to one request. Other messages gather in `unclaimed`."""
        while not (found := [item for item in self.unclaimed if item.get("id") == key]):
            self.unclaimed.append(self.receive())
        self.unclaimed.remove(found[0])
        return found[0]

    def request(self, method, params=None):
        return self.wait(self.start(method, params))

    def initialize(self, version="2025-11-25", name="test", **capabilities):
        about = {"protocolVersion": version, "capabilities": capabilities, "clientInfo": {"name": name, "version": "1"}}
        result = self.request("initialize", about)["result"]
        self.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return result

    def start_call(self, tool, **arguments):
        return self.start("tools/call", {"name": tool, "arguments": arguments})

    def text(self, key, error=False):
        """The text of a tool's reply. It must be flagged as an error or not, as `error` says; None allows both."""
        reply = self.wait(key)
        assert "result" in reply, reply
        text = reply["result"]["content"][0]["text"]
        assert error is None or reply["result"].get("isError", False) == error, text
        return text

    def call(self, tool, error=False, **arguments):
        return self.text(self.start_call(tool, **arguments), error)

    def shell(self, code, **arguments):
        return self.call("ctx_execute", language="shell", code=code, **arguments)

    def search(self, query, **arguments):
        return self.call("ctx_search", queries=[query], **arguments)

    def read_all(self, source):
        """The stored text, put together from ctx_read's pages by following what each says."""
        lines, more = {}, {}
        while more is not None:
            page = self.call("ctx_read", source=source, **more).split("\n")[1:]
            onward = re.fullmatch(r'… go on with lines="(.+)"(?: offset=(\d+))?', page[-1])
            more = onward and {"lines": onward[1], "offset": onward[2]}
            for row in page[:-1] if onward else page:
                number, _, text = row.partition(": ")
                lines[int(number)] = lines.get(int(number), "") + text
        assert list(lines) == list(range(1, len(lines) + 1))
        return "\n".join(lines.values())

    def memory(self, field="VmHWM"):
        """The server's memory in bytes; its peak, by default."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024

    def close_input(self):
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def close(self):
        """Ends the server by a signal, and waits for it."""
        if self.process.poll() is None:
            self.process.terminate()
        self.process.wait(PATIENCE)
        self.close_input()
