"""What the reporting commands print."""

import json


def printed(user, *arguments):
    """A command's standard output, without its standard error."""
    done = user.run([*user.command, *arguments])
    assert done.returncode == 0, done.stderr
    return done.stdout


def stats(user, *arguments):
    """The figures of `stats --json`."""
    return json.loads(user.cli("stats", "--json", *arguments))
