"""The trials of tests/helpers/stress.py at full size, and how soon nothing is left behind."""

import stress
from support import User


def cleanup_time(user, ending):
    through_client = ["sh", "-c", '"$@"; :', "sh", *user.command, "serve"] if ending == "SIGKILL" else None
    server = user.serve(command=through_client)
    elapsed = stress.end_a_run(user, server, ending)
    server.close()
    return elapsed


def run(user, _):
    for ending in [*stress.ENDINGS, "SIGKILL"]:
        print(f"nothing left {cleanup_time(User(user.folder / ending), ending):.2f} s after {ending}", flush=True)
    for kind in stress.FLOODS:
        print(f"{kind}: {stress.flood(User(user.folder / kind), kind)}", flush=True)
    print(stress.kills(User(user.folder / "kills"), 200), flush=True)
    late = stress.crowd(user, servers=4, hooks=64, rounds=20)
    print(f"Every event and every shrunk output is stored; {late} hooks ran out of time and let an output through")
