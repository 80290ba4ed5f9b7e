"""Nothing is lost: crowds, kills, damage, full disks, caps and older formats."""

import re
import shutil
import sqlite3
import sys

import pytest
import stress
from support import ROOT, eventually, handle, noisy_log

import context_mode

SCHEMAS = {
    "store": context_mode.STORE,
    "index": context_mode.INDEX,
    "sessions": context_mode.SESSIONS,
    "decisions": context_mode.MEMORY,
}


def database(user, name):
    return next(user.data.glob("decisions/*.db" if name == "decisions" else f"projects/*/{name}.db"))


@pytest.mark.slow
def test_many_writers_at_once(user):
    stress.crowd(user, servers=4, hooks=16, rounds=2)


@pytest.mark.slow
def test_kills_during_writes(user):
    stress.kills(user, 12)


@pytest.mark.parametrize("kind", stress.FLOODS)
def test_floods(kind, user):
    stress.flood(user, kind, size=20_000_000, line=12_000_000, timeout=5 if kind == "yes" else 0)


def test_writers_wait_for_a_lock(user):
    servers = [user.serve() for _ in range(4)]
    servers[0].call("ctx_index", content="first")
    holder = stress.hold_lock(database(user, "store"))
    keys = [server.start_call("ctx_execute", language="shell", code="seq 9000") for server in servers]
    assert all(server.request("ping")["result"] == {} for server in servers)
    holder.communicate(b"\n")
    assert len({handle(server.text(key)) for server, key in zip(servers, keys)}) == 4


