"""Trials of the data's safety. The tests run them small, and `bench soak` at full size."""

import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from support import eventually, handle, is_alive, noisy_log

MEMORY_CAP = 300_000_000
FLOODS = {
    "lines": "yes '2026-01-05 10:00:00 INFO served a request in some ms' | head -c {size}; echo; echo the final line",
    "yes": "yes",
    "one line": "head -c {line} /dev/zero | tr '\\0' x; echo; echo the final line",
}
ENDINGS = ["cancel", "timeout", "end of input", "SIGINT", "SIGTERM"]
# A script with two children, one outside its group. It writes the three process ids to the file `pids`.
FAMILY = "sleep 300 & a=$!; (command -v setsid >/dev/null && exec setsid sleep 300; exec sleep 300) & "
FAMILY += "echo $$ $a $! > pids.tmp; mv pids.tmp pids; wait"
FAMILY_SECONDS = 1.5


def started_family(user):
    """Waits until `FAMILY` runs, and gives its process ids."""
    eventually((user.project / "pids").exists)
    return (user.project / "pids").read_text().split()


def assert_nothing_is_left(user, pids):
    eventually(lambda: not any(map(is_alive, pids)))
    eventually(lambda: not os.listdir(user.temp))


def end_a_run(user, server, ending):
    """Ends a script that has children, one outside its group. Gives the seconds until nothing is left."""
    wait = FAMILY_SECONDS if ending == "timeout" else 0
    key = server.start_call("ctx_execute", language="shell", code=FAMILY, timeout=wait * 1000)
    pids = started_family(user)
    ended = time.monotonic() + wait
    if ending == "cancel":
        server.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": key}})
    elif ending == "end of input":
        server.process.stdin.close()
    elif ending != "timeout":
        server.process.send_signal(getattr(signal, ending))
    assert_nothing_is_left(user, pids)
    return time.monotonic() - ended


def count(user, database, query):
    """The one value that a query gives. `database` is a glob in the data folder."""
    with closing(sqlite3.connect(next(user.data.glob(database)))) as connection:
        return connection.execute(query).fetchone()[0]


def crowd(user, servers, hooks, rounds):
    """Servers and hooks write to one project at once. Every fourth hook has an output to store.

    Returns how many of those hooks ran out of time, and so let the output through whole.
    """
    clients, log = [user.serve() for _ in range(servers)], noisy_log(300)
    handles, late = [], 0
    for turn in range(rounds):
        keys = [
            client.start_call("ctx_execute", language="shell", code=f"seq 4000; echo round {turn}")
            for client in clients
        ]
        commands = [(f"touch file-{turn}-{n}; make", log * (n % 4 == 0)) for n in range(hooks)]
        with ThreadPoolExecutor(hooks) as pool:
            answers = list(pool.map(lambda command: user.bash(*command), commands))
        handles += [handle(client.text(key)) for client, key in zip(clients, keys)]
        swapped = [answer["updatedToolOutput"] for answer in answers[::4] if "updatedToolOutput" in answer]
        handles += [handle(output["stdout"]) for output in swapped]
        late += hooks // 4 - len(swapped)
    events = json.loads(user.cli("stats", "--json"))["project"]["events"]["changed"]
    stored = count(user, "projects/*/store.db", "SELECT group_concat(label) FROM sources").split(",")
    assert events == hooks * rounds, f"{events} events"
    assert len(stored) <= (servers + hooks // 4) * rounds, f"{len(stored)} outputs"
    assert len(set(handles)) == len(handles), handles
    assert set(handles) <= set(stored), set(handles) - set(stored)
    assert late <= user.errors().count("posttooluse"), "a hook gave up and did not log it"
    return late


def kills(user, times):
    """Kills a server at a random moment while it writes, again and again."""
    chance, decisions, outputs = random.Random(7), [], {}
    for turn in range(times):
        server = user.serve()
        server.request("ping")
        killer = threading.Timer(chance.uniform(0.01, 0.25), server.process.kill)
        killer.start()
        try:
            for n in range(10_000):
                text = f"Decision {turn} of {n}"
                keys = (
                    server.start_call("ctx_remember", content=text),
                    server.start_call("ctx_index", content=f"{text}\n" * 3000),
                )
                assert "Remembered" in server.text(keys[0])
                decisions.append(text)
                outputs[handle(server.text(keys[1]))] = text
                outputs[handle(server.shell(f"yes {text} | head -3000"))] = text
        except (EOFError, BrokenPipeError):
            killer.join()
        server.close()
    for path in [*user.data.glob("*/*.db"), *user.data.glob("*/*/*.db")]:
        assert count(user, str(path.relative_to(user.data)), "PRAGMA integrity_check") == "ok"
    listed, server = user.cli("memory", "list"), user.serve()
    assert decisions, "no decision was acknowledged"
    for text in decisions:
        assert f"] {text}\n" in listed, f"{text} is lost"
    assert not list(user.data.rglob("*damaged*")), "a database was set aside"
    for label, text in outputs.items():
        assert server.call("ctx_read", source=label, lines="3000").endswith(f"3000: {text}"), f"{label} is cut short"
    return f"{times} kills; {len(decisions)} decisions and {len(outputs)} outputs acknowledged, all there"


def flood(user, kind, size=200_000_000, line=50_000_000, timeout=0):
    """A very large output, with the server's data segment capped and pings going on."""
    server = user.serve(
        command=["sh", "-c", f'ulimit -d {MEMORY_CAP // 1024}; exec "$@"', "sh", *user.command, "serve"]
    )
    key = server.start_call(
        "ctx_execute", language="shell", code=FLOODS[kind].format(size=size, line=line), timeout=timeout
    )
    slowest = 0
    while not any(message.get("id") == key for message in server.unclaimed):
        asked = time.monotonic()
        assert server.request("ping")["result"] == {}
        slowest = max(slowest, time.monotonic() - asked)
        time.sleep(0.05)
    reply = server.text(key, error=kind == "yes")
    assert 'source="' in reply, reply[:300]
    assert len(reply.encode()) <= 4096, f"{len(reply.encode())} bytes"
    if kind != "yes":
        assert reply.endswith(": the final line"), reply[-300:]
    peak = server.memory() if os.path.exists("/proc") else 0
    server.close()
    return f"{reply.splitlines()[0]}; peak {peak / 1e6:.0f} MB, slowest ping {slowest:.2f} s"


def hold_lock(path):
    """Another process that holds the write lock until its input closes."""
    code = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('BEGIN IMMEDIATE'); "
    code += "print(flush=True); input()"
    holder = subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    holder.stdout.readline()
    return holder
