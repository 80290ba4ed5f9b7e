"""Which project a decision belongs to, as folders are moved, copied and cloned."""

import re
import shutil

import pytest
from saved_decisions import remember
from support import User


@pytest.mark.parametrize("in_git", [False, True])
def test_decisions_follow_a_moved_folder_and_not_a_copy(in_git, user):
    copy, moved = user.folder / "copy/project", user.folder / "renamed"
    user.write("README.md", "A shop")
    if in_git:
        user.make_repository()
    user.cli("memory", "add", "Keep the ledger exact")
    shutil.copytree(user.project, copy)
    assert "ledger" not in user.cli("memory", "list", "ledger", cwd=copy)
    user.project.rename(moved)
    assert "#1 [" in user.cli("memory", "list", cwd=moved)
    user.project.mkdir()
    assert "No decisions" in user.cli("memory", "list")


def test_a_clone_has_the_decisions_of_its_remote_and_can_adopt_others(user):
    clone = user.folder / "clone"
    user.make_repository()
    user.git("remote", "add", "origin", "git@example.com:team/shop.git")
    user.cli("memory", "add", "Keep the ledger exact")
    user.git("clone", "-q", user.project, clone)
    user.git("remote", "set-url", "origin", "https://me@example.com/team/shop", cwd=clone)
    assert "#1 [" in user.cli("memory", "list", cwd=clone)
    user.git("remote", "set-url", "origin", "https://example.com/team/blog.git", cwd=clone)
    assert "#1 [" not in user.cli("memory", "list", cwd=clone)

    next(user.data.glob("decisions/*.home")).unlink()  # the database no longer says whose it is
    name = re.search(r"  (project-\w+): 1 decision", user.cli("memory", cwd=clone))[1]
    assert "Imported 1" in user.cli("memory", "adopt", name, cwd=clone)
    assert "#1 [" in user.cli("memory", cwd=clone)


def test_worktrees_share_and_namesakes_do_not(user):
    tree, namesake = user.folder / "tree", user.folder / "other/project"
    user.make_repository()
    user.git("worktree", "add", "-q", tree)
    user.cli("memory", "add", "Saved in a worktree", cwd=tree)
    user.git("worktree", "remove", tree)
    assert "Saved in a worktree" in user.cli("memory", "list")
    namesake.mkdir(parents=True)
    user.make_repository(namesake)
    assert "No decisions" in user.cli("memory", "list", cwd=namesake)


def test_a_template_and_a_reused_path_give_no_decisions(user):
    user.make_repository(user.temp)
    user.git("clone", "-q", user.temp, ".")
    user.cli("memory", "add", "Keep the ledger exact")
    user.git("remote", "set-url", "origin", "https://example.com/team/shop")
    user.git("clone", "-q", user.temp, wiki := user.folder / "wiki")
    assert "No decisions" in user.cli("memory", cwd=wiki)
    user.started("startup")
    user.project.rename(old := user.folder / "old")
    user.project.mkdir()
    user.make_repository()
    assert "No decisions" in user.cli("memory")
    assert "#1 [" in user.cli("memory", cwd=old)


@pytest.fixture
def elsewhere(user):
    """The same person, in another project."""
    other = User(user.folder)
    other.project = user.temp
    yield other
    other.close()


def test_the_users_own_decisions_hold_in_every_project(server, elsewhere):
    remember(server, "Answer in Danish", scope="user")
    assert "Danish" in elsewhere.started("startup")
    assert "Danish" in elsewhere.cli("memory", "--user")
    assert "Danish" in elsewhere.serve().call("ctx_recall")
    assert "Danish" not in elsewhere.cli("memory")


def test_a_search_covers_other_projects_only_on_request(server, elsewhere):
    server.call("ctx_index", content="Uploads are tried three times", source="notes")
    assert "three times" in elsewhere.serve().search("uploads", project="global")
    assert "three times" not in elsewhere.serve().search("uploads")
