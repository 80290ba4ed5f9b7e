"""Folders and projects: what is inside what, and the key that names a project."""

import context_mode


def test_a_folder_does_not_hold_its_longer_namesake(user):
    assert context_mode.is_inside(f"{user.project}/a", str(user.project))
    assert not context_mode.is_inside(f"{user.project}-old/a", str(user.project))


def test_a_projects_key_never_changes():
    """It names the files that hold users' decisions."""
    assert context_mode.Project("", "", "/home/user/shop", True).key == "shop-cf1caf9a1f3baad5"
