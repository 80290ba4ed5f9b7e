"""Each real host, set up in a throwaway home with a dummy key and pointed at the scripted model."""

import json
import os

from scripted_model import Step, text_of
from support import TOOLS, noisy_log, tool_folder


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))


def merge_json(path, **more):
    """Sets top-level keys in a JSON file, which need not exist."""
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | more)


class RealHost:
    """`package` is its folder among the test tools; `id` is what `install` takes."""

    package = id = program = ""
    shell_tool, our_prefix = "bash", ""
    full_context = 199_000  # the usage that makes it compact

    def __init__(self, user, model):
        self.user, self.model, self.env = user, model, {}
        self.configure()

    def configure(self):
        """Points the host at the scripted model, by its settings files and `self.env`."""
        raise NotImplementedError

    def arguments(self, prompt, resume):
        """The command line for one turn, in a new conversation or in the last one."""
        raise NotImplementedError

    def trust(self):
        """The step that `install` leaves to the user."""

    def shell(self, command, **more):
        """A step in which the model calls the host's shell tool."""
        return Step(self.shell_tool, {"command": command}, **more)

    def ours(self, tool, **arguments):
        """A step in which the model calls one of our tools."""
        return Step(self.our_prefix + tool, arguments)

    def last_result(self, request):
        """The text of the latest message that the model got."""
        history = request.get("input") or request.get("contents") or request["messages"]
        return text_of([item for item in history if item.get("role") not in ("system", "developer")][-1])

    def start(self, *arguments, stdin="", **env):
        return self.user.run([tool_folder(self.package) / self.program, *arguments], stdin, **self.env | env)

    def ask(self, prompt, *steps, resume=False, **env):
        """Runs one turn, and gives the requests that the model got."""
        self.model.script[:], first = steps, len(self.model.requests)
        done = self.start(*self.arguments(prompt, resume), **env)
        assert not self.model.script, done.stdout[-2000:] + done.stderr[-2000:]
        return self.model.requests[first:]

    def compact(self):
        """Goes on until the host has compacted, and gives the next requests' text."""
        steps = [self.shell("echo one", tokens=self.full_context), self.shell("echo two"), self.shell("echo three")]
        return text_of(self.ask("Carry on with the second half", *steps, resume=True)[-1])


class Claude(RealHost):
    package = id = program = "claude"
    shell_tool, our_prefix, full_context = "Bash", "mcp__context-mode__", 990_000
    mode, options = "manual", ()

    def configure(self):
        self.settings = self.user.home / ".claude/settings.json"
        self.permit(
            allow=["Bash", "Edit", "Write", "Agent", "mcp__context-mode", "mcp__plugin_context-mode_context-mode"]
        )
        self.env = {"ANTHROPIC_BASE_URL": self.model.url, "ANTHROPIC_API_KEY": "dummy", "DISABLE_AUTOUPDATER": "1"}
        self.user.env["PATH"] += os.pathsep + str(tool_folder("claude"))  # so that `install` sees its version
        self.env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "SHELL": "/bin/bash"}

    def permit(self, **rules):
        merge_json(self.settings, permissions=rules)

    def arguments(self, prompt, resume):
        return ["-p", prompt, "--permission-mode", self.mode, *["--continue"] * resume, *self.options]

    def results(self, *steps, **options):
        """The tool results that the model saw, one for each step."""
        messages = self.ask("Do the work", *steps, **options)[-1]["messages"]
        blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
        return [block for block in blocks if block["type"] == "tool_result"][-len(steps) :]


def claude_beside_logs(user, model):
    """Claude Code in a repository that holds app.log, of 400 lines, and big.log, of 3,000."""
    user.make_repository()
    user.write("app.log", noisy_log(400))
    user.write("big.log", noisy_log(3000))
    return Claude(user, model)


