"""What is stored stays with its user and its project, and goes when it is purged."""

import sys

import pytest
from databases import SOME_OUTPUT
from hook_events import say
from sample_guide import GUIDE
from support import handle, noisy_log


@pytest.fixture
def guide(user, server):
    user.write("guide.md", GUIDE)
    server.call("ctx_index", path="guide.md", source="guide")
    return server


@pytest.mark.skipif(sys.platform == "win32", reason="no such modes")
def test_files_are_private_and_the_project_stays_clean(user, server):
    user.cli("install", "claude")
    server.call("ctx_remember", content="Keep the ledger exact")
    server.search("1", source=handle(server.shell(SOME_OUTPUT)))
    user.bash("make", noisy_log())
    user.hook("posttooluse", "{")
    paths = [user.data, *user.data.rglob("*")]
    assert {path.stat().st_mode & 0o777 for path in paths if path.is_dir()} == {0o700}
    assert {path.stat().st_mode & 0o777 for path in paths if not path.is_dir()} == {0o600}
    assert not list(user.project.iterdir())


def test_another_project_sees_nothing(user, guide):
    (other := user.folder / "elsewhere/project").mkdir(parents=True)
    assert "No match" in user.serve(cwd=other).search("upload")


def test_a_handle_names_one_output_in_all_projects(user, server):
    elsewhere = handle(user.cli("run", stdin=noisy_log(failure="ERROR temp"), cwd=user.temp))
    here = handle(user.cli("run", stdin=noisy_log(failure="ERROR project")))
    assert "ERROR temp" in server.read_all(elsewhere)
    assert "ERROR project" in server.read_all(here)


def test_each_purge_takes_only_what_it_names_and_only_when_confirmed(user, guide):
    guide.call("ctx_remember", content="Keep this for good")
    say(user, "A request of another conversation", session="other")
    assert "Nothing was deleted" in guide.call("ctx_purge", confirm=False)
    assert "only one" in guide.call("ctx_purge", confirm=True, scope="project", sessionId="x", error=True)

    assert "1 source and 1 event" in guide.call("ctx_purge", confirm="TRUE", sessionId="other")
    assert "three times" in guide.search("upload")

    assert "--yes" in user.cli("purge", code=1)
    assert "1 source" in user.cli("purge", "--yes")
    assert b"upload" not in user.stored_bytes()
    assert b"another conv" not in user.stored_bytes()
    assert "Keep this" in guide.call("ctx_recall")

    user.cli("purge", "--decisions", "--yes")
    assert b"Keep this" not in user.stored_bytes()


def test_an_empty_session_name_is_refused(user):
    assert "is empty" in user.cli("purge", "--session", "", "-y", code=1)
