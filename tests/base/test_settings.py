"""A setting holds where it is meant to, and one that has no effect gets a message."""

import pytest
from config_file import configure
from support import noisy_log


@pytest.fixture
def two_projects(user):
    """The project keeps `make` whole, and the product is off in the temp folder."""
    configure(user, f"[projects.'{user.project}']\nkeep_whole = ['make']\n[projects.'{user.temp}']\nenabled = false\n")


def test_a_projects_setting_holds_there_and_another_projects_does_not(user, two_projects):
    assert user.bash("make", noisy_log()) == {}
    assert user.bash("npm test", noisy_log())


def test_a_disabled_project_keeps_its_output(user, two_projects):
    assert user.bash("npm test", noisy_log(), cwd=str(user.temp)) == {}


def test_a_disabled_project_has_no_tools(user, two_projects):
    assert user.serve(cwd=user.temp).request("tools/list")["result"]["tools"] == []


def test_a_key_that_has_no_effect_gets_a_message_once(user, server):
    configure(user, '[tools]\nsandbox = "workspace"\n')
    assert "unknown keys: tools" in server.shell("true")
    assert "unknown keys" not in server.shell("true")


@pytest.mark.parametrize(
    "text", ["[[projects]]\npath = '/a'", "[projects]\n'/a' = false", "[projects.'/a/*']", "[projects.'/no/such']"]
)
def test_project_settings_that_have_no_effect_get_a_message(text, user):
    configure(user, text)
    assert "[WARN] config.toml has" in user.cli("doctor")


def test_a_change_of_routing_makes_doctor_ask_for_a_reinstall(user):
    user.cli("install", "claude")
    assert "WebFetch" not in (user.home / ".claude/settings.json").read_text()
    configure(user, 'routing = "strict"')
    assert "install claude" in user.cli("doctor", code=1)
    user.cli("install", "claude")
    assert "WebFetch" in (user.home / ".claude/settings.json").read_text()
