"""Finds every pattern in the module, and makes the inputs on which a pattern is likely to be slow."""

import ast
import collections
import math
import re
import signal
import time
from re import _constants as op
from re import _parser

from support import MODULE

import context_mode as cm

SAMPLES = {"DIGIT": "1", "NOT_DIGIT": "a", "SPACE": " ", "NOT_SPACE": "a", "WORD": "a", "NOT_WORD": " "}
UNITS = [*" \t\na1A.-/\\\"'`<[({:,=", "a ", "a.", "aA", "a:", "1.", "\n ", '\\"', "a,"]


def _held_by(value, seen):
    """The source of each pattern in a constant, however deep in its tables and records."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, cm.LazyPattern):
        yield value.source
    elif isinstance(value, cm.Record):
        yield from _held_by(tuple(vars(value).values()), seen)
    elif isinstance(value, (dict, tuple, list)):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _held_by(item, seen)


def _text_of(node):
    """A pattern that is written out in a call. What an f-string puts into it counts as a word."""
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "word" for part in node.values)
    return node.value if isinstance(node, ast.Constant) else None


def _is_only_matched(name, nodes):
    """Whether the pattern of this name is only ever tried at one place in a text."""
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)]
    matching = [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("match", "fullmatch")]
    for call in (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "starts"):
        matching += call.args
    return bool(uses) and all(use in matching for use in uses)


def all_patterns():
    """Each pattern's source, with its name and whether it is sought all through a text."""
    nodes = [node for node in ast.walk(ast.parse(MODULE.read_text())) if isinstance(node, ast.expr)]
    nodes = [node for node in nodes if isinstance(node, (ast.Name, ast.Attribute, ast.Call))]
    found = {}
    for name, value in vars(cm).items():
        for source in _held_by(value, set()) if name.isupper() else ():
            is_alone = isinstance(value, cm.LazyPattern)
            is_matched = _is_only_matched(name, nodes) if is_alone else name in ("SECRET_RULES", "SECRET_CHECKS")
            if source not in found or name == "SECRET_RULES":  # those are matched where their first word stands
                found[source] = name, not is_matched
    for call in (node for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        if getattr(call.func.value, "id", "") == "re" and call.func.attr != "escape" and call.args:
            source = _text_of(call.args[0])
            if isinstance(source, str):
                found.setdefault(source, (f"line {call.lineno}", not call.func.attr.endswith("match")))
    return found


def _member_of(items):
    """One character of a parsed class, such as "a" for `[a-z]`."""
    if items[0][0] is op.NEGATE:
        pattern = _parser.SubPattern(_parser.State(), [(op.IN, items)])
        allowed = re._compiler.compile(pattern)
        return next(letter for letter in "a 1.-\n中" if allowed.match(letter))
    kind, value = items[0]
    if kind is op.CATEGORY:
        return SAMPLES[value.name.removeprefix("CATEGORY_")]
    return chr(value[0] if kind is op.RANGE else value)


def _pieces(parsed, choice):
    """A text that the pattern is likely to match, in pieces, each with whether the pattern can repeat it."""
    for kind, value in parsed:
        if kind is op.LITERAL:
            yield chr(value), False
        elif kind in (op.ANY, op.NOT_LITERAL):
            yield "a", False
        elif kind is op.IN:
            yield _member_of(value), False
        elif kind is op.BRANCH:
            yield from _pieces(value[1][choice % len(value[1])], choice)
        elif kind in (op.SUBPATTERN, op.ATOMIC_GROUP):
            yield from _pieces(value[3] if kind is op.SUBPATTERN else value, choice)
        elif kind is op.ASSERT:
            yield from _pieces(value[1], choice)
        elif kind in (op.MAX_REPEAT, op.MIN_REPEAT, op.POSSESSIVE_REPEAT):
            least, most, inner = value
            pieces = list(_pieces(inner, choice))
            yield from pieces if most == 1 else [("".join(text for text, _ in pieces) * max(1, least), True)]


def hard_inputs(source):
    """Pairs of a start and a unit to repeat after it: a match that is cut off, over and over, or that never ends."""
    inputs = {("", unit) for unit in UNITS}
    for choice in range(min(12, source.count("|") + 1)):
        start = ""
        for text, repeats in _pieces(_parser.parse(source), choice):
            if repeats and text:
                inputs |= {(start, text), ("", start + text), ("", start or text)}
            start += text
        inputs.add(("", start[:-1] or "a"))
    inputs |= {("", unit + gap) for start, unit in inputs if not start and len(unit) > 2 for gap in "\n "}
    return sorted(inputs)


def cpu_seconds(source, is_sought, start, unit, size, patience=2):
    """The processor time that a pattern takes on one input. It is given up after `patience` seconds of that."""
    pattern, text = re.compile(source), start + unit * (size // len(unit)) + "\0"

    def give_up(*_):
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, give_up)
    started = time.thread_time()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, patience)
        if is_sought:
            collections.deque(pattern.finditer(text), 0)
        else:
            pattern.match(text)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except TimeoutError:
        return math.inf
    return time.thread_time() - started
