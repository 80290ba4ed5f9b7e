"""`audit`, on transcripts in the hosts' formats. tests/test_real_hosts.py runs it on ones that real hosts wrote."""

import json
import os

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
    assert claude["conversations"] == 1
    assert codex["conversations"] == 1
    assert report["skipped_lines"] == 2
    assert claude["result_bytes"] == 2 * len(TEXT) + len(noisy_log(400))
    assert len(TEXT) - 200 < claude["steps"]["repeats"] < len(TEXT)
    assert claude["steps"]["digests"] > 19_000
    assert claude["net_saved_bytes"] == sum(claude["steps"].values()) - claude["fixed_bytes"]
    assert len(TEXT) - 200 < codex["kinds"]["File reads"]["saved_bytes"] < len(TEXT)
    assert "in 2 transcripts" in user.cli("audit", "--all")
    assert "Skipped 2 lines" in user.cli("audit")
    assert not user.data.exists()
    assert not list(user.project.iterdir())


@pytest.mark.parametrize(("replies", "minutes"), [("aa", 1), ("ab", 31)], ids=["one batch", "idle"])
def test_the_rules_for_repeats_hold(replies, minutes, user):
    path = save(user.temp / "t.jsonl", claude_lines(user.project, [(r, "cat a.py", TEXT) for r in replies], minutes))
    assert "added to context (a loss)" in user.cli("audit", path)


def test_bad_input(user):
    assert "--all" in user.cli("audit")
    assert "There is no" in user.cli("audit", "missing.jsonl", code=1)
    assert "Skipped 1 file, such as a.png: it holds no conversation" in user.cli(
        "audit", user.write("a.png", b"\x89PNG\0\xff")
    )


def counted_lines(folder, count, growth=10_000, start=20_000):
    """A conversation whose context grows by a call, some thinking and a result at each request."""
    for n in range(count):
        common = {"cwd": str(folder), "timestamp": f"2026-01-05T10:{n:02}:00Z"}
        usage = {"input_tokens": 7, "cache_read_input_tokens": start + n * growth - 7, "output_tokens": 4000}
        call = {"type": "tool_use", "id": f"t{n}", "name": "Bash", "input": {"command": f"cat {n}.py"}}
        for block in {"type": "thinking", "thinking": ""}, call:
            yield {"type": "assistant", "message": {"id": f"m{n}", "content": [block], "usage": usage}, **common}
        result = {"type": "tool_result", "tool_use_id": f"t{n}", "content": source_file(600, f"m{n}")}
        yield {"type": "user", "message": {"content": [result]}, **common}


def replayed(user, entries, host="claude", **env):
    report = json.loads(user.cli("audit", "--json", save(user.temp / "t.jsonl", entries), **env))
    return report["hosts"][host]["replayed"]


def test_the_tokens_are_the_hosts_own_and_each_request_counts_once(user):
    entries = list(counted_lines(user.project, 10))
    context = replayed(user, entries + entries[:3])  # as a compaction writes kept rows again
    assert context["requests"] == 10
    assert context["tokens_sent"] == 650_000
    assert context["tokens_written"] == 40_000
    assert sum(context["parts"].values()) == pytest.approx(650_000, abs=3)


def test_growth_is_shared_out_among_results_and_thinking(user):
    parts = replayed(user, counted_lines(user.project, 10))["parts"]
    assert parts["fixed"] == 200_000
    assert (parts["results"], parts["thinking"]) == pytest.approx((270_000, 180_000), rel=0.01)


@pytest.mark.parametrize(
    ("setting", "compactions", "peak"),
    [
        ({}, 3, 167_000),
        ({"CONTEXT_MODE_COMPACT_AT": "400000"}, 1, 367_000),
        ({"CONTEXT_MODE_COMPACT_AT": "0"}, 0, 520_000),
    ],
)
def test_the_replay_compacts_at_the_users_window(setting, compactions, peak, user):
    context = replayed(user, counted_lines(user.project, 50), **setting)
    assert context["compactions"] == compactions
    assert peak - 11_000 < max(context["largest"][0]["with_us"]) <= peak


def test_codexs_counts_stand_after_their_replies(user):
    entries = list(codex_lines(user.project, [source_file(600, f"m{n}") for n in range(3)]))
    for n in reversed(range(3)):
        usage = {"input_tokens": 10_000 + 5000 * n, "output_tokens": 20}
        info = {"last_token_usage": usage, "total_token_usage": {"input_tokens": n}}
        entries[3 + 2 * n : 3 + 2 * n] = [{"type": "event_msg", "payload": {"type": "token_count", "info": info}}] * 2
    context = replayed(user, entries, "codex")
    assert context["requests"] == 3
    assert context["tokens_sent"] == 45_000
    assert context["parts"]["results"] > 14_500


def test_subagents_and_archived_conversations_are_read(user):
    save(user.home / ".claude/projects/p/1/subagents/agent-a.jsonl", counted_lines(user.project, 2))
    save(user.home / ".codex/archived_sessions/rollout-1.jsonl", codex_lines(user.project, [TEXT]))
    hosts = json.loads(user.cli("audit", "--json"))["hosts"]
    assert hosts["claude"]["replayed"]["subagents"] == 1
    assert hosts["codex"]["conversations"] == 1


def test_each_file_that_cannot_be_read_has_its_reason_and_stops_nothing(user):
    save(user.temp / "good.jsonl", counted_lines(user.project, 2))
    save(user.temp / "other.jsonl", [{"type": "summary"}])
    save(user.temp / "odd.jsonl", counted_lines("/a\0b", 2))
    os.mkfifo(user.temp / "pipe.jsonl")
    report = json.loads(user.cli("audit", "--json", user.temp))
    assert report["hosts"]["claude"]["replayed"]["requests"] == 2
    assert sorted(map(len, report["unread"].values())) == [1, 1, 1]


def test_a_conversation_that_we_served_is_no_loss_once_its_figures_are_gone(user):
    digest = 'exit 0 · 400 lines, 21 KB · source="out-1" (the rest: ctx_read, ctx_search)\n1: a line'
    report = user.cli("audit", save(user.temp / "t.jsonl", claude_lines(user.project, [("a", "make", digest)])))
    assert report.startswith("Left out: 1 transcript of Claude Code that we served")


def test_the_report_has_a_chart_and_fits_eighty_columns(user):
    report = user.cli("audit", save(user.temp / "t.jsonl", counted_lines(user.project, 50)))
    assert "510k │" in report
    assert max(map(len, report.split("\n"))) <= 80
    assert "\x1b" not in report


def test_much_text_gives_the_same_figures_as_little(user):
    """From 20 MB on, several processes read."""
    for n in range(3):
        save(user.temp / f"{n}.jsonl", claude_lines(user.project, [("a", "make", noisy_log(400 + n))]))
    little = json.loads(user.cli("audit", "--json", user.temp))
    (user.temp / "other.jsonl").write_text(('"' + "x" * 100_000 + '"\n') * 210)
    much = json.loads(user.cli("audit", "--json", user.temp))
    assert much["hosts"] == little["hosts"]
    assert much["skipped_files"] == 1
