"""What was said is taken in unasked, lasts until the user says otherwise, and is found from any project on request."""

import pytest
from agents import Agent, agent_with_some_work, searched, source_file
from real_hosts import merge_json
from support import START, UNTHROTTLED, User, eventually, noisy_log

YEAR = 365 * 86400


def patched(user, code):
    return [*user.command[:-1], START.replace("sys.exit(", f"{code}; sys.exit(")]


def a_year_later(user):
    user.command = patched(user, f"import time; now = time.time; time.time = lambda: now() + {YEAR}")


@pytest.fixture
def agent(user):
    return agent_with_some_work(user)


def test_the_server_takes_conversations_in_without_being_asked(user, agent):
    user.serve(
        command=[*patched(user, "context_mode.FIRST_INTAKE_SECONDS = context_mode.INTAKE_SECONDS = 0.1"), "serve"]
    )
    eventually(lambda: b"rounds half to even" in user.stored_bytes())
    agent.say("A later remark")
    eventually(lambda: b"A later remark" in user.stored_bytes())


def test_the_server_takes_in_the_last_words_as_it_ends(user, agent):
    agent.prompt()
    server = user.serve()
    server.initialize()
    server.close_input()
    server.process.wait()
    assert b"rounds half to even" in user.stored_bytes()


def test_a_conversation_in_any_project_has_the_others_taken_in(user, agent):
    agent.prompt()
    user.hook("sessionstart", {"session_id": "new", "cwd": str(user.temp)})
    assert b"rounds half to even" in user.stored_bytes()


def test_a_year_after_its_transcript_has_gone_the_words_are_found_and_shown(user, agent):
    agent.did("Bash", noisy_log(30_000), command="./import --all")
    user.cli("history")
    agent.path.unlink()
    a_year_later(user)
    user.cli("run", stdin=noisy_log(), CONTEXT_MODE_CACHE_MB="1")
    assert b"served request 29999" not in user.stored_bytes()
    assert "The ledger rounds half to even." in user.cli("history", "ledger")
    assert "The ledger rounds half to even." in user.serve().search("ledger", source="conversations")
    assert "- `./import --all` [" in user.cli("history", "--show", "s1")


LIMITS = {
    "keep_days": lambda user: user.write(user.data / "config.toml", "keep_days = 90\n"),
    "the host's": lambda user: merge_json(user.home / ".claude/settings.json", cleanupPeriodDays=90),
    "purge": lambda user: user.cli("purge", "--yes"),
}


@pytest.mark.parametrize("has_transcript", [True, False])
@pytest.mark.parametrize("limit", LIMITS)
def test_by_the_users_limit_they_are_gone_from_every_file(limit, has_transcript, user, agent):
    assert "ledger" in user.cli("history", "rounds")
    if not has_transcript:
        agent.path.unlink()
    LIMITS[limit](user)
    a_year_later(user)
    user.hook("sessionstart", {"session_id": "new", "cwd": str(user.temp)})
    assert [word for word in (b"rounds", b"parquet", b"quota") if word in user.stored_bytes()] == []
    assert "ledger" not in user.cli("history", "--all", "rounds")


def test_a_damaged_index_costs_no_word(user, agent):
    user.cli("history", "ledger")
    agent.path.unlink()
    index = next(user.data.glob("projects/*/history-index.db"))
    index.write_bytes(index.read_bytes()[:4096].ljust(index.stat().st_size, b"\xff"))
    assert "rounds half to even" in user.cli("history", "ledger")


def test_a_damaged_page_of_the_history_costs_only_what_was_on_it(user, agent):
    for n in range(60):
        agent.say(f"Remark {n}. " + "It goes on. " * 50)
    user.cli("history")
    agent.path.unlink()
    path = next(user.data.glob("projects/*/history.db"))
    data = path.read_bytes()
    start = data.index(b"Remark 30.") // 4096 * 4096
    path.write_bytes(data[:start] + b"\xff" * 4096 + data[start + 4096 :])
    assert "Remark 59." in user.cli("history", "Remark", "59")
    page = user.cli("history", "--show", "s1")
    assert "rounds half to even" in page
    assert "*Something is missing here.*" in page
    user.cli("purge", "--yes", "--session", "s1")
    assert b"Remark" not in user.stored_bytes()


@pytest.fixture
def elsewhere(user):
    other = User(user.folder)
    other.project = user.folder / "zoo"
    other.project.mkdir()
    Agent(other, session="s2").write("user", "Feed the penguins at noon")
    return other.project


