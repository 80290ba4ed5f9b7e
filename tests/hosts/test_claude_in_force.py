"""What the model had in the real Claude Code, and must still have after our compaction."""

import json
import re

import pytest
from agents import source_file
from api_rules import check_request
from compactions import OPENING, OVER_OUR_WINDOW, add_hook, blocks, recap_in, work
from real_hosts import Claude
from sample_media import document
from scripted_model import Step, text_of
from support import handle

pytestmark = pytest.mark.needs("claude")
THINKING = Step(text="")


@pytest.fixture
def claude(user, model):
    user.make_repository()
    host = Claude(user, model)
    host.permit(allow=["Bash", "Edit", "Write", "Skill", "Monitor", "mcp__context-mode"])
    user.cli("install", "claude")
    yield host
    for request in model.requests:
        check_request(request)
    assert user.errors() == ""


@pytest.mark.parametrize("ending", [(), (THINKING,)], ids=["after its text", "after thinking"])
def test_a_stop_hooks_reason_is_the_last_thing_that_the_model_gets(ending, claude):
    add_hook(claude, "Stop", "test -e once || { touch once; echo Run the $((6 * 7)) linters >&2; exit 2; }")
    answer = Step(text="It is done. " * 800, also=ending, tokens=OVER_OUR_WINDOW)
    after = claude.ask("Work", *work(claude, "job", 100), answer, Step())[-1]
    assert OPENING in text_of(after)
    assert "Run the 42 linters" in claude.last_result(after)
    assert text_of(after).count("Run the 42 linters") == 1
    assert not blocks(after, "thinking", "assistant")


def test_a_hooks_reason_stays_while_its_request_is_open(claude):
    add_hook(claude, "Stop", "test -e once || { touch once; echo Run the $((6 * 7)) linters >&2; exit 2; }")
    after = claude.ask("Work", Step(), *work(claude, "job"))[-1]
    assert re.search(r"- \(from a Stop hook\) .*\n> .*\n> .*Run the 42 linters", recap_in(after))


def test_a_finished_command_is_history_and_only_its_latest_text_stays(user, claude):
    user.write(".claude/commands/release.md", "Publish version $ARGUMENTS to the registry.")
    claude.ask("/release 1.1", Step(text="Published."))
    claude.ask("/release 1.2", Step(text="Published again."), resume=True)
    recap = recap_in(claude.ask("Now mend the docs", *work(claude, "job"), resume=True)[-1])
    assert re.search(r"(?s)> Publish version 1.2 .*> Published again.*## The user\nNow mend the docs", recap)
    assert "Do not do again what is done." in recap
    assert "> Publish version 1.1" not in recap


def test_a_skill_that_is_asked_for_twice_keeps_its_text(user, claude):
    user.write(".claude/skills/deploy/SKILL.md", "---\ndescription: Deploys\n---\nAlways drain the node first.")
    skill = Step("Skill", {"skill": "deploy"})
    after = claude.ask("Work", skill, skill, *work(claude, "job"), *work(claude, "more"))[-1]
    assert recap_in(after).count("Always drain the node first.") == 1
    assert "plugin" not in recap_in(after)


def test_work_that_has_ended_is_not_said_to_run(user, claude):
    def start(command):
        return Step("Bash", {"command": command, "run_in_background": True})

    def stop_it(request):
        return Step("TaskStop", {"task_id": re.search(r"with ID: (\w+)", claude.last_result(request))[1]})

    waiting = "until test -e over; do sleep 0.1; done"
    watch = Step("Monitor", {"description": "Watch", "command": f"echo event; {waiting}", "timeout_ms": 60_000})
    short = Step("Monitor", {"description": "Brief", "command": "sleep 59", "timeout_ms": 1000})
    steps = [start("true"), start("false"), start("sleep 60"), stop_it, start(waiting), watch, short]
    *requests, _ = claude.ask("Work", *steps, claude.shell("sleep 2"), *work(claude, "job"), claude.shell("touch over"))
    running = re.findall(r"(?m)^- (Bash|Monitor) \w+: .*`(.*)`", recap_in(requests[-1]))
    assert running == [("Bash", waiting), ("Monitor", f"echo event; {waiting}")]


def test_a_subagent_that_has_ended_is_named_as_such(user, claude):
    user.write(".claude/agents/quick.md", "---\nname: quick\ndescription: Quick\n---\nThe quick agent.")
    claude.permit(allow=["Bash", "Agent"])
    claude.model.other_agents["The quick agent."] = []
    start = Step("Agent", {"description": "Look", "prompt": "Look", "subagent_type": "quick"})
    *requests, after = claude.ask("Work", start, claude.shell("sleep 1"), *work(claude, "job"))
    agent = re.search(r"agentId: (\w+)", text_of(requests))[1]
    assert f"Subagents that have ended:\n- Agent {agent}, completed: Look" in recap_in(after)
    assert "Running" not in recap_in(after)


def test_documents_count_by_what_they_cost(user, claude):
    def reading(number):
        path = user.write(f"{number}.pdf", document(number, pages=10))

        def step(request):
            held = text_of(request["messages"]).count("application/pdf")
            return Step("Read", {"file_path": str(path)}, tokens=20_000 + held * 25_000)

        return step

    requests = claude.ask("Read them all", *map(reading, range(12)), Step(text="All read."))
    assert OPENING in text_of(requests[-1])
    assert min(text_of(request).count("application/pdf") for request in requests[7:]) == 1
    assert not claude.model.side_requests


