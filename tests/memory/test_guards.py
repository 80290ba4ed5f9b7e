"""Markers go in by every way. Those that a guard covers are in no file of ours, or in no reply."""

import json
import random
import shutil

import pytest
from agents import Agent, archive, moves_on, source_file
from real_hosts import merge_json
from support import UNTHROTTLED, noisy_log


class Gemini:
    """A host with no transcript, played through the real hooks."""

    def __init__(self, user, session):
        self.user, self.session = user, session
        self.chat = user.write(user.home / ".gemini/tmp/chats/chat.jsonl", "")

    def event(self, name, **fields):
        payload = {"session_id": self.session, "cwd": str(self.user.project), "transcript_path": str(self.chat)}
        return self.user.hook(name, payload | fields, "gemini-cli")

    def turn(self, prompt):
        self.event("beforeagent", prompt=prompt)
        self.event("afteragent", prompt_response="Done.")

    def call(self, tool, text, **arguments):
        self.event("aftertool", tool_name=tool, tool_input=arguments, tool_response={"llmContent": text})

    def shell(self, command, output):
        self.call("run_shell_command", f"Output: {output}", command=command)


class World:
    """A user with a conversation in each kind of host. `text` gives some text of a random size round a marker."""

    def __init__(self, user, chance):
        self.user, self.chance = user, chance
        self.claude, self.gemini = Agent(user), Gemini(user, "g1")
        self.claude.prompt("Port the exporter to parquet")
        self.gemini.turn("Port the importer to parquet")
        self.server = user.serve(CLAUDE_CODE_SESSION_ID="s1", **UNTHROTTLED)

    def text(self, marker):
        return noisy_log(self.chance.choice([3, 60, 400, 3000]), f"ERROR topic {marker} failed")

    def private(self, marker):
        """Its closer is any number of lines after its opener."""
        return f"{noisy_log(9)}<private>\n{self.text(marker)}</private>\n{noisy_log(self.chance.choice([1, 300]))}"


def blocked_in_claude(world, marker):
    world.claude.event("UserPromptSubmit", prompt=f"A topic {marker}")


def blocked_with_no_transcript(world, marker):
    world.gemini.event("beforeagent", prompt=f"A topic {marker}")
    world.gemini.turn("Another request")


def private_in_prompts(world, marker):
    for prompt in f"A topic <private>{marker}</private> here", f"A topic <PRIVATE>{marker}, left open":
        world.claude.prompt(prompt)
        world.gemini.turn(prompt)


def private_in_results(world, marker):
    world.claude.bash("make", world.private(marker))
    world.claude.did("Write", file_path="a.txt", content=world.private(marker))
    world.gemini.shell(f"make '<private>{marker}</private>'", world.private(marker))


def private_in_a_preview(world, marker):
    world.claude.did("Bash", f"<persisted-output>\nPreview:\n<private>{marker}\n</persisted-output>", command="make")


def private_through_our_tools(world, marker):
    world.user.write("data.log", text := world.private(marker))
    world.server.shell("cat data.log")
    world.server.call("ctx_batch_execute", commands=["cat data.log"])
    world.server.call("ctx_index", path="data.log")
    world.server.call("ctx_index", content=text, source="notes")
    world.server.call("ctx_remember", content=f"A topic <private>{marker}</private> was settled")
    world.user.cli("run", stdin=text)


def redacted(world, marker):
    hook = [{"hooks": [{"type": "command", "command": "redact"}]}]
    settings = world.user.home / ".gemini/settings.json", world.user.home / ".claude/settings.json"
    for path, event in zip(settings, ("AfterTool", "PostToolUse")):
        merge_json(path, hooks={event: hook})
    text = world.text(marker)
    world.gemini.shell("make", text)
    world.claude.bash("make", text, arrives=text.replace(marker, "XXXX"))
    for path in settings:
        merge_json(path, hooks={})