def test_another_projects_conversations_are_searched_only_on_request(elsewhere, user, agent, server):
    for source in "", "conversations":
        assert "at noon" not in server.search("penguins", source=source)
        assert "the user · in zoo]\n2: Feed the penguins at noon" in server.search(
            "penguins", source=source, project="global"
        )
    assert "at noon" not in server.search("penguins", project="global", until="2020")
    assert "at noon" in server.call("ctx_read", source="conversation:s2")


@pytest.mark.parametrize("switch", ["enabled = false", "disable = ['sessions']"])
def test_a_project_that_is_switched_off_is_never_taken_in(switch, elsewhere, user, agent):
    user.write(user.data / "config.toml", f"[projects.'{elsewhere}']\n{switch}\n")
    assert "at noon" not in user.serve().search("penguins", project="global")
    assert "penguins" not in user.cli("history", "--all")
    assert "`disable`" in user.serve().search("penguins", source="conversations", project=str(elsewhere), error=True)
    assert b"penguins" not in user.stored_bytes()


def test_a_folders_settings_hold_for_its_own_conversations_only(user, agent):
    user.make_repository()
    for name in "scratch", "off":
        other = Agent(user, session=name)
        other.folder = user.write(f"{name}/a", "").parent
        other.write("user", f"A request in {name}")
        other.last_wrote(days_ago=3)
    agent.last_wrote(days_ago=40)
    tables = {"scratch": "keep_days = 7", "off": "enabled = false"}
    user.write(user.data / "config.toml", "".join(f"[projects.'{user.project / k}']\n{v}\n" for k, v in tables.items()))
    user.cli("history")
    agent.path.unlink()
    listed = user.cli("history", cwd=user.project / "scratch")
    assert "Port the exporter" in listed
    assert "in scratch" in listed
    assert b"in off" not in user.stored_bytes()


def test_what_was_purged_stays_so_after_a_rename(user, agent):
    user.make_repository()
    user.cli("history")
    user.cli("purge", "--yes")
    user.project = user.project.rename(user.folder / "renamed")
    assert "exporter" not in user.cli("history", "--all")


@pytest.mark.parametrize("option", ["--project", "--session"])
def test_a_project_that_is_gone_can_be_purged(option, elsewhere, user):
    elsewhere.rmdir()
    assert "penguins" in user.cli("history", "--all")
    user.cli("purge", "--yes", option, elsewhere if option == "--project" else "s2")
    assert "penguins" not in user.cli("history", "--all")
    assert b"penguins" not in user.stored_bytes()


def test_another_projects_history_is_under_this_ones_rules_too_and_needs_its_id(elsewhere, user, server):
    other = Agent(user, session="s3")
    other.folder = elsewhere
    other.did("Read", "the quokka code is 7731", file_path=str(user.home / "keys.txt"))
    assert "7731" in server.search("quokka", project="global")
    user.write(".claude/settings.json", {"permissions": {"deny": [f"Read(/{user.home}/keys.txt)"]}})
    assert "7731" not in server.search("quokka", project="global")
    assert "7731" not in server.call("ctx_read", source="conversation:s3", grep="code.*")
    assert "No source" in server.call("ctx_read", source="conversation:s", error=True)


def test_symbols_are_found(user, agent):
    agent.write("user", "What does a ==> b mean?")
    assert "a ==> b" in searched(user, "==>")


def test_what_was_said_comes_before_a_read_and_an_exact_error_before_both(user, agent):
    agent.did("Read", "retry backoff jitter policy\n" * 5 + source_file(), file_path="a.py")
    agent.say("We chose jitter for the retry policy, as the backoff alone made them collide.")
    agent.did("Bash", "error: retry policy has no jitter", command="make")
    assert "· the agent]" in searched(user, "why jitter in the retry backoff").partition("\n")[0]
    assert "· a call of Bash]" in searched(user, "retry policy has no jitter").partition("\n")[0]


def test_an_answer_is_found_by_the_words_of_its_question(user, agent):
    agent.write("user", "Which database shall the invoices use?")
    agent.say("Postgres.")
    assert "Postgres." in searched(user, "database for invoices")


def test_a_date_in_the_query_picks_among_like_conversations(user):
    for month in "03", "05", "07":
        Agent(user, session=month).write("user", f"Deploy build {month}", timestamp=f"2026-{month}-09T12:00:00Z")
    assert searched(user, "what did we deploy in May 2026").startswith('[source="conversation:05"')


def test_a_reply_fills_its_room(user, agent):
    for name in "abcdefghijklmnopqrstuvwxyz":
        agent.say(f"The queue {name * 3} is drained " + "and is then looked at again " * 6)
    assert 3000 < len(user.serve(**UNTHROTTLED).search("queue drained", source="conversations")) < 4000
