"""Install, uninstall, config, doctor and upgrade, in a home with an awkward name."""

import json
import shutil
import sys
import tomllib

import pytest
from support import MODULE, ROOT, TOOLS, User, noisy_log

import context_mode

HOST_IDS = [host.id for host in context_mode.HOSTS]
OWN_SETTINGS = """// my settings
{
\t"theme": "dark", /* keep */
\t"mcpServers": {"other": {"command": "x"}},
\t"hooks": {
\t\t"PreToolUse": [
\t\t\t{"matcher": "Bash", "hooks": [{"type": "command", "command": "mine.sh"}]}, // mine
\t\t],
\t\t"SessionStart": []
\t} // the end
}"""
OWN_FILES = {
    ".json": OWN_SETTINGS,
    ".toml": '# mine\nmodel = "m"\n\n[mcp_servers.other]\ncommand = "x" # keep\n',
    ".md": "# My rules\n",
}
SAVED_AS = {
    "absent": None,
    "empty": lambda text: b"",
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path, "my hôme's")
    yield user
    user.close()


def snapshot(user):
    paths = (
        path
        for folder in (user.home, user.project)
        for path in folder.rglob("*")
        if user.data not in (path, *path.parents)
    )
    return {path: path.is_file() and path.read_bytes() for path in paths if ".local" not in path.parts}


def shared_files(user, monkeypatch, project=""):
    """The files in which we edit only our own entries."""
    monkeypatch.setattr("os.environ", user.env)
    setup = context_mode.Installation(("x",), project, rules=True)
    hosts = [host for host in context_mode.HOSTS if not (project and not host.has_projects)]
    paths = {
        entry.path for host in hosts for entry in host.entries(host, setup) if entry.kind not in ("file", "leftover")
    }
    monkeypatch.undo()
    return sorted(map(type(user.home), paths))


@pytest.mark.slow
@pytest.mark.parametrize("scope", [[], ["--project"]], ids=["user", "project"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_install_twice_then_uninstall_gives_every_byte_back(form, scope, user, monkeypatch):
    files = shared_files(user, monkeypatch, str(user.project) * bool(scope))
    for path in files if SAVED_AS[form] else []:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(SAVED_AS[form](OWN_FILES[path.suffix]))
    before = snapshot(user)
    arguments = [
        *(name for name in HOST_IDS if not (scope and name in ("openclaw", "kimi"))),
        "--rules",
        "--capture-failures",
        *scope,
    ]
    assert "+" in user.cli("install", *arguments, "--dry-run")
    assert snapshot(user) == before
    assert not user.data.exists()
    user.cli("install", *arguments)
    installed = snapshot(user)
    for path in files:
        text = context_mode.read_text(str(path))
        assert "context-mode" in text
        assert form in ("absent", "empty") or "mine" in text.lower() or "My rules" in text
        assert path.suffix != ".json" or context_mode.read_json(str(path))
        assert path.suffix != ".toml" or "context_mode_launcher" in str(tomllib.loads(text))
    assert "wrote" not in user.cli("install", *arguments)
    assert snapshot(user) == installed
    user.cli("uninstall")
    assert snapshot(user) == before
    assert not (user.data / "app").exists()
    assert not (user.home / ".local/bin/context-mode").exists()


def settings_of(user):
    return user.home / ".claude/settings.json"


def test_what_the_user_changed_since_survives(user):
    user.cli("install", "claude", "gemini-cli")
    settings = json.loads(settings_of(user).read_text())
    settings["hooks"]["PostToolUse"][0]["hooks"].append(mine := {"type": "command", "command": "mine.sh"})
    settings_of(user).write_text(json.dumps(settings))
    gemini = user.home / ".gemini/settings.json"
    gemini.write_text(gemini.read_text().replace('"args"', '"trust": true, "args"'))
    assert "wrote" not in user.cli("install", "claude", "gemini-cli")
    assert '"trust": true' in gemini.read_text()
    user.cli("uninstall", "claude")
    assert json.loads(settings_of(user).read_text()) == {"hooks": {"PostToolUse": [{"hooks": [mine]}]}}
    assert "[OK] Gemini CLI" in user.cli("doctor")


def test_no_trust_is_granted(user):
    said = user.cli("install", *HOST_IDS)
    written = b"".join(filter(None, snapshot(user).values())).decode()
    assert not any(word in written for word in ('"trust"', "approv", "Approve", '"allow', "AGENTS"))
    assert "trust the new hooks" in said
    assert not list(user.home.rglob("*.md"))


def test_a_symlinked_file_keeps_its_link_and_mode(user):
    (real := user.write("dotfiles/settings.json", "{}")).chmod(0o640)
    settings_of(user).parent.mkdir()
    settings_of(user).symlink_to(real)
    assert "Claude Code: wrote" in user.cli("install", PATH=str(user.temp))
    assert settings_of(user).is_symlink()
    assert "PostToolUse" in real.read_text()
    assert real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"a": 1\n"b": 2}', "missing comma or } on line 2"),
        ("[]", "not a JSON object"),
        ('{"hooks": 3}', "`hooks` is not an object"),
    ],
)
def test_a_file_that_cannot_be_edited_is_left_alone(text, said, user):
    settings_of(user).parent.mkdir()
    settings_of(user).write_text(text)
    reply = user.cli("install", "claude", "zed", "--capture-failures", code=1)
    assert said in reply
    assert "Zed: wrote" in reply
    assert settings_of(user).read_text() == text
    assert not (user.home / ".claude.json").exists()


