"""Whether the wanted definition is in the first reply, over whole source trees. The questions are model-written."""

import statistics
from pathlib import Path

from support import UNTHROTTLED, User

QUESTIONS = [line.split(" | ") for line in Path(__file__).with_name("code_questions.txt").read_text().splitlines()]


def run(user, options):
    if not options.repositories:
        print("skipped: it needs --repositories")
        return
    found, sizes = {"name": [], "words": []}, []
    for repository in dict.fromkeys(row[0] for row in QUESTIONS):
        server = User(user.folder / repository).serve(**UNTHROTTLED)
        server.call("ctx_index", path=str(options.repositories / repository), source=repository)
        for _, kind, query, signature in (row for row in QUESTIONS if row[0] == repository):
            reply = server.search(query)
            found[kind].append(signature in reply)
            sizes.append(len(reply.encode()))
            if signature not in reply:
                print(f"  missed: {query}")
        server.close()
    for kind, hits in found.items():
        print(f"By {kind}: {sum(hits)} of {len(hits)}")
    print(f"Mean reply: {statistics.mean(sizes):.0f} B")
