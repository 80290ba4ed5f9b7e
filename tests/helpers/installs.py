"""Installing into a throwaway home, and looking at what is there."""

from support import COMMAND, MODULE, START

import context_mode

HOST_IDS = [host.id for host in context_mode.HOSTS]

WITHOUT_PRECOMPILING = [*COMMAND[:-1], f"import py_compile; py_compile.compile = lambda path: None; {START}"]


def quick_install(user, *arguments, code=0, **options):
    """`install`, except that the installed copy is compiled only if it is ever run.

    Compiling takes most of an install's time, and has no bearing on the settings that it writes.
    """
    done = user.run([*WITHOUT_PRECOMPILING, "install", *arguments], **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def installed(user):
    """From here on, the user runs the command that `install` has put in place."""
    user.command = [user.home / ".local/bin/context-mode"]
    return user


def lone_copy(user, version="0.1.0"):
    """The path of a copy of the module, alone in its folder, that has this version."""
    return user.write("../source/context_mode.py", MODULE.read_text().replace(context_mode.__version__, version, 1))


def settings_of(user):
    """The path of Claude Code's settings."""
    return user.home / ".claude/settings.json"


def snapshot(user):
    """Each path in the home and the project, with a file's bytes. Our data folder and our command are left out."""
    found = {}
    for path in [*user.home.rglob("*"), *user.project.rglob("*")]:
        is_ours = path.is_relative_to(user.data) or ".local" in path.parts
        if not is_ours:
            found[path] = path.is_file() and path.read_bytes()
    return found