def test_what_the_host_attaches_is_archived_and_named(user, claude):
    user.write("NOTES.md", "The feed is in Latin-1.")
    add_hook(claude, "UserPromptSubmit", "echo The ticket is SHOP-$((6 * 7))")
    recap = recap_in(claude.ask("Follow @NOTES.md", *work(claude, "job"))[-1])
    assert "> UserPromptSubmit hook success: The ticket is SHOP-42" in recap
    lines = re.search(r"\(the host showed .*NOTES.md\) \[(.*)\]", recap)[1]
    assert "The feed is in Latin-1." in user.cli("read", handle(recap), lines)


def test_a_prompt_comes_as_the_model_had_it_also_after_a_fork(user, claude):
    words = "The feed has a <private> tag. Never touch the schema."
    bench = claude.shell("python3 -c 'print(\"the median is 41 ms today\")'")
    assert f"## The user\n{words}\n" in recap_in(claude.ask(words, bench, *work(claude, "job"))[-1])
    claude.options = ["--fork-session"]
    recap = recap_in(claude.ask("Go on", *work(claude, "fork"), resume=True)[-1])
    assert f"## The user\n{words}\n" in recap
    assert recap.count("echo job full") == 1
    assert b"touch the schema" not in user.stored_bytes()


def writing(user, name, text="mine = 1\n"):
    return Step("Write", {"file_path": str(user.project / name), "content": text})


@pytest.mark.parametrize("when", ["in the turn", "straight after", "after a resume", "in a fork", "in a subagent"])
def test_a_write_over_a_file_that_was_compacted_away_waits_for_a_read(when, user, claude):
    claude.permit(allow=["Bash", "Write", "Agent"])
    first = [writing(user, "a.py"), claude.shell("echo users = 2 >> a.py"), *work(claude, "job")]
    if when == "straight after":
        first = [*work(claude, "job", 100), first[0], claude.shell("echo users = 2 >> a.py", tokens=OVER_OUR_WINDOW)]
    again = [claude.shell("cat a.py | wc -l"), writing(user, "a.py"), claude.shell("cp a.py refused.py")]
    again += [Step("Read", {"file_path": str(user.project / "a.py")}), writing(user, "a.py", "both = 3\n")]
    if when == "in a subagent":
        task = {"description": "Do", "prompt": "Do", "subagent_type": "general-purpose", "run_in_background": False}
        claude.ask("Work", Step("Agent", task), *first, *again)
    elif when in ("in the turn", "straight after"):
        claude.ask("Work", *first, *again)
    else:
        claude.ask("Work", *first)
        claude.options = ["--fork-session"] * (when == "in a fork")
        claude.ask("Go on", *again, resume=True)
    assert OPENING in text_of(claude.model.requests)
    assert (user.project / "refused.py").read_text() == "mine = 1\nusers = 2\n"
    assert (user.project / "a.py").read_text() == "both = 3\n"


def test_a_write_that_the_bare_host_allows_is_not_refused(user, claude):
    user.write("unseen.py", "old")
    read = Step("Read", {"file_path": str(user.write("read.py", "old"))})
    claude.ask("Work", read, *work(claude, "job"), writing(user, "unseen.py"), writing(user, "new.py"), read)
    claude.ask("Go on", writing(user, "read.py"), resume=True)
    assert {(user.project / name).read_text() for name in ("unseen.py", "new.py", "read.py")} == {"mine = 1\n"}


def test_a_file_is_given_as_it_is_on_disk_or_not_at_all(user, claude):
    secrets = 'log_in(password="abc12345")\nlog_in(password="wrong")\n'
    steps = [writing(user, "a.py", source_file(8)), writing(user, "test_a.py", secrets)]
    steps += [writing(user, "denied.py", "hidden = 1\n"), claude.shell("sed -i 's/total . 2/price * 2/' a.py")]
    rules = json.dumps({"permissions": {"deny": ["Read(./denied.py)"]}})
    steps.append(claude.shell("sh deny.sh"))
    user.write("deny.sh", f"mkdir .claude; echo '{rules}' > .claude/settings.local.json")
    after = claude.ask("Work", *steps, *work(claude, "job"))[-1]
    for text in text_of(blocks(after, "tool_result", "user")), user.cli("handoff"):
        assert "order.price * 2" in text
        assert "order.total * 2" not in text
        assert "[masked]" not in text
        assert "hidden = 1" not in text


def test_the_hosts_own_limit_is_read_when_it_is_needed(user, claude):
    """That limit falls from 967,000 to 367,000 tokens with the first reply."""
    after = claude.ask("Work", *work(claude, "job", 380_000), CONTEXT_MODE_COMPACT_AT="600000")[-1]
    assert OPENING in text_of(after)
    breaking = claude.shell("rm -r ~/.context-mode/app")
    claude.ask("Work", breaking, *work(claude, "more", 380_000)[:-1], Step())
    assert len(claude.model.side_requests) == 1