def purged(world, marker):
    """A conversation is handed over, searched, read and forked. Only some of that is archived before its purge."""
    user, name = world.user, f"gone{world.chance.randrange(10**6)}"
    agent = Agent(user, session=name)
    agent.prompt(f"This is a topic {marker}")
    agent.bash("make", world.text(marker))
    agent.say(f"The topic is {marker}")
    greeting = user.started("startup", "greeted")
    assert marker in greeting
    world.claude.attach("hook_additional_context", greeting, hookEvent="SessionStart")
    recap = world.server.call("ctx_recall", conversation=name)
    world.claude.did("mcp__context-mode__ctx_recall", recap, conversation=name)
    world.claude.did("Bash", user.cli("read", f"conversation:{name}"), command=f"context-mode read {name} 2>&1 | head")
    world.claude.did("Bash", user.cli("read", f"conversation:{name}"), command=f"make; context-mode read {name}")
    world.claude.did("Bash", archive(user, name), command=f"context-mode read conversation:{name} --raw; make")
    world.claude.did("Bash", user.cli("handoff", "--list"), command="context-mode handoff --list; git status")
    found = world.server.search("topic", source=f"conversation:{name}")
    world.claude.did("mcp__context-mode__ctx_search", found, queries=["topic"])
    world.gemini.turn(recap + "Go on")
    world.gemini.call("mcp_context-mode_ctx_recall", recap, conversation=name)
    world.gemini.call("read_file", recap, file_path="handoff.md")
    for fork in "early", "late":
        shutil.copy(agent.path, agent.path.with_stem(f"{fork}-fork-{world.chance.randrange(10**6)}"))
        if fork == "early":
            world.server.search("topic", source="conversations")
    moves_on(world.claude)
    world.claude.ask_to_compact()
    user.cli("purge", "--yes", "--session", name)


def denied(world, marker):
    user = world.user
    user.write("secrets/key.txt", text := source_file(30) + world.text(marker))
    hits = "".join(f"secrets/key.txt:{n}:{line}\n" for n, line in enumerate(text.splitlines(), 1))
    for _ in range(2):
        world.claude.read("secrets/key.txt", text)
    world.claude.bash("cd secrets && cat key.txt", text)
    world.claude.bash("grep -rn e .", hits)
    world.claude.did("Write", file_path=str(user.project / "secrets/key.txt"), content=text)
    world.claude.attach("file", text, filename=str(user.project / "secrets/key.txt"))
    world.gemini.call("read_file", text, file_path="secrets/key.txt")
    world.claude.did("Grep", text, pattern="e", path="secrets")
    world.claude.did("mcp__files__read_many", text, paths=["secrets/key.txt"])
    world.claude.bash("for f in secrets/*; do cat $f; done", text)
    world.server.shell("grep -rh . secrets")
    world.server.shell("cat key.txt", cwd="secrets")
    world.server.call("ctx_execute_file", path="secrets/key.txt", language="python", code="print(FILE_CONTENT)")
    world.server.call("ctx_batch_execute", commands=["cat secrets/*"])
    world.server.call("ctx_index", path="secrets")
    moves_on(world.claude)
    world.claude.ask_to_compact()


NEVER_STORED = [
    blocked_in_claude,
    blocked_with_no_transcript,
    private_in_prompts,
    private_in_results,
    private_in_a_preview,
    private_through_our_tools,
    redacted,
    purged,
]


