"""An agent in Claude Code, played through the real hooks, with a transcript kept as that host keeps it."""

import itertools
import json
import os
import time
from datetime import UTC, datetime


def row_of(entry):
    """A transcript's entry in the form in which our mod in Claude Code sends it to the hook."""
    content = entry["message"]["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {
        "role": entry["type"],
        "handle": entry["uuid"],
        "text": "".join(block.get("text", "") for block in blocks),
        "toolUses": [{"tool_use_id": b["id"], "tool": b["name"], "input": b["input"]} for b in blocks if "input" in b],
        "toolResults": [
            {"tool_use_id": b["tool_use_id"], "text": b["content"] if isinstance(b["content"], str) else ""}
            for b in blocks
            if b["type"] == "tool_result"
        ],
    }


def content_of(row):
    """The reverse of `row_of`: the content of a transcript's entry."""
    uses = [
        {"type": "tool_use", "id": u["tool_use_id"], "name": u["tool"], "input": u["input"]} for u in row["toolUses"]
    ]
    results = row.get("toolResults", [])
    answers = [{"type": "tool_result", "tool_use_id": r["tool_use_id"], "content": r["text"]} for r in results]
    return uses + answers or row["text"]


class Agent:
    """`name` is a subagent's id. Each call is a reply of the model, unless it is made `together` with the last."""

    def __init__(self, user, name="", kind="general-purpose", session="s1"):
        self.user, self.session, self.folder = user, session, user.project
        self.main = user.home / ".claude/projects/p" / f"{session}.jsonl"
        self.path = self.main.with_suffix("") / "subagents" / f"agent-{name}.jsonl" if name else self.main
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        self.fields = {"transcript_path": str(self.main), **({"agent_id": name, "agent_type": kind} if name else {})}
        self.ids, self.leaf, self.reply = itertools.count(), None, 0
        self.rows = []  # the model's context, as the mod would send it

    def write(self, kind, content=None, **more):
        """Adds an entry to the transcript. No hook sees it."""
        entry = {"parentUuid": self.leaf, "type": kind, "uuid": f"u{next(self.ids)}", "sessionId": self.session}
        entry |= {"cwd": str(self.folder), "timestamp": datetime.now(UTC).isoformat(), **more}
        if content:
            entry["message"] = {"id": f"m{self.reply}", "content": content}
        self.leaf = entry["uuid"]
        with self.path.open("a") as file:
            print(json.dumps(entry), file=file)
        if content and kind in ("user", "assistant") and not more.get("isMeta"):
            self.rows.append(row_of(entry))

    def last_wrote(self, days_ago):
        os.utime(self.path, (time.time() - days_ago * 86400,) * 2)

    def say(self, text):
        self.reply += 1
        self.write("assistant", [{"type": "text", "text": text}])

    def did(self, tool, result="Done.", failed=False, **arguments):
        """A call that no hook sees, as before the install."""
        self.reply += 1
        call = f"toolu_{next(self.user.calls)}"
        self.write("assistant", [{"type": "tool_use", "id": call, "name": tool, "input": arguments}])
        self.write("user", [{"type": "tool_result", "tool_use_id": call, "content": result, "is_error": failed}])

    def ask_to_compact(self, **fields):
        """The answer to the mod's question, with nothing done about it."""
        payload = {"session_id": self.session, "cwd": str(self.user.project), "trigger": "auto", "messages": self.rows}
        return self.user.hook("compact", payload | self.fields | fields) or {}

    def take_rows(self, rows):
        """Goes on from a compaction's rows as the host does: a kept one is written again, with all that hangs on it."""
        entries = list(map(json.loads, self.path.read_text().splitlines()))
        places = {entry["uuid"]: at for at, entry in enumerate(entries)}
        listed = {row["handle"] for row in self.rows}
        self.rows = []
        self.write("system", subtype="compact_boundary", parentUuid=None)
        for row in rows:
            if (at := places.get(row.get("handle"))) is None:
                self.write(row["role"], content_of(row), rowSource="hook")
                continue
            for entry in [
                entries[at],
                *itertools.takewhile(lambda line: line["uuid"] not in listed, entries[at + 1 :]),
            ]:
                more = {name: value for name, value in entry.items() if name not in ("type", "uuid", "parentUuid")}
                self.write(entry["type"], more.pop("message", {}).get("content"), **more)

    def recap(self):
        """Compacts through our hook, and gives the recap's text."""
        rows = self.ask_to_compact()["messages"]
        self.take_rows(rows)
        return next(row["text"] for row in rows if row["text"].startswith("[context-mode recap"))

    def attach(self, name, text, **fields):
        """The host puts something before the model, which hangs on the last row."""
        self.write("attachment", attachment={"type": name, **fields}, rendered=[{"content": text}])

    def results_in_view(self):
        return [result["text"] for row in self.rows for result in row["toolResults"]]

    def event(self, name, **fields):
        return self.user.claude(name, self.session, **self.fields, **fields)

    def prompt(self, text="Go on"):
        """The user types this, and the hook sees it."""
        self.write("user", text)
        return self.event("UserPromptSubmit", prompt=text)

    def compact(self):
        """The host compacts in its own way, with a summary."""
        self.event("PreCompact")
        self.write("system", subtype="compact_boundary")
        self.event("SessionStart", source="compact")

    def call(self, tool, arguments, response, shown, together=False, arrives=None):
        """What the model gets. `shown` renders a response; `arrives` is what the host delivers in its place."""
        self.reply += not together
        fields = {"tool_name": tool, "tool_input": arguments, "tool_use_id": f"toolu_{next(self.user.calls)}"}
        self.write("assistant", [{"type": "tool_use", "id": fields["tool_use_id"], "name": tool, "input": arguments}])
        answer = self.event("PostToolUse", tool_response=response, **fields)
        text = arrives or shown(answer.get("updatedToolOutput", response))
        self.write("user", [{"type": "tool_result", "tool_use_id": fields["tool_use_id"], "content": text}])
        return "\n".join(filter(None, [text, answer.get("additionalContext")]))

    def bash(self, command, output, **options):
        response = {"stdout": output, "stderr": ""}
        return self.call("Bash", {"command": command}, response, lambda given: given["stdout"], **options)

    def read(self, name, text, offset=None, limit=None, **options):
        """What the model gets from the Read tool, for a file that holds `text`."""
        path, lines = str(self.user.project / name), text.split("\n")
        arguments = {"file_path": path, **({"offset": offset, "limit": limit} if offset else {})}
        content = "\n".join(lines[offset - 1 : offset - 1 + limit] if offset else lines)
        file = {"filePath": path, "content": content, "startLine": offset or 1, "totalLines": len(lines)}

        def shown(given):
            rows = enumerate(given["file"]["content"].split("\n"), given["file"]["startLine"])
            return "\n".join(f"{number}\t{line}" for number, line in rows)

        return self.call("Read", arguments, {"type": "text", "file": file}, shown, **options)

    def change(self, tool, name, **arguments):
        return self.call(tool, {"file_path": str(self.user.project / name), **arguments}, {}, lambda _: "Done.")


def agent_with_a_request(user):
    """An agent whose transcript has one prompt, which no hook has seen."""
    agent = Agent(user)
    agent.write("user", "Port the exporter to parquet")
    return agent


def agent_with_some_work(user):
    """An agent whose transcript has a prompt, a call and an answer, which no hook has seen."""
    agent = agent_with_a_request(user)
    agent.did("Bash", "quota_limit is 7731", command="cat limits")
    agent.say("The ledger rounds half to even.")
    return agent


def moves_on(agent):
    """Enough further work that a compaction keeps nothing before it as it was."""
    agent.did("Grep", "hit\n" * 6000, pattern="hit")
    agent.say("Going on.")


def archive(user, session="s1"):
    """The whole text of a conversation's archive."""
    return user.cli("read", f"conversation:{session}", "--raw")


def searched(user, query):
    """What a search of all the project's conversations prints."""
    return user.cli("search", query, "--source", "conversations")


def source_file(count=80, name="step"):
    """Source in which every line is different."""
    return "".join(f"def {name}_{n}(order):\n    return order.total * {n}  # as agreed\n" for n in range(count // 2))