class Gemini(RealHost):
    package = id = "gemini-cli"
    program, shell_tool, our_prefix, full_context = "gemini", "run_shell_command", "mcp_context-mode_", 600_000

    def configure(self):
        merge_json(
            self.user.home / ".gemini/settings.json",
            security={"auth": {"selectedType": "gemini-api-key"}},
            privacy={"usageStatisticsEnabled": False},
            general={"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        )
        self.env = {"GEMINI_API_KEY": "dummy", "GOOGLE_GEMINI_BASE_URL": self.model.url}
        self.env |= {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"}

    def arguments(self, prompt, resume):
        return ["-m", "gemini-2.5-pro", "--yolo", "-p", prompt, *["--resume", "latest"] * resume]


class Codex(RealHost):
    package = id = program = "codex"
    our_prefix, full_context = "mcp__context_mode/", 90_000

    def configure(self):
        (self.user.home / ".codex").mkdir()
        (self.user.home / ".codex/config.toml").write_text(
            'model = "gpt-5.5"\nmodel_provider = "mock"\nmodel_auto_compact_token_limit = 50000\n'
            f'[model_providers.mock]\nname = "mock"\nbase_url = "{self.model.url}/v1"\n'
            'env_key = "MOCK_KEY"\nwire_api = "responses"\n[analytics]\nenabled = false\n'
        )
        self.env = {"MOCK_KEY": "dummy"}

    def trust(self):
        with open(self.user.home / ".codex/config.toml", "a") as config:
            config.write('default_tools_approval_mode = "approve"\n')

    def shell(self, command, **more):
        return Step("exec_command", {"cmd": command}, **more)

    def arguments(self, prompt, resume):
        return [
            "exec",
            "--dangerously-bypass-hook-trust",
            "-s",
            "danger-full-access",
            *["resume", "--last"] * resume,
            prompt,
        ]


class OpenCode(RealHost):
    package = id = program = "opencode"
    our_prefix, sdk = "context-mode_", "@opencode-ai/plugin"

    def configure(self):
        folder = self.user.home / ".config" / self.id
        limits = {"tool_call": True, "limit": {"context": 200_000, "output": 4000}}
        options = {"baseURL": f"{self.model.url}/v1", "apiKey": "dummy"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"m": limits}}
        settings = {"model": "mock/m", "enabled_providers": ["mock"], "permission": {"*": "allow"}}
        write_json(folder / f"{self.id}.json", {**settings, "provider": {"mock": provider}})
        # With these in place it does not try to download its plugin SDK.
        (folder / "node_modules").mkdir()
        write_json(folder / "package.json", {"dependencies": {self.sdk: "*"}})
        write_json(folder / "package-lock.json", {"packages": {"": {"dependencies": {self.sdk: "*"}}}})
        self.env = {f"{self.id.upper()}_DISABLE_{name}": "1" for name in ("MODELS_FETCH", "AUTOUPDATE")}
        self.env |= {"KILO_TELEMETRY_LEVEL": "off", "PWD": str(self.user.project)}

    def shell(self, command, **more):
        return Step(self.shell_tool, {"command": command, "description": "run it"}, **more)

    def arguments(self, prompt, resume):
        return ["run", *["--continue"] * resume, prompt]


class OpenCode2(OpenCode):
    package, shell_tool = "opencode2", "shell"

    def arguments(self, prompt, resume):
        return ["run", "--standalone", *["--continue"] * resume, prompt]


class Kilo(OpenCode):
    package = id = "kilo"
    program, sdk = TOOLS / "kilo/node_modules/@kilocode/cli-linux-x64/bin/kilo", "@kilocode/plugin"


def mock_provider(model):
    entry = {"id": "m", "name": "m", "contextWindow": 200_000, "maxTokens": 4000}
    return {"mock": {"baseUrl": f"{model.url}/v1", "api": "openai-completions", "apiKey": "dummy", "models": [entry]}}


class Pi(RealHost):
    package = id = program = "pi"
    our_prefix = "mcp__context_mode__"

    def configure(self):
        write_json(self.user.home / ".pi/agent/models.json", {"providers": mock_provider(self.model)})
        write_json(self.user.home / ".pi/agent/settings.json", {"compaction": {"keepRecentTokens": 50}})
        self.env = {"PI_OFFLINE": "1"}

    def arguments(self, prompt, resume):
        return ["--provider", "mock", "--model", "m", *["--continue"] * resume, "-p", prompt]


class OpenClaw(RealHost):
    package = id = program = "openclaw"
    shell_tool = "exec"

    def configure(self):
        defaults = {"model": {"primary": "mock/m"}, "workspace": str(self.user.project), "skipBootstrap": True}
        defaults["compaction"] = {"keepRecentTokens": 50, "memoryFlush": {"enabled": False}}
        defaults["compaction"]["qualityGuard"] = {"enabled": False}  # it rejects a summary that says nothing
        settings = {"models": {"providers": mock_provider(self.model)}, "agents": {"defaults": defaults}}
        write_json(self.user.home / ".openclaw/openclaw.json", {**settings, "update": {"checkOnStart": False}})

    def trust(self):
        done = self.start("config", "set", "plugins.entries.context-mode.hooks.allowConversationAccess", "true")
        assert done.returncode == 0, done.stderr

    def ours(self, tool, **arguments):
        return Step("tool_call", {"id": f"context-mode__{tool}", "args": arguments})

    def arguments(self, prompt, resume):
        return ["agent", "--local", "--session-id", "s1", "-m", prompt]

    def compact(self):
        self.ask("Carry on with the second half", Step(tokens=self.full_context), resume=True)
        return text_of(self.ask("And the rest", Step(), resume=True)[-1])


class Copilot(RealHost):
    package = id = "copilot-cli"
    program, our_prefix, full_context = "copilot", "context-mode-", 99_000

    def configure(self):
        self.env = {"COPILOT_OFFLINE": "true", "COPILOT_PROVIDER_BASE_URL": f"{self.model.url}/v1"}
        self.env |= {"COPILOT_PROVIDER_API_KEY": "dummy", "COPILOT_MODEL": "claude-sonnet-4"}
        self.env |= {"COPILOT_PROVIDER_MAX_PROMPT_TOKENS": "100000"}

    shell = OpenCode.shell

    def arguments(self, prompt, resume):
        return ["--allow-all-tools", *["--continue"] * resume, "-p", prompt]


class Qwen(RealHost):
    package = id = "qwen-code"
    program, shell_tool, our_prefix = "qwen", "run_shell_command", "mcp__context-mode__"
    full_context = 170_000  # with more, it refuses to go on

    def configure(self):
        self.env = {"OPENAI_BASE_URL": f"{self.model.url}/v1", "OPENAI_API_KEY": "dummy", "OPENAI_MODEL": "m"}
        merge_json(self.user.home / ".qwen/settings.json", privacy={"usageStatisticsEnabled": False})

    def arguments(self, prompt, resume):
        return ["--yolo", "--auth-type", "openai", *["--continue"] * resume, "-p", prompt]


class Kimi(RealHost):
    package = id = program = "kimi"
    shell_tool, our_prefix = "Bash", "mcp__context-mode__"

    def configure(self):
        (self.user.home / ".kimi-code").mkdir()
        (self.user.home / ".kimi-code/config.toml").write_text(
            f'default_model = "m"\n[providers.p]\ntype = "openai"\nbase_url = "{self.model.url}/v1"\n'
            'api_key = "dummy"\n[models.m]\nprovider = "p"\nmodel = "m"\nmax_context_size = 200000\n'
        )

    def arguments(self, prompt, resume):
        return [*["--continue"] * resume, "-p", prompt]


class Omp(RealHost):
    package = id = program = "omp"
    our_prefix = "mcp__context_mode_"

    def configure(self):
        write_json(self.user.home / ".omp/agent/models.yml", {"providers": mock_provider(self.model)})
        write_json(self.user.home / ".omp/agent/config.yml", {"compaction": {"keepRecentTokens": 50}})
        self.env = {"PATH": f"{tool_folder('bun')}{os.pathsep}{self.user.env['PATH']}"}

    def arguments(self, prompt, resume):
        return ["--model", "mock/m", *["--continue"] * resume, "-p", prompt]
