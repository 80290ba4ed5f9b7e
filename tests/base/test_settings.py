"""Settings hold for one project, one with no effect gets a message, and either sandbox confines code."""

import pytest
from support import noisy_log

import context_mode


def configure(user, text):
    user.data.mkdir(exist_ok=True)
    (user.data / "config.toml").write_text(text)


def test_settings_for_one_project(user):
    configure(user, f"[projects.'{user.project}']\nkeep_whole = ['make']\n[projects.'{user.temp}']\nenabled = false\n")
    assert user.bash("make", noisy_log()) == {} and user.bash("npm test", noisy_log())
    assert user.bash("npm test", noisy_log(), cwd=str(user.temp)) == {}
    assert user.serve(cwd=user.temp).request("tools/list")["result"]["tools"] == []


def test_a_key_that_has_no_effect_gets_a_message(user, server):
    configure(user, '[tools]\nsandbox = "workspace"\n')
    assert "unknown keys: tools" in server.shell("true") and "unknown keys" not in server.shell("true")


@pytest.mark.parametrize(
    "text", ["[[projects]]\npath = '/a'", "[projects]\n'/a' = false", "[projects.'/a/*']", "[projects.'/no/such']"]
)
def test_project_settings_that_have_no_effect_get_a_message(text, user):
    configure(user, text)
    assert "[WARN] config.toml has" in user.cli("doctor")


def test_the_root_wins_over_a_folder_inside_it_and_its_settings_are_announced(user):
    configure(user, f"[projects.'{user.project}']\ndisable = ['memory']\n")
    for launched in user.write("src/a.txt", "").parent, user.temp:
        server = user.serve(cwd=user.home, VSCODE_CWD=str(launched))
        server.initialize(name="Visual Studio Code", roots={})
        roots = {"roots": [{"uri": user.project.as_uri()}]}
        server.send({"jsonrpc": "2.0", "id": server.receive()["id"], "result": roots})
        assert server.shell("pwd") == f"exit 0\n{user.project}"
    assert [notice["method"] for notice in server.unclaimed] == ["notifications/tools/list_changed"]


@pytest.mark.skipif(context_mode.landlock_version() < 3, reason="needs Landlock")
def test_the_folders_of_the_hosts_sandbox_hold(user, server):
    settings = {"sandbox": {"enabled": True}, "permissions": {"additionalDirectories": ["~/lib"]}}
    (user.home / "lib").mkdir()
    user.write(".claude/settings.json", settings)
    server.shell("touch ~/lib/a")
    settings["sandbox"]["filesystem"] = {"denyWrite": ["./locked"]}
    user.write(".claude/settings.json", settings)
    assert "denyWrite" in server.shell("mkdir locked", error=True) and not (user.project / "locked").exists()


@pytest.mark.skipif(context_mode.landlock_version() < 3, reason="needs Landlock")
@pytest.mark.parametrize(
    ("ours", "hosts", "is_confined"),
    [
        ('Sandbox = "workspace"', False, True),
        ('[settings]\nsandbox = "workspace"', False, True),
        ("", True, True),
        ('sandbox = "off"', True, False),
        ("", False, False),
    ],
)
def test_either_sandbox_confines_code(ours, hosts, is_confined, user, server):
    configure(user, ours)
    user.write(".claude/settings.json", {"sandbox": {"enabled": hosts}})
    server.shell("touch inside ~/outside", error=is_confined)
    assert (user.project / "inside").exists() and (user.home / "outside").exists() != is_confined


def test_a_change_of_routing_makes_doctor_ask_for_a_reinstall(user):
    user.cli("install", "claude")
    assert "WebFetch" not in (user.home / ".claude/settings.json").read_text()
    configure(user, 'routing = "strict"')
    assert "install claude" in user.cli("doctor", code=1)
    user.cli("install", "claude")
    assert "WebFetch" in (user.home / ".claude/settings.json").read_text()
