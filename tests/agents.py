"""An agent in Claude Code, played through the real hooks, with a transcript kept as that host keeps it."""

import itertools
import json


class Agent:
    """`name` is a subagent's id. Each call is a reply of the model, unless it is made `together` with the last."""

    def __init__(self, user, name="", kind="general-purpose", session="s1"):
        self.user, self.session = user, session
        self.main = user.home / ".claude/projects/p" / f"{session}.jsonl"
        self.path = self.main.with_suffix("") / "subagents" / f"agent-{name}.jsonl" if name else self.main
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        self.fields = {"transcript_path": str(self.main), **({"agent_id": name, "agent_type": kind} if name else {})}
        self.ids, self.leaf, self.reply = itertools.count(), None, 0

    def write(self, kind, content=None, **more):
        entry = {"parentUuid": self.leaf, "type": kind, "uuid": f"u{next(self.ids)}", **more}
        if content:
            entry["message"] = {"id": f"m{self.reply}", "content": content}
        self.leaf = entry["uuid"]
        with self.path.open("a") as file:
            print(json.dumps(entry), file=file)

    def event(self, name, **fields):
        return self.user.claude(name, self.session, **self.fields, **fields)

    def prompt(self, text="Go on"):
        self.write("user", text)
        return self.event("UserPromptSubmit", prompt=text)

    def compact(self):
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


def source_file(count=80, name="step"):
    """Source in which every line is different."""
    return "".join(f"def {name}_{n}(order):\n    return order.total * {n}  # as agreed\n" for n in range(count // 2))
