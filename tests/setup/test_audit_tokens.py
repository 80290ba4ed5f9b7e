"""The tokens that `audit` finds in a transcript, and its replay of them with our compaction."""

import json

import pytest
from agents import source_file
from transcripts import codex_lines, counted_lines, save


def replayed(user, entries, host="claude", **env):
    """The figures of the replay of one transcript."""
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
    assert parts["results"] == pytest.approx(270_000, rel=0.01)
    assert parts["thinking"] == pytest.approx(180_000, rel=0.01)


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


def test_the_report_has_a_chart_and_fits_eighty_columns(user):
    report = user.cli("audit", save(user.temp / "t.jsonl", counted_lines(user.project, 50)))
    assert "510k │" in report
    assert max(map(len, report.split("\n"))) <= 80
    assert "\x1b" not in report
