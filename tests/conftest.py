"""The options, marks and fixtures that every folder of tests has."""

import pytest
from hypothesis import settings
from scripted_model import ScriptedModel
from support import TOOLS, UNTHROTTLED, User

import context_mode

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.register_profile("long", max_examples=10_000, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take several seconds")
    parser.addoption("--all-hosts", action="store_true", help="also run the hosts of `.ci/install-tools --all`")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*tools): programs from .ci/install-tools")
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line("markers", "on_request: runs only with --all-hosts")
    config.addinivalue_line("markers", "awkward_home: the user's home has a space, an accent and a quote in its name")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("runs with --slow")
    if item.get_closest_marker("on_request") and not item.config.getoption("--all-hosts"):
        pytest.skip("runs with --all-hosts")
    for name in (name for mark in item.iter_markers("needs") for name in mark.args):
        if not TOOLS.exists():
            pytest.skip(f"needs {name}: see .ci/install-tools")
        assert (TOOLS / name).exists(), f"{name} is missing from {TOOLS}"


@pytest.fixture
def user(tmp_path, request):
    """An empty home and an empty project."""
    is_awkward = request.node.get_closest_marker("awkward_home")
    user = User(tmp_path, "my hôme's" if is_awkward else "home")
    yield user
    user.close()


@pytest.fixture(scope="module")
def new_user(tmp_path_factory):
    """Makes a user for a module's fixture, whose result several tests look at and none changes."""
    users = []

    def make():
        users.append(User(tmp_path_factory.mktemp("user")))
        return users[-1]

    yield make
    for user in users:
        user.close()


@pytest.fixture
def server(user):
    """The user's MCP server, with no limit on the number of searches."""
    return user.serve(**UNTHROTTLED)


@pytest.fixture
def same_data(user, monkeypatch):
    """Points the module in this process at the user's data folder."""
    monkeypatch.setenv("CONTEXT_MODE_DIR", str(user.data))
    context_mode.data_path.cache_clear()
    yield
    context_mode.data_path.cache_clear()


@pytest.fixture
def model():
    """A scripted model on loopback, for a real host to talk to."""
    model = ScriptedModel()
    yield model
    model.close()