def test_the_npm_packages_entries_are_replaced_only_on_request(user):
    old = {"type": "command", "command": "context-mode hook claude-code stop"}
    mine = {"type": "command", "command": "/home/me/context-mode/notes/lint.sh"}
    settings_of(user).parent.mkdir()
    settings_of(user).write_text(json.dumps({"hooks": {"Stop": [{"hooks": [old, mine]}]}}))
    (user.home / ".claude.json").write_text(
        json.dumps({"mcpServers": {"context-mode": {"command": "npx", "args": ["context-mode"]}}})
    )
    assert "--replace" in user.cli("install", "claude", code=1)
    user.cli("install", "claude", "--replace")
    assert json.loads(settings_of(user).read_text())["hooks"]["Stop"][0] == {"hooks": [mine]}
    assert "npx" not in (user.home / ".claude.json").read_text()


def test_the_command_is_never_put_over_another_program(user):
    (command := user.home / ".local/bin/context-mode").parent.mkdir(parents=True)
    command.write_text("theirs")
    assert "another program" in user.cli("install", "zed")
    user.cli("uninstall")
    assert command.read_text() == "theirs"


def test_zeds_rules_never_hide_the_users(user):
    user.write("CLAUDE.md", "Mine\n")
    user.cli("install", "zed", "--project", "--rules")
    assert (user.project / "CLAUDE.md").read_text().startswith("Mine\n\n<!--")
    assert not (user.project / "AGENTS.md").exists()


def test_doctor_runs_the_real_thing_and_names_the_fix(user):
    user.cli("install", "claude", "pi", "cursor")
    report = user.cli("doctor")
    assert report.count("the server and the hook answer") == 3
    assert "sandbox = auto" in report
    assert "FAIL" not in report
    settings_of(user).write_text("{}")
    assert "Run: context-mode install claude" in user.cli("doctor", code=1)
    (user.data / "app/context_mode.py").unlink()
    assert "Pi: the server does not start" in user.serve().call("ctx_doctor", error=True)
    assert "choose from auto, strict, off" in user.cli("doctor", CONTEXT_MODE_ROUTING="fast", code=1)


def installed(user):
    user.command = [user.home / ".local/bin/context-mode"]
    return user


def lone_copy(user, version="0.1.0"):
    return user.write("../source/context_mode.py", MODULE.read_text().replace(context_mode.__version__, version, 1))


@pytest.mark.slow
def test_upgrade(user):
    source = lone_copy(user)
    user.command = [sys.executable, source]
    user.cli("install", "claude")
    assert "already the same" in installed(user).cli("upgrade")
    source.write_text(source.read_text().replace("def store_blocks(", "def broken("))
    assert "failed its self-check" in user.cli("upgrade", code=1)
    assert "0.1.0" in user.cli("--version")
    source.write_text(lone_copy(user, "9.0.0").read_text().replace("HOOK_SECONDS = 20", "HOOK_SECONDS = 21"))
    assert "from 0.1.0 to 9.0.0" in user.serve().call("ctx_upgrade", **{"from": "/ignored"})
    assert "9.0.0" in user.cli("--version")
    assert '"timeout": 21' in settings_of(user).read_text()
    lone_copy(user, "9.1.0")
    user.git("init", "-q", cwd=source.parent)
    user.git("add", ".", cwd=source.parent)
    user.git("commit", "-qm", "New", cwd=source.parent)
    assert "9.1.0" in user.cli("upgrade", "--from", f"git+{source.parent.as_uri()}")


def test_in_place_runs_the_vendored_file_and_leaves_its_folder_clean(user):
    source = lone_copy(user)
    user.command = [sys.executable, source]
    user.cli("install", "claude", "--in-place")
    lone_copy(user, "10.0.0")
    installed(user).cli("install", "zed")
    assert "10.0.0" in user.cli("--version")
    assert [path.name for path in source.parent.iterdir()] == ["context_mode.py"]


def test_install_sh_and_a_custom_data_folder(user):
    done = user.run(["sh", ROOT / "install.sh", "claude"], CONTEXT_MODE_DIR=str(user.folder / "data"))
    assert done.returncode == 0, done.stderr
    installed(user).cli("run", stdin=noisy_log())
    assert list(user.folder.glob("data/projects/*/store.db"))
    assert not user.data.exists()


def test_the_main_job_from_the_lone_file(user):
    user.command = [sys.executable, "-I", "-S", lone_copy(user)]
    assert "order 7731" in user.serve().shell(f"cat '{user.write('app.log', noisy_log())}'")


