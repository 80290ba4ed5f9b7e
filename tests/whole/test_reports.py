"""`log`, `stats` and `audit` side by side: they fit a terminal, and tell one story."""

import json
import re

import pytest
from agents import Agent, source_file
from hook_events import LOG
from real_hosts import Claude
from reports import stats
from scripted_model import Step


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize("command", [["stats"], ["stats", "--all"], ["log"], ["audit"]], ids=" ".join)
def test_each_report_fits_eighty_columns(command, has_data, user):
    if has_data:
        Agent(user).bash("make " + "long-target " * 20, LOG)
    report = user.cli(*command, NO_COLOR="1")
    assert 0 < max(map(len, report.split("\n"))) <= 80
    assert "\x1b" not in report


def with_real_usage(step):
    """The scripted model counts a request's tokens as a real one would."""
    return lambda request: Step(step.tool, step.arguments, len(json.dumps(request)) // 3)


def work_for_a_day(user, claude):
    user.write("app.log", LOG)
    reads = [Step("Read", {"file_path": str(user.write(f"m{n}.py", source_file(1500, f"m{n}")))}) for n in range(14)]
    steps = [claude.shell("cat app.log"), claude.shell("cat app.log; exit 1"), claude.shell("head -90 m0.py")]
    steps += [claude.shell("head -90 m0.py"), *reads, claude.ours("ctx_read", source="out-1", lines="1-9"), Step()]
    claude.ask("Port the exporter", *map(with_real_usage, steps))


@pytest.mark.needs("claude")
def test_audit_stats_and_the_log_tell_one_story_in_the_real_host(user, model):
    user.make_repository()
    claude = Claude(user, model)
    user.cli("install", "claude")
    work_for_a_day(user, claude)
    everywhere, audited = stats(user, "--all")["total"], json.loads(user.cli("audit", "--json"))["hosts"]["claude"]
    served = audited["served"]
    assert served["stats"] == everywhere
    assert re.findall(r"(?m)  (digests|repeats|compaction) ", user.cli("log")) == [
        "digests",
        "digests",
        "repeats",
        "repeats",
        "compaction",
    ]
    assert served["compactions"] == 1
    assert everywhere["compactions"] == 1
    assert audited["replayed"]["requests"] == 0
    assert audited["result_bytes"] == pytest.approx(everywhere["result_bytes"], rel=0.02)
    assert min(served["tokens_kept_out"].values()) > 0
    assert "loss" not in user.cli("audit") + user.cli("stats", "--all")


@pytest.mark.needs("claude")
def test_a_conversation_in_which_we_only_cost_is_called_a_loss(user, model):
    claude = Claude(user, model)
    user.cli("install", "claude")
    claude.ask("Hello", with_real_usage(claude.shell("echo hi")), with_real_usage(Step()))
    assert "(a loss)" in user.cli("audit")
    assert "(a loss)" in user.cli("stats", "--all")
