"""Outputs to shrink: made up in the forms that tools print, or recorded from real ones."""

from support import ROOT, noisy_log

FOLDER = "/home/user/shop"  # where the agent is taken to be
LOG = noisy_log(400)
PROSE = " ".join(f"When order {word} is paid twice, the second payment has to be refunded." for word in "abcdefghij")
TICKET = {"key": "SHOP-7", "description": "\n\n".join(f"{n}. {PROSE}" for n in "ABCDEFGHIJKLM"), "tags": ["tax", "eu"]}
HITS = "".join(
    f"src/pkg{n // 9}/file.go:{n + 1}:{'//' if n % 7 else ''}\t\ttotal := weigh(order, {n})\n" for n in range(241)
)


def real_output(name):
    """What a real tool printed for a small broken project."""
    return (ROOT / f"tests/outputs/{name}.txt").read_text()


def word(number):
    """A word for each number, such as "hggn" for 7. A digest takes lines that differ only in digits for alike."""
    return "".join("ghijklmnop"[int(digit)] for digit in str(number + 1000))


def chatter(count, first=0):
    """Lines that are all different, and say nothing."""
    return [" ".join(word(n * 9 + step) for step in range(7)) for n in range(first, first + count)]


def among_chatter(*lines):
    """The lines, with 300 lines of chatter on each side."""
    return [*chatter(300), *lines, *chatter(300, 300)]


def passing(count, form="test_{}.py::test_case PASSED"):
    """A list of like lines, numbered from 0."""
    return [form.format(n) for n in range(count)]


def numbered(template, count=30):
    """A text of like lines, numbered from 1."""
    return "".join(template.format(n) + "\n" for n in range(1, count + 1))


def suite(*names):
    """What pytest prints when a test for each name fails, each for a cause of its own."""
    reports = (
        f"_____ test_{name} _____\n\n    def test_{name}():\n>       assert price('{name}') == 3\n"
        + "".join(f"        # the {name} case, note {n}\n" for n in range(6))
        + f"E       ValueError: no price for {name}\n\nshop/{name}.py:30: ValueError\n"
        for name in names
    )
    return "".join(reports) + f"===== {len(names)} failed in 0.{len(names)}s =====\n"