@pytest.mark.needs("wheels")
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_uvx_runs_the_main_job_and_installs_for_good(way, user):
    (repository := user.folder / "repository").mkdir()
    for name in "context_mode.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, repository)
    user.git("init", "-q", cwd=repository)
    user.git("add", ".", cwd=repository)
    user.git("commit", "-qm", "All", cwd=repository)
    user.env |= {"UV_NO_CONFIG": "1", "UV_PYTHON": sys.executable}
    offline = ["--no-index", "--find-links", TOOLS / "wheels"]
    source = f"git+{repository.as_uri()}"
    if way == "wheel":
        assert user.run(["uv", "build", "--wheel", *offline], cwd=repository).returncode == 0
        source = next(repository.glob("dist/*.whl"))
    user.command = ["uvx", *offline, "--from", source, "context-mode"]
    server = user.serve()
    assert "order 7731" in server.shell(f"cat '{user.write('app.log', noisy_log())}'")
    server.close()
    user.cli("install", "claude")
    assert user.run(["uv", "cache", "clean"]).returncode == 0
    assert not list(user.home.glob(".cache/uv/archive*"))
    assert "[OK] Claude Code: the server and the hook answer" in installed(user).cli("doctor")
    assert "already the same" in user.cli("upgrade")


@pytest.mark.parametrize("host", [*HOST_IDS, "claude-plugin"])
def test_the_generated_folders_are_current(host, user):
    """After a change, run: python context_mode.py config HOST --output configs/HOST (claude-plugin: --output .)"""
    user.cli("config", host, "--output", "out")
    made, kept = user.project / "out", ROOT / "configs" / host
    if host == "claude-plugin":
        made, kept = made / ".claude-plugin", ROOT / ".claude-plugin"
    trees = [
        {path.relative_to(top): path.read_text() for path in top.rglob("*") if path.is_file()} for top in (made, kept)
    ]
    assert trees[0] == trees[1] != {}


def test_a_windows_path_that_cannot_be_written_unquoted_is_named():
    setup = context_mode.Installation((r"C:\Zoë O'Neil\python.exe", "-I", r"C:\l.py"), windows=True)
    with pytest.raises(context_mode.Problem, match="CONTEXT_MODE_DIR"):
        setup.hook_line("h", "E", "cmd")


@pytest.mark.slow
def test_each_place_of_an_install_is_remembered(user):
    user.cli("install", "claude", CLAUDE_CONFIG_DIR=str(user.home / "work"))
    user.cli("install", "claude")
    (gone := user.folder / "gone").mkdir()
    user.cli("install", "claude", "--project", cwd=gone)
    assert "--project in" in user.cli("uninstall", "zed")
    shutil.rmtree(gone)
    assert user.cli("doctor").count("[OK] Claude Code") == 2
    assert "not a project" in user.cli("install", "claude", "--project", cwd=user.home, code=1)
    user.cli("uninstall")
    assert snapshot(user) == {}


def test_doctor_says_when_the_hosts_sandbox_stops_the_capture(user):
    user.write(".claude/settings.json", {"sandbox": {"enabled": True}})
    assert "sandbox.filesystem.allowWrite" in user.cli("doctor")
    user.write(".claude/settings.local.json", {"sandbox": {"filesystem": {"allowWrite": ["~/.context-mode"]}}})
    assert "allowWrite" not in user.cli("doctor")


def test_omp_is_installed_where_its_variable_says(user):
    user.cli("install", "omp", PI_CODING_AGENT_DIR=str(user.home / "moved"))
    assert (user.home / "moved/mcp.json").exists()
    assert not (user.home / ".omp").exists()


@pytest.mark.slow
def test_allow_adds_rules_only_when_asked_and_only_for_tools_that_read(user):
    settings = user.home / ".claude/settings.json"
    settings.parent.mkdir()
    settings.write_text(mine := '{"permissions": {"allow": ["mcp__context-mode__ctx_stats"]}}')

    def allowed():
        return {rule.rpartition("__")[2] for rule in json.loads(settings.read_text())["permissions"]["allow"]}

    said = user.cli("install", "claude")
    assert "--allow" in said
    assert "200,000 tokens" in said
    assert allowed() == {"ctx_stats"}
    user.cli("install", "claude", "--allow")
    user.cli("install", "claude")
    assert allowed() == {tool.name for tool in context_mode.TOOLS if tool.hints == context_mode.READS_ONLY}
    user.cli("install", "claude", "--no-allow")
    assert allowed() == {"ctx_stats"}
    user.cli("install", "claude", "--allow")
    user.cli("uninstall")
    assert settings.read_text() == mine


@pytest.mark.parametrize(
    "form", ["context-mode = {{command = {}, args = {}}}", "context-mode.command = {}\ncontext-mode.args = {}"]
)
def test_an_entry_that_was_respelled_fails_the_uninstall(form, user):
    user.cli("install", "codex")
    config = user.home / ".codex/config.toml"
    entry = tomllib.loads(config.read_text())["mcp_servers"]["context-mode"]
    config.write_text("[mcp_servers]\n" + form.format(json.dumps(entry["command"]), json.dumps(entry["args"])))
    report = user.cli("uninstall", code=1)
    assert "Delete it by hand" in report
    assert "is uninstalled" not in report
