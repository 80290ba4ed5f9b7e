"""Transcripts in the formats of Claude Code and Codex, as `audit` reads them."""

import json

from agents import source_file


def claude_lines(folder, calls, minutes=1):
    """Shell calls, `minutes` apart. Each is the id of the model's reply, the command and its output."""
    for n, (reply, command, text) in enumerate(calls):
        hour, minute = divmod(n * minutes, 60)
        common = {"cwd": str(folder), "timestamp": f"2026-01-05T{hour:02}:{minute:02}:00Z"}
        call = {"type": "tool_use", "id": f"t{n}", "name": "Bash", "input": {"command": command}}
        result = {"type": "tool_result", "tool_use_id": f"t{n}", "content": text}
        yield {"type": "assistant", "message": {"id": reply, "content": [call]}, **common}
        yield {"type": "user", "message": {"content": [result]}, **common}


def counted_lines(folder, count, growth=10_000, start=20_000):
    """A conversation whose context grows by a call, some thinking and a result at each request."""
    for n in range(count):
        common = {"cwd": str(folder), "timestamp": f"2026-01-05T10:{n:02}:00Z"}
        usage = {"input_tokens": 7, "cache_read_input_tokens": start + n * growth - 7, "output_tokens": 4000}
        call = {"type": "tool_use", "id": f"t{n}", "name": "Bash", "input": {"command": f"cat {n}.py"}}
        for block in {"type": "thinking", "thinking": ""}, call:
            yield {"type": "assistant", "message": {"id": f"m{n}", "content": [block], "usage": usage}, **common}
        result = {"type": "tool_result", "tool_use_id": f"t{n}", "content": source_file(600, f"m{n}")}
        yield {"type": "user", "message": {"content": [result]}, **common}


def codex_lines(folder, texts):
    """A run of `cat a.py` for each of the texts."""
    yield {"type": "session_meta", "payload": {"cwd": str(folder)}}
    for n, text in enumerate(texts):
        output = f"Process exited with code 0\nOutput:\n{text}"
        call = {"type": "function_call", "name": "exec_command", "arguments": '{"cmd": "cat a.py"}', "call_id": f"c{n}"}
        result = {"type": "function_call_output", "call_id": f"c{n}", "output": output}
        yield {"type": "response_item", "payload": call}
        yield {"type": "response_item", "payload": result}


def save(path, entries, extra="", encoding="utf-8"):
    """Writes the entries one a line, and then `extra` as it is. Gives the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries) + extra, encoding)
    return path
