"""Finds the programs that a test runs, or skips it."""

import os

import pytest
from support import TOOLS, tool_folder


def with_tool(user, name):
    """Puts a tool from `.ci/install-tools` first on the user's PATH."""
    user.env["PATH"] = f"{tool_folder(name)}{os.pathsep}{user.env['PATH']}"


def require(user, program):
    """Skips the test for want of a program, unless the test tools are installed, which include it."""
    if not user.has(program):
        assert not TOOLS.exists(), f"{program} is missing; run .ci/install-tools"
        pytest.skip(f"{program} is not installed")
