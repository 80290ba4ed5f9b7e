"""Nothing is lost under crowds of writers, kills and floods of output."""

import pytest
import stress
from databases import SOME_OUTPUT, database
from support import handle


@pytest.mark.slow
def test_many_writers_at_once(user):
    assert stress.crowd(user, servers=4, hooks=16, rounds=2) == 0


@pytest.mark.slow
def test_kills_during_writes(user):
    stress.kills(user, 12)


@pytest.mark.parametrize("kind", stress.FLOODS)
def test_a_flood_of_output_is_stored_in_bounded_memory(kind, user):
    stress.flood(user, kind, size=20_000_000, line=12_000_000, timeout=5 if kind == "yes" else 0)


def test_writers_wait_for_a_lock(user):
    servers = [user.serve() for _ in range(4)]
    servers[0].call("ctx_index", content="first")
    holder = stress.hold_lock(database(user, "store"))
    keys = [server.start_call("ctx_execute", language="shell", code=SOME_OUTPUT) for server in servers]
    for server in servers:
        assert server.request("ping")["result"] == {}
    holder.communicate(b"\n")
    labels = {handle(server.text(key)) for server, key in zip(servers, keys)}
    assert len(labels) == 4
