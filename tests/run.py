"""Runs the tests in a virtual environment of their own, which it makes. Arguments go to pytest."""

import os
import subprocess
import sys
import venv
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "tests/requirements.txt"
FOLDER = ROOT / ".venv-{}.{}".format(*sys.version_info)
PYTHON = FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def can_lend_pip():
    """Whether this Python has a pip that installs for another, which spares the environment a pip of its own."""
    try:
        return int(version("pip").partition(".")[0]) >= 23
    except PackageNotFoundError:
        return False


def make_environment():
    """Does nothing if the present requirements are installed."""
    installed = FOLDER / "requirements.txt"
    if installed.exists() and installed.read_text() == REQUIREMENTS.read_text():
        return
    is_lent = can_lend_pip()
    venv.create(FOLDER, with_pip=not is_lent, symlinks=os.name != "nt")
    pip = [sys.executable, "-m", "pip", "--python", PYTHON] if is_lent else [PYTHON, "-m", "pip"]
    # The tests import few of the installed files, and Python compiles those on first use.
    options = ["-q", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([*pip, "install", *options, "-r", REQUIREMENTS], check=True)
    installed.write_text(REQUIREMENTS.read_text())


def run_pytest(arguments):
    """Gives pytest's exit code. On Linux the tests have no network but loopback."""
    offline = [ROOT / ".ci/offline"] if sys.platform == "linux" else []
    workers = str(min((os.cpu_count() or 1) + 1, 8))
    pytest = [PYTHON, "-m", "pytest", "-q", "-n", workers, "--dist", "worksteal"]
    # Without cached bytecode, each worker would compile the module and the libraries again.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return subprocess.call([*offline, *pytest, *arguments], cwd=ROOT, env=environment)


if sys.version_info < (3, 11):
    sys.exit("The tests need Python 3.11 or later.")
make_environment()
sys.exit(run_pytest(sys.argv[1:]))
