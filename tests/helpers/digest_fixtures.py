"""Fixtures that have the shared server digest a text. A file asks for them with `pytest_plugins`."""

import pytest

pytest_plugins = ["shared_server"]


def as_text(output):
    return output if isinstance(output, str) else "\n".join(output) + "\n"


@pytest.fixture
def cat_digest(shared_user, shared_server):
    """Gives the reply to a `cat` of a text or of lines, which must be no larger than a digest may be."""

    def cat_digest(output, code=0, **arguments):
        shared_user.write("output", as_text(output))
        reply = shared_server.shell(f"cat output; exit {code}", error=bool(code), **arguments)
        assert len(reply.encode()) <= (6000 if code else 4000)
        return reply

    return cat_digest


@pytest.fixture
def job_digest(shared_user, shared_server):
    """Gives the reply to a script that prints a text or lines and, by default, fails. It must be a digest."""

    def job_digest(output, code=1, command="sh job"):
        shared_user.write("output", as_text(output))
        shared_user.write("job", f"cat output; exit {code}")
        reply = shared_server.shell(command, error=bool(code))
        assert "(the rest: " in reply
        return reply

    return job_digest
