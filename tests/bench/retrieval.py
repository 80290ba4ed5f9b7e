"""Whether the answer is in the first reply, ranking quality, and what survives of a web page."""

import functools
import json
import math
import re
import statistics
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from support import UNTHROTTLED, User, handle


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def ask_docs(server, folder):
    """Indexes a docs set and asks its questions; gives the questions missed and the replies' sizes."""
    server.call("ctx_index", path=str(folder / "docs"), source="docs")
    questions = json.loads((folder / "questions.json").read_bytes())
    replies = [server.search(question["query"]) for question in questions]
    missed = [question["query"] for question, reply in zip(questions, replies) if question["answer"] not in reply]
    return missed, [len(reply.encode()) for reply in replies]


def discounted(gains):
    return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(gains[:10]))


def ndcg(server, folder):
    for document in json_lines(folder / "docs.jsonl"):
        text = f"# {' '.join(document['title'].split())}\n\n{document['text']}\n"
        server.call("ctx_index", content=text, source=f"doc-{document['id']}")
    gains = {}
    for row in (folder / "qrels.tsv").read_text().splitlines()[1:]:
        query, document, gain = row.split("\t")
        gains.setdefault(query, {})[document] = int(gain)
    scores = []
    for query in json_lines(folder / "queries.jsonl"):
        ranked = dict.fromkeys(re.findall(r'^\[source="doc-(\w+)"', server.search(query["text"], limit=10), re.M))
        judged = gains[str(query["id"])]
        ideal = discounted(sorted(judged.values(), reverse=True))
        scores.append(discounted([judged.get(document, 0) for document in ranked]) / ideal)
    return statistics.mean(scores)


def visible(markdown):
    return " ".join(re.sub(r"\]\([^)\s]*\)|[`\\\[\]]", "", markdown).split())


def check_pages(server, folder):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        for page in json.loads((folder / "pages.json").read_bytes()):
            reply = server.call("ctx_fetch_and_index", url=f"http://127.0.0.1:{site.server_port}/{page['file']}")
            text = visible(server.read_all(handle(reply)))
            lost = [item for item in page["must_keep"] if visible(item) not in text]
            kept = [item for item in page["must_drop"] if visible(item) in text]
            print(f"{page['file']:40} must_keep lost: {lost or 'none'}; must_drop kept: {kept or 'none'}")
        site.shutdown()


def run(user, options):
    for folder in sorted((options.corpus / "retrieval").iterdir()):
        server = User(user.folder / folder.name).serve(**UNTHROTTLED)
        if (folder / "qrels.tsv").exists():
            print(f"{folder.name}: nDCG@10 {ndcg(server, folder):.3f}")
        else:
            missed, sizes = ask_docs(server, folder)
            print(f"{folder.name}: {len(sizes) - len(missed)} of {len(sizes)}, mean {statistics.mean(sizes):.0f} B")
            print(f"  missed: {missed}")
        server.close()
    check_pages(user.serve(), options.corpus / "pages")