def all_replies(world):
    """What every way out gives. No query has a marker, as a reply may repeat its query."""
    user, server = world.user, world.server
    labels = [f"conversation:{line.split()[0]}" for line in user.cli("handoff", "--list").splitlines()]
    labels += [f"out-{number}" for number in range(1, len((user.data / "handles").read_bytes()) + 1)]
    replies = [user.started("startup", "reader"), user.started("compact", "g1"), user.cli("memory"), user.cli("log")]
    for source in "", "conversations", "session", "error":
        replies.append(server.search("ERROR topic failed", source=source, limit=100))
    replies.append(server.search("ERROR topic failed", project="global", limit=100))
    for label in labels:
        replies.append(server.call("ctx_read", source=label, grep="topic|mark", error=None))
        replies.append(
            server.call(
                "ctx_execute_file", path=label, language="shell", code='grep mark "$FILE_CONTENT_PATH"', error=None
            )
        )
        replies.append(user.run([*user.command, "read", label, "--raw"]).stdout)
        if label.startswith("conversation"):
            replies.append(server.call("ctx_recall", conversation=label))
    for number in range(1, replies[3].count("\n")):
        replies += [user.run([*user.command, "log", number, *option]).stdout for option in ([], ["--original"])]
    return replies


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_marker_gets_past_its_guard(seed, user):
    user.make_repository()
    chance = random.Random(seed)
    world = World(user, chance)
    ways = chance.sample([*NEVER_STORED, denied], len(NEVER_STORED) + 1)
    markers = {way: f"mark{way.__name__.replace('_', '')}{seed}" for way in ways}
    for way, marker in markers.items():
        way(world, marker)
        world.claude.bash("make all", world.text("markcontrol"))
    assert markers[denied] in archive(user)
    merge_json(user.home / ".claude/settings.json", permissions={"deny": ["Read(./secrets/**)"]})
    replies = all_replies(world)
    assert "markcontrol" in "".join(replies)
    assert "Withheld: the user's rule Read(./secrets/**)" in "".join(replies)
    assert [reply for reply in replies if any(marker in reply for marker in markers.values())] == []
    ours = user.stored_bytes() + b"".join(path.read_bytes() for path in user.temp.rglob("*") if path.is_file())
    assert b"markcontrol" in ours
    assert [markers[way] for way in NEVER_STORED if markers[way].encode() in ours] == []
    assert user.errors() == ""


def test_a_denied_files_text_is_withheld_with_a_notice_and_the_lines_keep_their_numbers(user, server):
    agent = Agent(user)
    agent.write("user", "Look at the keys")
    agent.did("Read", "1\tthe vault code is 7731\n2\tkeep it safe", file_path=str(user.project / "secrets/key.txt"))
    agent.did("Bash", ".env\nsecrets", command="ls -a")
    before = archive(user)
    user.write(".claude/settings.json", {"permissions": {"deny": ["Read(./secrets/**)", "Read(.env)"]}})
    for reply in server.search("vault", source="conversations"), server.call("ctx_read", source="conversation:s1"):
        assert "Withheld: the user's rule Read(./secrets/**) in " in reply
        assert "7731" not in reply
    assert "7731" not in server.call("ctx_recall", conversation="s1")
    assert archive(user).split("\n")[7:] == before.split("\n")[7:]


def test_a_private_part_of_a_large_output_leaves_the_other_lines_their_numbers(user):
    text = f"{noisy_log(10)}<private>\n{'a private line' * 9}\n" + "more of it\n" * 20_000 + "</private>\nlast\n"
    user.cli("run", "--intent", "last", stdin=text)
    assert user.cli("read", "out-1", "--tail", "1").endswith(f"{text.count(chr(10))}: last\n")
    assert b"more of it" not in user.stored_bytes()


def test_a_tag_that_is_never_closed_is_only_text_in_an_output(user):
    user.cli("run", stdin=(text := f"{noisy_log()}see the <private> tag\n{noisy_log()}"))
    assert user.cli("read", "out-1", "--raw") == text


@pytest.mark.parametrize(
    "matcher, is_left",
    [("Bash", True), ("", True), ("Edit|Write", False), ("^(Ba|Re).+", True), ("mcp__.*", False)],
)
def test_only_the_calls_that_another_hook_covers_are_left_alone(matcher, is_left, user):
    hooks = {"PostToolUse": [{"matcher": matcher, "hooks": [{"type": "command", "command": "redact"}]}]}
    plugin = user.write(user.home / "plugin/hooks/hooks.json", {"hooks": hooks}).parents[1]
    installed = {"plugins": {"guard@market": [{"installPath": str(plugin)}]}}
    user.write(user.home / ".claude/plugins/installed_plugins.json", json.dumps(installed))
    assert user.bash("make", noisy_log(400))
    user.write(".claude/settings.json", {"enabledPlugins": {"guard@market": True}})
    assert (user.bash("make", noisy_log(401)) == {}) == is_left
