"""Events sent to the real hook, with no transcript behind them, and the parts of its answers."""

import json
import re

from support import ROOT, noisy_log

PAYLOADS = ROOT / "tests/payloads"
LOG = noisy_log(400)  # large enough for a digest


def recorded(host, name):
    """A payload that a real host has sent."""
    return json.loads((PAYLOADS / host / f"{name}.json").read_text())


def say(user, *prompts, session="s1"):
    """The user types these prompts into Claude Code, and the model ends its turn after each."""
    for prompt in prompts:
        user.claude("UserPromptSubmit", session, prompt=prompt)
        user.claude("Stop", session)


def use(user, tool, response=None, session="s1", **arguments):
    """Claude Code has run a tool with these arguments. Gives the hook's answer."""
    return user.claude("PostToolUse", session, tool_name=tool, tool_input=arguments, tool_response=response or {})


def replaced(answer):
    """The text that the hook puts in the place of a result, or None."""
    output = answer.get("updatedToolOutput")
    if not output:
        return None
    return output["stdout"] if isinstance(output, dict) else output[0]["text"]


def section(recap, title):
    """The items under a title of a recap, on one line."""
    return re.search(rf"\n{title}[^:\n]*:((?:.|\n- )*)", recap)[1].replace("\n- ", " ")