DAMAGES = {
    "garbage": lambda data: b"garbage" * 900,
    "cut short": lambda data: data[:5000],
    "bad pages": lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_damaged_database_is_set_aside_and_the_agent_told_once(name, damage, user, server):
    def work():
        replies = [server.shell("seq 9000"), server.search("4321"), server.call("ctx_recall"), server.call("ctx_stats")]
        assert "source=" in replies[0] and "4321: 4321" in replies[1] and "Keep the ledger exact" in replies[2]
        return "\n".join(replies)

    server.call("ctx_remember", content="Keep the ledger exact")
    work()
    path = database(user, name)
    path.write_bytes(broken := DAMAGES[damage](path.read_bytes()))
    assert work().count("was damaged") == 1 and "damaged" not in work()
    assert [aside.read_bytes() for aside in path.parent.glob("*.damaged-*[0-9a-f][0-9a-f]")] == [broken]


@pytest.mark.parametrize("lose", [lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_decisions_survive_an_emptied_or_missing_file(lose, user, server):
    server.call("ctx_remember", content="Keep the ledger exact")
    lose(database(user, "decisions"))
    assert "Keep the ledger exact" in server.call("ctx_recall")


def test_a_store_removed_under_a_running_server(user, server):
    server.shell("seq 9000")
    shutil.rmtree(user.data)
    assert "the store was removed" in server.search("4321")
    assert "4321: 4321" in server.search("4321", source=handle(server.shell("seq 9000")))
    assert "[OK] The store" in server.call("ctx_doctor")


@pytest.mark.slow
def test_the_result_comes_back_where_nothing_can_be_stored(user):
    log = user.write("app.log", noisy_log(60_000))
    unwritable = user.serve(CONTEXT_MODE_DIR=str(log / "data"))
    # No file may grow past 100 KB, as on a disk that is nearly full.
    full = user.serve(command=["sh", "-c", 'ulimit -f 200; exec "$@"', "sh", *user.command, "serve"])
    for server in unwritable, full:
        reply = server.shell("cat app.log; echo the end; exit 3", error=True)
        assert reply.startswith("exit 3") and "NOT STORED" in reply and reply.endswith("the end")
    assert "could not be kept" in reply


@pytest.mark.slow
def test_the_cache_keeps_its_cap_and_returns_space(user):
    server = user.serve(CONTEXT_MODE_CACHE_MB="3")
    server.call("ctx_remember", content="Keep the ledger exact")
    labels = [handle(server.shell(f"seq {n} 100000")) for n in range(12)]
    for n in range(5):
        user.claude("UserPromptSubmit", prompt=f"Look at this {n}: " + "data " * 200_000)
    assert len(user.stored_bytes()) < 3_200_000 and "Keep the ledger" in server.call("ctx_recall")
    is_kept = [f'"{label}"' in server.call("ctx_read") for label in labels]
    assert is_kept == sorted(is_kept) and not is_kept[0] and is_kept[-2]


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_database_from_a_newer_release_is_left_alone(name, user, server):
    server.call("ctx_remember", content="Keep the ledger exact")
    server.search("1", source=handle(server.shell("seq 9000")))
    with sqlite3.connect(path := database(user, name)) as connection:
        connection.execute("PRAGMA user_version = 99")
    connection.close()
    before = path.read_bytes()
    assert server.shell("seq 9000").startswith("exit 0 · 9,000 lines")
    assert "from a newer release" in user.cli("doctor", code=1) and path.read_bytes() == before


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/formats").iterdir()), ids=lambda path: path.name)
def test_every_released_format_opens_whole(folder, user, same_data):
    """A new migration needs a new folder of small databases with the same content."""
    project = context_mode.project_at(str(user.project))
    for name in SCHEMAS:
        path = context_mode.memory_path(project) if name == "decisions" else project.cache(f"{name}.db")
        context_mode.write_file(path, (folder / f"{name}.db").read_bytes())
    (user.data / "tidied").touch()
    assert "replaced by #2] Use CSV" in user.cli("memory", "list") and "constraint: Use Parquet" in user.started(
        "startup", "new"
    )
    assert "3: Uploads are tried three times." in user.cli("read", "guide") and "three times" in user.cli(
        "search", "upload"
    )
    assert "Migrate the exporter" in user.started("resume")


def test_a_released_log_of_changes_opens_whole(user, same_data):
    log = context_mode.project_at(str(user.project)).cache("sessions.db")
    context_mode.write_file(log, (ROOT / "tests/formats/3/sessions.db").read_bytes())
    (user.data / "tidied").touch()
    assert user.cli("log", "1", "--original").startswith("def export(): ...\n")


def test_a_released_archive_opens_whole(user, same_data):
    """Its transcript is gone, so the archive is all that there is."""
    project = context_mode.project_at(str(user.project))
    for name in "store.db", "purged.json":
        context_mode.write_file(project.cache(name), (ROOT / "tests/formats/3" / name).read_bytes())
    (user.data / "tidied").touch()
    recap = user.cli("handoff", "sample")
    assert "## The user\nPort the exporter\n#== not a heading\n" in recap and "> Snappy, or zstd?" in recap
    assert "FAILED test_totals" in user.cli("read", "conversation:sample", re.search(r"exit 1 \[(.*)\]", recap)[1])
    assert "· the agent]" in user.cli("search", "snappy", "--source", "conversations")
    assert context_mode.purged_until(context_mode.purge_times(project), "gone") > 0


def test_the_newest_format_has_its_sample():
    for name, schema in SCHEMAS.items():
        versions = [int.from_bytes(path.read_bytes()[60:64]) for path in ROOT.glob(f"tests/formats/*/{name}.db")]
        assert set(versions) == set(range(1, len(schema.migrations) + 1))


def test_a_projects_key_never_changes():
    """It names the files that hold users' decisions."""
    assert context_mode.Project("", "", "/home/user/shop", True).key == "shop-cf1caf9a1f3baad5"


@pytest.mark.skipif(sys.platform == "win32", reason="no such modes")
def test_files_are_private_and_the_project_stays_clean(user, server):
    user.cli("install", "claude")
    server.call("ctx_remember", content="Keep the ledger exact")
    server.search("1", source=handle(server.shell("seq 9000")))
    user.bash("make", noisy_log())
    user.hook("posttooluse", "{")
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in [user.data, *user.data.rglob("*")]} == {
        (True, 0o700),
        (False, 0o600),
    }
    assert not list(user.project.iterdir())


def test_the_next_start_removes_what_a_killed_server_left(user, server):
    living = user.serve()
    for one in server, living:
        one.shell("seq 400000; sleep 5", background=True, until="400000")
    server.process.kill()
    server.process.wait()
    assert len(list(user.temp.iterdir())) == 2
    user.serve()
    eventually(lambda: len(list(user.temp.iterdir())) == 1)


def test_a_handle_names_one_output_in_all_projects(user, server):
    labels = [
        handle(user.cli("run", stdin=noisy_log(failure=f"ERROR {at.name}"), cwd=at)) for at in (user.temp, user.project)
    ]
    assert "ERROR temp" in server.read_all(labels[0]) and "ERROR project" in server.read_all(labels[1])


def test_a_store_from_a_newer_release_stops_neither_the_cap_nor_a_search(user):
    user.cli("run", stdin=noisy_log(), cwd=user.temp)
    with sqlite3.connect(database(user, "store")) as connection:
        connection.execute("PRAGMA user_version = 99")
    connection.close()
    server = user.serve(CONTEXT_MODE_CACHE_MB="3")
    for n in range(12):
        server.shell(f"seq {n} 100000")
    assert len(user.stored_bytes()) < 3_500_000
    everywhere = server.search("99999", project="global")
    assert "# In this project" in everywhere and "from a newer release" in everywhere


def test_a_full_disk_gets_its_space_back_at_once(user):
    user.data.mkdir()
    mount = f"mount -t tmpfs -o size=40m none {user.data}"
    if not user.has("unshare") or user.run(["unshare", "-rm", "sh", "-c", mount]).returncode:
        pytest.skip("cannot mount a small file system")
    script = (
        f'{mount}; yes "$(seq -s " " 300)" | head -c 65000000 | "$@" run --intent x; du -sk {user.data}; "$@" purge -y'
    )
    said = user.run(["unshare", "-rm", "sh", "-c", script, "sh", *user.command]).stdout
    assert "NOT STORED" in said and int(said.splitlines()[-2].split()[0]) < 1000 and "Purged" in said


def test_the_oldest_source_of_all_projects_goes_first(user):
    older, newer = (user.serve(cwd=folder, CONTEXT_MODE_CACHE_MB="4") for folder in (user.temp, user.project))
    older.shell("seq 200000")
    labels = [handle(newer.shell("seq 200000")) for _ in range(2)]
    assert "Nothing is stored" in older.call("ctx_read") and labels[-1] in newer.call("ctx_read")


def test_a_folder_does_not_hold_its_longer_namesake(user):
    assert context_mode.is_inside(f"{user.project}/a", str(user.project))
    assert not context_mode.is_inside(f"{user.project}-old/a", str(user.project))


def test_blocks_end_where_lines_end():
    blocks = list(context_mode.as_blocks(context_mode.slices(noisy_log())))
    assert len(blocks) > 1 and all(block.endswith("\n") for block in blocks) and "".join(blocks) == noisy_log()
