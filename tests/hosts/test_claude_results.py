"""The real Claude Code, against a scripted model, takes tidied results and leaves out repeats."""

import json
import subprocess
import uuid

import pytest
from agents import source_file
from real_hosts import claude_beside_logs
from scripted_model import Step, text_of
from support import ROOT, eventually, tool_folder

pytestmark = pytest.mark.needs("claude")


@pytest.fixture
def claude(user, model):
    return claude_beside_logs(user, model)


def test_repeated_reads(user, claude):
    user.cli("install", "claude")
    path = str(user.write("a.py", source_file()))
    user.write("big.py", source_file(1400, "big"))
    read = Step("Read", {"file_path": path})
    task = {"description": "Look", "prompt": "SUBTASK", "subagent_type": "general-purpose", "run_in_background": False}
    requests = claude.ask(
        "Work",
        read,
        read,
        read,
        claude.shell("sed -i 's/total . 20 /price * 20 /' a.py"),
        read,
        Step("Edit", {"file_path": path, "old_string": "def step_3(", "new_string": "def third("}),
        Step("Agent", task),
        read,
        Step(text="seen"),
        claude.shell("cat big.py"),
        claude.shell("sed -n 900,990p big.py"),
        Step("Glob", {"pattern": "*.py"}),
    )
    first, second, third, _, changed, _, _, helper, _, cut, rest, _ = map(claude.last_result, requests[1:])
    assert "step_30" in first
    assert "step_30" not in second
    assert len(second) < 250
    assert third.count("\t") == 81
    assert "42\t    return order.price * 20" in changed
    assert changed.count("\t") == 7
    assert "Lines 1-38" in text_of(requests[5])
    assert "def third(" in (user.project / "a.py").read_text()
    assert helper.count("\t") == 81
    assert "(the first page)" in cut
    assert "big_470" in rest


def test_the_hosts_grep_and_glob_take_a_tidied_result(user, claude):
    user.cli("install", "claude")
    for n in range(30):
        user.write(f"services/billing/exporters/file{n}.py", "total = 1\ntotal = 2\n")
    claude.options = ["--allowedTools", "Grep", "Glob"]
    glob, files, hits = claude.results(
        Step("Glob", {"pattern": "**/*.py"}),
        Step("Grep", {"pattern": "total"}),
        Step("Grep", {"pattern": "total", "output_mode": "content"}),
    )
    for result in glob, files, hits:
        assert "services/billing/exporters/" in result["content"]
        assert "file29.py" in result["content"]
    assert glob["content"].count("services/") == 1
    assert files["content"].count("services/") == 1
    assert hits["content"].count("\n2:total = 2") == 30


def test_after_a_rewind_the_text_comes_in_full(user, claude):
    user.cli("install", "claude")
    read = Step("Read", {"file_path": str(user.write("a.py", source_file()))})
    claude.model.script[:] = [Step(), read, Step(), read, Step(), read, Step(), read, Step()]
    streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": user.project}
    with subprocess.Popen(
        [tool_folder("claude") / "claude", "-p", *streams], env=user.env | claude.env, **pipes
    ) as host:

        def send(message, awaited):
            print(json.dumps(message), file=host.stdin, flush=True)
            return next(reply for reply in map(json.loads, host.stdout) if reply["type"] == awaited)

        def prompt():
            key = str(uuid.uuid4())
            send({"type": "user", "uuid": key, "message": {"role": "user", "content": "Look"}}, "result")
            return key, claude.last_result(claude.model.requests[-1])

        prompt()
        (second, _), (third, short) = prompt(), prompt()
        for target in third, second:
            request = {"subtype": "rewind_conversation", "target_message_uuid": target}
            message = {"type": "control_request", "request_id": target, "request": request}
            # It refuses until the turn has quite ended.
            eventually(lambda message=message: send(message, "control_response")["response"]["response"]["rewound"])
        _, whole = prompt()
        host.stdin.close()
    assert "step_30" not in short
    assert text_of(claude.model.requests[-1]).count("step_30") == 1
    assert "step_30" in whole


@pytest.mark.parametrize("route", ["Bash", "ctx_execute"])
def test_an_unchanged_failing_suite_costs_under_half(route, user, claude):
    user.cli("install", "claude")
    code = f"cat {ROOT}/tests/outputs/mocha.txt; exit 1"
    run = claude.shell(code) if route == "Bash" else claude.ours(route, language="shell", code=code)
    first, again = (text_of(result["content"]) for result in claude.results(run, run))
    assert "0 fixed, 0 new, 26 still failing" in again
    assert len(again) < len(first) / 2
