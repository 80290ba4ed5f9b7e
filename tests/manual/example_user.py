"""A reader who follows a page of the manual, and the scenes that a page can ask for.

In a scene the test plays Claude Code and its model. All that is shown of the product comes from its real commands.
"""

import json
import os
import shlex
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import example_shop
from agents import Agent
from support import COMMAND, ROOT, User

import context_mode

# Only these are on PATH, so no host of this machine is found, and `doctor` sees the same languages everywhere.
PROGRAMS = ("bash", "sh", "cat", "dirname", "git", "grep", "head", "ls", "ps", "sed", "tail", "wc")
CLONED = ("context_mode.py", "install.sh", "tests/demo_suite.py")
FOLDER_CHARS = 140  # tracebacks and recaps hold paths, so the sizes on a page depend on their length
SHOWN_SITE = "localhost:8000"  # stands for the test's own site, whose port varies
YESTERDAY, TODAY = "7781eda5-52c1-4d0b-9a53-0c6e1f2b8d44", "c28ecc4b-8514-4d98-af53-cc3f84bf1189"
# It saves a page the time of an install. The product knows its own command by the launcher's name.
UNINSTALLED_COMMAND = f'#!/bin/sh\n# in place of {context_mode.LAUNCHER}\nexec {shlex.join(COMMAND)} "$@"\n'
TEST_COMMAND = "python3 -m unittest -v"
LONGEST_BASH_RESULT = 30_000  # Claude Code saves a longer one to a file, and shows the model a preview


class WebPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(example_shop.WEB_PAGE.encode())

    def log_message(self, *_):
        pass


