"""What `audit` finds in a folder of real transcripts, and what that costs."""

import resource
import time


def run(user, options):
    if not options.transcripts:
        print("skipped: it needs --transcripts")
        return
    started = time.perf_counter()
    print(user.cli("audit", options.transcripts))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
    print(f"{time.perf_counter() - started:.1f} s, at most {peak:.0f} MB")
