"""The product starts though the Python that it was given is gone, or too old."""

import json
import sys

from support import START

import context_mode

# Runs `--version` in a Python that claims to be 3.9.
OLD_PYTHON = [sys.executable, "-I", "-c", f"import sys; sys.version_info = (3, 9); {START}", "--version"]


def test_all_starts_after_the_installing_python_is_gone(user):
    user.cli("install", "claude")
    recorded = json.loads((user.data / "app/installed.json").read_text())["command"][0]
    for path in user.home.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            path.write_text(path.read_text().replace(recorded, "/gone/3.12.1/python3"))
    line = json.loads((user.home / ".claude/settings.json").read_text())["hooks"]["Stop"][0]["hooks"][0]["command"]
    assert context_mode.PROBE in user.run(["sh", "-c", line], json.dumps({context_mode.PROBE: True})).stdout
    report = user.run([user.home / ".local/bin/context-mode", "doctor"]).stdout
    assert "the server and the hook answer" in report
    assert "/gone/3.12.1/python3 is gone" in report


def test_an_old_python_hands_over_to_a_newer_one(user):
    (user.temp / "python3.12").symlink_to(sys.executable)
    assert user.run(OLD_PYTHON, PATH=str(user.temp)).stdout == f"context-mode {context_mode.__version__}\n"


def test_an_old_python_that_finds_no_newer_one_says_what_is_needed(user):
    assert "needs Python 3.11" in user.run(OLD_PYTHON, PATH=str(user.home)).stderr
