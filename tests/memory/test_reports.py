"""What the user sees of our work: `log`, `stats`, the status line and, for a conversation that we served, `audit`."""

import json
import re
import shutil
import sqlite3

import pytest
from agents import Agent, source_file
from real_hosts import Claude, merge_json
from scripted_model import Step
from support import MODULE, ROOT, noisy_log

import context_mode

TEXT, LOG = source_file(), noisy_log(400)
KEY = "ghp_" + "a1B2" * 9


def printed(user, *arguments, **options):
    done = user.run([*user.command, *arguments], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def stats(user, *arguments):
    return json.loads(user.cli("stats", "--json", *arguments))


@pytest.fixture
def agent(user):
    agent = Agent(user)
    agent.prompt("Port the exporter")
    return agent


def test_the_log_lists_changes_with_the_newest_last(user, agent):
    agent.bash("make test", LOG)
    agent.read("a.py", TEXT)
    agent.read("a.py", TEXT)
    rows = [re.split(r"  +", line.strip()) for line in user.cli("log").split("\n")[1:3]]
    assert [(row[0], row[2], row[3]) for row in rows] == [("1", "make test", "digests"), ("2", "Read a.py", "repeats")]
    assert rows[0][4] == "21 KB"


@pytest.mark.parametrize(
    ("command", "output"),
    [("make test", LOG), ("grep -rn total .", "".join(f"./src/shop/orders.py:{n}:total\n" for n in range(1, 60)))],
    ids=["digest", "tidied"],
)
def test_the_log_has_what_the_model_got_and_the_original(command, output, user, agent):
    given = agent.bash(command, output)
    assert printed(user, "log", "1").strip() == given.strip() != output.strip()
    assert printed(user, "log", "1", "--original") == output


def test_the_original_of_a_read_has_its_line_numbers(user, agent):
    whole = agent.read("a.py", TEXT)
    agent.read("a.py", TEXT)
    assert printed(user, "log", "1", "--original") == whole + "\n"


def test_a_compaction_is_in_the_log_with_the_conversation_up_to_then(user, agent):
    agent.did("Grep", "hit\n" * 6000, pattern="hit")
    agent.say("Going on.")
    recap = agent.recap()
    agent.prompt("A later request")
    user.cli("handoff")  # which archives that too
    assert "(the conversation)" in user.cli("log")
    assert printed(user, "log", "1").startswith(recap)
    original = printed(user, "log", "1", "--original")
    assert original.count("hit\n") == 6001
    assert "A later request" not in original


def test_the_log_is_masked_and_leaves_out_private_text(user, agent):
    for _ in range(2):
        agent.read("a.py", f"{TEXT}key = '{KEY}'\n# <private>my address</private>\n")
    assert "key = '[masked]'\n82\t# [private]" in printed(user, "log", "1", "--original")
    assert KEY.encode() not in user.stored_bytes()


def test_with_sessions_disabled_the_log_keeps_only_sizes(user, agent):
    user.env["CONTEXT_MODE_DISABLE"] = "sessions"
    for _ in range(2):
        agent.read("a.py", TEXT)
    assert "Read a.py" in user.cli("log")
    assert "`sessions` is disabled" in user.cli("log", "1", code=1)
    assert b"as agreed" not in user.stored_bytes()


def test_a_purge_empties_the_log(user, agent):
    for _ in range(2):
        agent.read("a.py", TEXT)
    user.cli("purge", "--yes")
    assert user.cli("log").startswith("No result has been changed")
    assert b"as agreed" not in user.stored_bytes()


def test_the_oldest_texts_go_when_the_cache_is_full_and_the_prompts_stay(user, agent):
    for n in range(8):
        agent.bash(f"grep -rn x{n} .", "".join(f"./src/shop/orders.py:{line}:x{n}\n" for line in range(1, 700)))
    (user.data / "tidied").unlink(missing_ok=True)
    user.env["CONTEXT_MODE_CACHE_MB"] = "3"
    user.started("startup", "s2")
    assert "has left the cache" in user.cli("log", "1", code=1)
    assert "699:x7" in printed(user, "log", "8")
    assert stats(user)["project"]["events"]["prompt"] == 1


@pytest.mark.parametrize("arguments", [["9"], ["--original"], ["9" * 30]])
def test_a_wrong_number_names_the_way_out(arguments, user):
    assert "context-mode log" in user.cli("log", *arguments, code=1)


def test_stats_give_the_share_of_all_results(user, agent):
    given = agent.bash("make test", LOG)
    agent.bash("cat a.py", TEXT)
    saved, whole = len(LOG) - len(given.encode()), len(LOG) + len(TEXT)
    assert stats(user)["conversation"]["result_bytes"] == whole
    assert f"kept out ({saved / whole:.0%})" in user.cli("stats")


def test_only_the_text_that_the_host_sends_is_charged(user, agent):
    user.started("startup", "left at once")
    assert stats(user)["project"]["fixed_bytes"] == context_mode.overhead_bytes(
        context_mode.CLAUDE, context_mode.Settings()
    )


def test_all_projects_have_a_row_and_so_has_the_day(user, agent):
    agent.bash("make test", LOG)
    (other := user.folder / "billing").mkdir()
    user.cli("run", stdin=LOG * 2, cwd=other)
    found = stats(user, "--all")
    assert [row["project"] for row in found["projects"]] == ["billing", "project"]
    assert [day["net_bytes"] for day in found["days"]] == [sum(row["net_bytes"] for row in found["projects"])]


def test_figures_from_an_earlier_release_claim_no_share(user, same_data):
    log = context_mode.project_at(str(user.project)).cache("sessions.db")
    context_mode.write_file(log, (ROOT / "tests/formats/2/sessions.db").read_bytes())
    context_mode.write_file(log.replace("sessions.db", "../../tidied"), b"")
    with sqlite3.connect(log) as old:
        old.execute("INSERT INTO ledger VALUES ('s1', 'Bash', 'withheld', 9000, 1)")
    old.close()
    numbers = stats(user)["project"]
    assert numbers["withheld_bytes"] == 9000
    assert numbers["result_bytes"] is None


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize("command", [["stats"], ["stats", "--all"], ["log"], ["audit"]], ids=" ".join)
def test_each_report_fits_eighty_columns(command, has_data, user):
    if has_data:
        Agent(user).bash("make " + "long-target " * 20, LOG)
    report = user.cli(*command, NO_COLOR="1")
    assert 0 < max(map(len, report.split("\n"))) <= 80
    assert "\x1b" not in report


def test_the_status_line_that_install_sets_shows_the_hosts_figure_and_ours(user, agent):
    agent.bash("make test", LOG)
    user.cli("install", "claude", "--statusline")
    user.cli("install", "claude")
    command = json.loads((user.home / ".claude/settings.json").read_text())["statusLine"]["command"]
    status = json.loads((ROOT / "tests/payloads/claude/statusline.json").read_text())
    status |= {"session_id": "s1", "workspace": {"project_dir": str(user.project)}}
    status["context_window"]["used_percentage"] = 42
    shown = user.run(["sh", "-c", command], json.dumps(status), cwd=user.home).stdout
    assert shown == "ctx: 42% full · 19 KB kept out of context\n"


@pytest.mark.parametrize("undo", [["install", "claude", "--no-statusline"], ["uninstall"]])
def test_our_status_line_can_be_taken_out(undo, user):
    merge_json(settings := user.home / ".claude/settings.json", model="mine")
    user.cli("install", "claude", "--statusline")
    user.cli(*undo)
    assert "statusLine" not in settings.read_text()


def test_the_users_own_status_line_stays(user):
    mine = {"type": "command", "command": "~/bin/mine.sh"}
    merge_json(settings := user.home / ".claude/settings.json", statusLine=mine)
    assert "Your own status line stays" in user.cli("install", "claude", "--statusline", "--replace")
    user.cli("uninstall")
    assert json.loads(settings.read_text()) == {"statusLine": mine}


def old_transcript(user):
    usage = {"input_tokens": 50_000, "output_tokens": 9}
    message = {"id": "m1", "role": "assistant", "usage": usage, "content": [{"type": "text", "text": "Done."}]}
    entry = {"type": "assistant", "sessionId": "s1", "cwd": str(user.project), "timestamp": "2026-01-05T10:00:00Z"}
    prompt = entry | {"type": "user", "uuid": "u1", "message": {"role": "user", "content": "Port the exporter"}}
    reply = entry | {"uuid": "u2", "parentUuid": "u1", "message": message}
    return user.write("../s1.jsonl", f"{json.dumps(prompt)}\n{json.dumps(reply)}\n")


def test_requests_from_before_we_came_in_are_not_charged(user, agent):
    served = json.loads(user.cli("audit", "--json", old_transcript(user)))["hosts"]["claude"]["served"]
    assert served["tokens_without_us"] == 50_000
    assert served["tokens_with_us"] == 50_000


@pytest.mark.parametrize(
    "content", [b"garbage" * 999, (ROOT / "tests/formats/2/sessions.db").read_bytes()], ids=["damaged", "older"]
)
def test_audit_neither_mends_nor_migrates_our_log(content, user, same_data):
    context_mode.write_file(context_mode.project_at(str(user.project)).cache("sessions.db"), content)
    user.cli("audit", old_transcript(user))
    assert [path.read_bytes() for path in user.data.rglob("sessions.db*")] == [content]


def test_the_status_line_names_broken_input(user):
    assert "needs the host's JSON" in user.cli("stats", "--line", stdin='{"session_id":', code=1)


def test_wide_characters_keep_a_row_of_the_log_in_line(user, agent):
    agent.bash("make " + "测" * 40, LOG)
    heading, row = user.cli("log").split("\n")[:2]
    assert len(row) + row.count("测") == len(heading)


def test_the_version_has_one_source():
    plugin, market = (
        json.loads((ROOT / f".claude-plugin/{name}.json").read_text()) for name in ("plugin", "marketplace")
    )
    assert plugin["version"] == market["plugins"][0]["version"] == context_mode.__version__


@pytest.mark.slow
def test_an_upgrade_says_from_what_to_what(user):
    user.cli("install", "zed")
    newer = shutil.copy(MODULE, user.temp)
    (user.temp / MODULE.name).write_text(MODULE.read_text().replace(f'= "{context_mode.__version__}"', '= "9.0.0"', 1))
    assert f"from {context_mode.__version__} to 9.0.0" in user.cli("upgrade", "--from", newer)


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
    assert ["(a loss)" in user.cli(*command) for command in (["audit"], ["stats", "--all"])] == [True, True]
