"""`upgrade`, and an install that follows the user's own copy of the file."""

import shutil
import sys

import pytest
from installs import installed, lone_copy, settings_of
from support import MODULE

import context_mode


@pytest.mark.awkward_home
@pytest.mark.slow
def test_an_upgrade_takes_only_a_newer_file_that_works(user):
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


@pytest.mark.slow
def test_an_upgrade_says_from_what_to_what(user):
    user.cli("install", "zed")
    newer = shutil.copy(MODULE, user.temp)
    (user.temp / MODULE.name).write_text(MODULE.read_text().replace(f'= "{context_mode.__version__}"', '= "9.0.0"', 1))
    assert f"from {context_mode.__version__} to 9.0.0" in user.cli("upgrade", "--from", newer)


@pytest.mark.awkward_home
def test_in_place_runs_the_vendored_file_and_leaves_its_folder_clean(user):
    source = lone_copy(user)
    user.command = [sys.executable, source]
    user.cli("install", "claude", "--in-place")
    lone_copy(user, "10.0.0")
    installed(user).cli("install", "zed")
    assert "10.0.0" in user.cli("--version")
    assert [path.name for path in source.parent.iterdir()] == ["context_mode.py"]
