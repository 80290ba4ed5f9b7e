"""`audit`, on transcripts in the hosts' formats. tests/test_real_hosts.py runs it on ones that real hosts wrote."""

import json

import pytest
from agents import source_file
from support import noisy_log

TEXT = source_file(400)


def claude_lines(folder, calls, minutes=1):
    for n, (reply, command, text) in enumerate(calls):
        common = {"cwd": str(folder), "timestamp": f"2026-01-05T{n * minutes // 60:02}:{n * minutes % 60:02}:00Z"}
        call = {"type": "tool_use", "id": f"t{n}", "name": "Bash", "input": {"command": command}}
        yield {"type": "assistant", "message": {"id": reply, "content": [call]}, **common}
        yield {
            "type": "user",
            "message": {"content": [{"type": "tool_result", "tool_use_id": f"t{n}", "content": text}]},
            **common,
        }


def codex_lines(folder, texts):
    yield {"type": "session_meta", "payload": {"cwd": str(folder)}}
    for n, text in enumerate(texts):
        call = {"type": "function_call", "name": "exec_command", "arguments": '{"cmd": "cat a.py"}', "call_id": f"c{n}"}
        result = {
            "type": "function_call_output",
            "call_id": f"c{n}",
            "output": f"Process exited with code 0\nOutput:\n{text}",
        }
        yield from ({"type": "response_item", "payload": item} for item in (call, result))


def save(path, entries, extra="", encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries) + extra, encoding)
    return path


def test_this_project_or_all_and_nothing_is_stored_or_run(user):
    calls = [("a", "touch ran; cat a.py", TEXT), ("b", "cat a.py", TEXT), ("c", "make", noisy_log(400))]
    save(user.home / ".claude/projects/p/1.jsonl", claude_lines(user.project, calls), '{"cut sho\n[1]\n', "utf-8-sig")
    save(user.home / ".claude/projects/q/2.jsonl", claude_lines(user.temp, calls))
    save(user.home / ".codex/sessions/2026/rollout-1.jsonl", codex_lines(user.project, [TEXT, TEXT]))
    report = json.loads(user.cli("audit", "--json"))
    claude, codex = report["hosts"]["claude"], report["hosts"]["codex"]
    assert (claude["conversations"], codex["conversations"], report["skipped_lines"]) == (1, 1, 2)
    assert claude["result_bytes"] == 2 * len(TEXT) + len(noisy_log(400))
    assert len(TEXT) - 200 < claude["steps"]["repeats"] < len(TEXT) and claude["steps"]["digests"] > 19_000
    assert claude["net_saved_bytes"] == sum(claude["steps"].values()) - claude["fixed_bytes"]
    assert len(TEXT) - 200 < codex["kinds"]["File reads"]["saved_bytes"] < len(TEXT)
    assert "Claude Code: 2 conversations" in user.cli("audit", "--all") and "Skipped 2 lines" in user.cli("audit")
    assert not user.data.exists() and not list(user.project.iterdir())


@pytest.mark.parametrize(("replies", "minutes"), [("aa", 1), ("ab", 31)], ids=["one batch", "idle"])
def test_the_rules_for_repeats_hold(replies, minutes, user):
    path = save(user.temp / "t.jsonl", claude_lines(user.project, [(r, "cat a.py", TEXT) for r in replies], minutes))
    assert "added to context (a loss)" in user.cli("audit", path)


def test_bad_input(user):
    assert "Try --all" in user.cli("audit")
    assert "There is no" in user.cli("audit", "missing.jsonl", code=1)
    assert "1 file that could not be read" in user.cli("audit", user.write("a.png", b"\x89PNG\0\xff"))
