"""The trials of tests/stress.py at full size, and how soon nothing is left behind."""

import os
import signal
import time

import stress
from support import User, eventually, is_alive


def cleanup_time(user, ending):
    through_client = ["sh", "-c", '"$@"; :', "sh", *user.command, "serve"] if ending == "SIGKILL" else None
    server = user.serve(command=through_client)
    code = "sleep 300 & a=$!; setsid sleep 300 & echo $$ $a $! > new; mv new pids; wait"
    key = server.start_call("ctx_execute", language="shell", code=code, timeout=1000 if ending == "timeout" else 0)
    eventually((user.project / "pids").exists)
    started, pids = time.monotonic() + (ending == "timeout"), (user.project / "pids").read_text().split()
    if ending == "cancel":
        server.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": key}})
    elif ending == "end of input":
        server.process.stdin.close()
    elif ending != "timeout":
        server.process.send_signal(getattr(signal, ending))
    eventually(lambda: not any(map(is_alive, pids)) and not os.listdir(user.temp))
    elapsed = time.monotonic() - started
    server.close()
    return elapsed


def run(user, _):
    for ending in "cancel", "timeout", "end of input", "SIGINT", "SIGTERM", "SIGKILL":
        print(f"nothing left {cleanup_time(User(user.folder / ending), ending):.2f} s after {ending}", flush=True)
    for kind in stress.FLOODS:
        print(f"{kind}: {stress.flood(User(user.folder / kind), kind)}", flush=True)
    print(stress.kills(User(user.folder / "kills"), 200), flush=True)
    print(stress.crowd(user, servers=4, hooks=64, rounds=20))
