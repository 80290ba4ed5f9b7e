"""What the model gets for an output: from `shrink` in this process, or in a hook's answer."""

import re

from sample_outputs import FOLDER

import context_mode as cm


def pretend_to_store(blocks):
    cm.discard(blocks)
    return "out-1"


def digest(output, code=1, **fields):
    """The digest of a text or of lines. It is also held to its size, and to quoting real lines in order."""
    text = output if isinstance(output, str) else "\n".join(output)
    given = cm.text_output(text, cm.Hint()).but(status=f"exit {code}", failed=bool(code), **fields)
    reply = cm.shrink(given, cm.Recipient(30_000, 30_000), pretend_to_store).text
    assert "(the rest: " in reply, f"no digest: {reply[:300]}"
    assert len(reply.encode()) <= fields.get("budget", 0) + 6000, f"too large: {len(reply.encode())} bytes"

    lines = text.split("\n")
    quoted = [(int(number), line) for number, line in re.findall(r"(?m)^(\d+): (.*)$", reply)]
    assert quoted == sorted(quoted), f"out of order: {reply}"
    for number, line in quoted:
        for part in line.split("…"):
            assert part in lines[number - 1], f"not in line {number}: {part}"
    return reply


def delivered(command, text, folder=FOLDER, failed=False):
    """What `shrink` makes of a command's output, for an agent in `folder`."""
    output = cm.text_output(text, cm.hint_from_command(command)).but(failed=failed)
    return cm.shrink(output, cm.Recipient(30_000, 30_000, root=folder), pretend_to_store).text


def shown(answer, original=""):
    """The text that a hook's answer puts in a result's place, or else `original`."""
    output = answer.get("updatedToolOutput")
    if not output:
        return original
    return output["stdout"] if isinstance(output, dict) else output[0]["text"]
