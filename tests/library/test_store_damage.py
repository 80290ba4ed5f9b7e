"""Work goes on where a database is damaged or gone, or the disk is full."""

import shutil

import pytest
from agents import agent_with_a_request
from databases import SCHEMAS, database
from support import handle, noisy_log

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
        replies.append(server.search("exporter", source="conversations"))
        assert "Port the exporter" in replies[-1]
        assert "source=" in replies[0]
        assert "4321: 4321" in replies[1]
        assert "Keep the ledger exact" in replies[2]
        return "\n".join(replies)

    agent_with_a_request(user)
    server.call("ctx_remember", content="Keep the ledger exact")
    work()
    path = database(user, name)
    path.write_bytes(broken := DAMAGES[damage](path.read_bytes()))
    assert work().count("was damaged") == 1
    assert "damaged" not in work()
    assert [aside.read_bytes() for aside in path.parent.glob("*.damaged-*[0-9a-f][0-9a-f]")] == [broken]


@pytest.mark.parametrize(
    "lose", [lambda path: path.write_bytes(b""), lambda path: path.unlink()], ids=["emptied", "missing"]
)
def test_decisions_survive_an_emptied_or_missing_file(lose, user, server):
    server.call("ctx_remember", content="Keep the ledger exact")
    lose(database(user, "decisions"))
    assert "Keep the ledger exact" in server.call("ctx_recall")


def test_a_store_removed_under_a_running_server_is_made_anew(user, server):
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
        assert reply.startswith("exit 3")
        assert "NOT STORED" in reply
        assert reply.endswith("the end")
    assert "could not be kept" in reply


def test_a_full_disk_gets_its_space_back_at_once(user):
    user.data.mkdir()
    mount = f"mount -t tmpfs -o size=40m none {user.data}"
    if not user.has("unshare") or user.run(["unshare", "-rm", "sh", "-c", mount]).returncode:
        pytest.skip("cannot mount a small file system")
    overfill = 'yes "$(seq -s " " 300)" | head -c 65000000 | "$@" run --intent x'
    script = f'{mount}; {overfill}; du -sk {user.data}; "$@" purge -y'
    said = user.run(["unshare", "-rm", "sh", "-c", script, "sh", *user.command]).stdout
    kilobytes_used = int(said.splitlines()[-2].split()[0])
    assert "NOT STORED" in said
    assert kilobytes_used < 1000
    assert "Purged" in said