class ExampleUser(User):
    """Starts in the project "shop", with `context-mode` on PATH and no host set up."""

    def __init__(self, folder):
        super().__init__(folder / ("x" * (FOLDER_CHARS - len(str(folder.resolve())))))
        self.programs, self.own_programs = self.folder / "bin", self.home / ".local/bin"
        self.programs.mkdir()
        for name in PROGRAMS:
            (self.programs / name).symlink_to(shutil.which(name))
        (self.programs / "python3").symlink_to(os.path.realpath(sys.executable))
        self.write(self.own_programs / "context-mode", UNINSTALLED_COMMAND).chmod(0o755)
        self.the_command_is_on_path()
        self.status, self.site, self.address = 0, None, SHOWN_SITE
        self.server, self.agent, self.recap = None, None, ""
        self.the_shop()
        for name, text in example_shop.FILES.items():
            self.write(name, text)
        self.make_repository()

    def close(self):
        super().close()
        if self.site:
            self.site.shutdown()
            self.site.server_close()

    # What a page can do.

    def type(self, command):
        """What a terminal shows. PATH and `$?` carry over from the command before."""
        path = self.temp / "path"
        start = f"""exec 2>&1; trap 'printf %s "$PATH" > "$TMPDIR/path"' EXIT; (exit {self.status})"""
        done = self.run(["bash", "-c", f"{start}\n{command.replace(SHOWN_SITE, self.address)}"])
        self.status, self.env["PATH"] = done.returncode, path.read_text()
        return done.stdout.replace(self.address, SHOWN_SITE)

    def call_tool(self, call):
        if not self.server:
            self.server = self.serve(**({"CLAUDE_CODE_SESSION_ID": self.agent.session} if self.agent else {}))
            self.server.initialize(name="claude-code")
        key = self.server.start("tools/call", json.loads(json.dumps(call).replace(SHOWN_SITE, self.address)))
        return self.server.text(key, error=None).replace(self.address, SHOWN_SITE)

    def save(self, path, text):
        self.write(path.replace("~", str(self.home)), text)

    def play(self, scene):
        return getattr(self, scene.replace(" ", "_"))()

    # Scenes that set the place.

    def the_shop(self):
        self.project = self.home / "shop"

    def the_clone(self):
        """Here the command is missing until the reader installs it."""
        self.project = self.home / "context-mode"
        (self.own_programs / "context-mode").unlink()
        self.env["PATH"] = str(self.programs)
        for name in CLONED:
            self.write(name, (ROOT / name).read_bytes()).chmod((ROOT / name).stat().st_mode)
        self.git("init", "-q")

    def back_in_the_clone(self):
        self.project = self.home / "context-mode"

    def the_command_is_on_path(self):
        self.env["PATH"] = f"{self.own_programs}{os.pathsep}{self.programs}"

    def installed_for_claude_code(self):
        self.cli("install", "claude")

    def the_hooks_are_removed(self):
        self.save("~/.claude/settings.json", {})

    def a_site_on_loopback(self):
        self.site = HTTPServer(("127.0.0.1", 0), WebPage)
        self.address = f"127.0.0.1:{self.site.server_port}"
        threading.Thread(target=self.site.serve_forever, args=(0.01,), daemon=True).start()

    def the_npm_package_is_installed(self):
        self.save("~/.claude.json", {"mcpServers": {"context-mode": {"command": "npx", "args": ["context-mode"]}}})

    def contexer_has_a_file(self):
        entry = {"type": "decision", "subtype": "constraint", "session_id": "a1", "timestamp": "2026-01-05T12:00:00Z"}
        entries = [entry | {"content": "Never log card numbers"}, entry | {"type": "task", "content": "Fix the total"}]
        self.save("~/.contexer/shop.json", {"entries": entries})

    # Scenes in Claude Code. One that a page shows gives what the agent, or the user, got.

    def _start_conversation(self, session):
        self.agent, self.server = Agent(self, session=session), None
        self.env["CLAUDE_ENV_FILE"] = str(self.folder / "shell-start")
        return self.agent.event("SessionStart", source="startup").get("additionalContext", "")

    def _run_in_bash(self, command):
        """As the host runs a command: after the lines that hooks have left for it, with a file as its output."""
        output = self.write(self.temp / "claude/tasks/b1.output", "")
        self.agent.event("PreToolUse", tool_name="Bash", tool_input={"command": command})
        script = f'. "$CLAUDE_ENV_FILE"; eval {shlex.quote(command)}'
        redirected = f"bash -c {shlex.quote(script)} >> {shlex.quote(str(output))} 2>&1"
        status = self.run(["sh", "-c", redirected], CLAUDE_CODE_SESSION_ID=self.agent.session).returncode
        if status == 0 and output.stat().st_size > LONGEST_BASH_RESULT:
            response = {"stdout": output.read_text()[:LONGEST_BASH_RESULT], "persistedOutputPath": str(output)}
            return self.agent.call("Bash", {"command": command}, response, lambda given: given["stdout"])
        if status == 0:
            return self.agent.bash(command, output.read_text())
        error = f"Exit code {status}\n{output.read_text()}"
        self.agent.event("PostToolUseFailure", tool_name="Bash", tool_input={"command": command}, error=error)
        self.agent.did("Bash", error, failed=True, command=command)
        return output.read_text()

    def a_conversation_starts(self):
        return self._start_conversation(YESTERDAY)

    def the_agent_runs_the_tests(self):
        self.a_conversation_starts()
        self.agent.prompt("Some prices come out a cent too low. Find out why.")
        return self._run_in_bash(TEST_COMMAND)

    def _fix_the_bug(self):
        self.agent.say("in_cents cuts 1998.99 down to 1998. Shall I round it, or use Decimal?")
        self.agent.prompt("Round it. And remember: always keep money in whole cents.")
        call = {"name": "ctx_remember", "arguments": {"content": "Always keep money in whole cents"}}
        self.agent.did("mcp__context-mode__ctx_remember", self.call_tool(call), **call["arguments"])
        self.write("prices.py", example_shop.PRICES.replace("int(price", "round(price"))
        self.agent.change("Edit", "prices.py", old_string="int(price", new_string="round(price")
        self._run_in_bash(TEST_COMMAND)
        self.agent.say("All 601 tests pass.")

    def the_agent_searches_the_code(self):
        hits = "".join(f"./src/shop/billing/invoices.py:{n}:    total += fee_{n}\n" for n in range(40, 160, 8))
        return self.agent.bash("grep -rn 'total +=' .", hits)

    def the_agent_prints_a_file_twice(self):
        text = example_shop.module("refunds", 30)
        self.agent.bash("cat refunds.py", text)
        return self.agent.bash("cat refunds.py", text)

    def _read_until_compacted(self):
        """Gives the line that the user sees."""
        agent = self.agent
        agent.prompt("Now check the other modules for floats. Leave refunds.py for tomorrow.")
        about = {"session_id": agent.session, "cwd": str(self.project), "window": 1_000_000, "is_automatic": True}
        self.hook("window", about)
        for name in example_shop.MODULES:
            agent.read(f"{name}.py", example_shop.module(name))
        agent.read("taxes.py", example_shop.module("taxes"))
        agent.say("The eight modules use whole cents. Only refunds.py is left.")
        answer = agent.ask_to_compact()
        agent.write("system", subtype="compact_boundary", parentUuid=None)
        self.recap = answer["messages"][0]["text"]
        return answer["notice"]

    def a_long_conversation(self):
        self.the_agent_runs_the_tests()
        self._fix_the_bug()
        return self._read_until_compacted()

    def the_recap(self):
        return self.recap

    def a_short_conversation(self):
        """The transcript has it all, so only the hooks that note a conversation are run."""
        self.a_conversation_starts()
        self.agent.prompt("Some prices come out a cent too low. Find out why.")
        self.agent.did("Bash", "Exit code 1\nAssertionError: 1998 != 1999", failed=True, command=TEST_COMMAND)
        self.agent.say("in_cents cuts 1998.99 down to 1998. It should round.")

    def the_next_conversation_starts(self):
        return self._start_conversation(TODAY)

    def a_conversation_from_before_the_install(self):
        """A transcript with the host's own counts of tokens, which no hook has seen."""
        agent = Agent(self, session="before")
        agent.write("user", "Check every module for floats.")
        for name in example_shop.MODULES:
            for part in "models", "views":
                lines = enumerate(example_shop.module(f"{name}_{part}").splitlines(), 1)
                text = "\n".join(f"{number}\t{line}" for number, line in lines)
                agent.did("Read", text, file_path=str(self.project / name / f"{part}.py"))
                agent.did("Bash", example_shop.noisy_log(300), command=f"cat {name}-{part}.log")
        agent.say("They all use whole cents.")
        entries, tokens = list(map(json.loads, agent.path.read_text().splitlines())), 20_000
        for entry in entries:
            if entry["type"] == "assistant":
                entry["message"]["usage"] = {"input_tokens": tokens, "output_tokens": 50}
            tokens += len(json.dumps(entry["message"]["content"])) // 4
        agent.path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    def a_hook_gets_broken_input(self):
        self.hook("posttooluse", '{"session_id":')
