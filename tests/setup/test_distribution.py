"""Each way in which the product is handed out: the lone file, install.sh, uvx, the plugin and configs/."""

import json
import shutil
import sys

import pytest
from installs import HOST_IDS, installed, lone_copy
from support import ROOT, TOOLS, noisy_log

import context_mode

pytestmark = pytest.mark.awkward_home


def test_the_main_job_from_the_lone_file(user):
    user.command = [sys.executable, "-I", "-S", lone_copy(user)]
    assert "order 7731" in user.serve().shell(f"cat '{user.write('app.log', noisy_log())}'")


def test_install_sh_and_a_custom_data_folder(user):
    done = user.run(["sh", ROOT / "install.sh", "claude"], CONTEXT_MODE_DIR=str(user.folder / "data"))
    assert done.returncode == 0, done.stderr
    installed(user).cli("run", stdin=noisy_log())
    assert list(user.folder.glob("data/projects/*/store.db"))
    assert not user.data.exists()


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


def files_in(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("host", [*HOST_IDS, "claude-plugin"])
def test_the_generated_folders_are_current(host, user):
    """After a change, run: python context_mode.py config HOST --output configs/HOST (claude-plugin: --output .)"""
    user.cli("config", host, "--output", "out")
    made, kept = user.project / "out", ROOT / "configs" / host
    if host == "claude-plugin":
        made, kept = made / ".claude-plugin", ROOT / ".claude-plugin"
    assert files_in(kept)
    assert files_in(made) == files_in(kept)


def test_the_version_has_one_source():
    plugin = json.loads((ROOT / ".claude-plugin/plugin.json").read_text())
    market = json.loads((ROOT / ".claude-plugin/marketplace.json").read_text())
    assert plugin["version"] == context_mode.__version__
    assert market["plugins"][0]["version"] == context_mode.__version__
