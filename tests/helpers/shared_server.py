"""Fixtures that spare a test the start of a server. A file asks for them with `pytest_plugins = ["shared_server"]`.

A start, and the patterns that a server compiles on first use, cost more than most tests do. `shared_server` suits a
test that writes files in the project and calls tools. Take `server` for one that initializes or ends the server, runs
hooks or background jobs, makes a repository, changes the home folder, or expects the label "out-1".
"""

import shutil

import pytest
from support import UNTHROTTLED, User


@pytest.fixture(scope="module")
def module_user(tmp_path_factory):
    """A user for a result that is worked out once, and that several tests of a file look at."""
    user = User(tmp_path_factory.mktemp("module"))
    yield user
    user.close()


@pytest.fixture(scope="session")
def lasting_user(tmp_path_factory):
    """The user behind `shared_user`, as the last test left them."""
    user = User(tmp_path_factory.mktemp("shared"))
    yield user
    user.close()


@pytest.fixture
def shared_user(lasting_user):
    """The owner of `shared_server`, with an empty project."""
    for path in lasting_user.project.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    return lasting_user


@pytest.fixture
def shared_server(shared_user):
    """A server that other tests have used, with nothing stored. One that has died is replaced."""
    if not shared_user.clients or shared_user.clients[-1].process.poll() is not None:
        shared_user.serve(**UNTHROTTLED)
    server = shared_user.clients[-1]
    server.call("ctx_purge", confirm=True, scope="project")
    return server
