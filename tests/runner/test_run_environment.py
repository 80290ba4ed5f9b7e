"""Code runs with the user's variables, and with a temp folder of its own."""

import os

import pytest

pytest_plugins = ["shared_server"]

VARIABLES = {"ENV": "staging", "NODE_OPTIONS": "--max-old-space-size=6000", "PS4": "mine"}


@pytest.fixture(scope="module")
def printed(module_user):
    """The lines of a reply: the status, some variables, the working folder and the temp folder."""
    trap = module_user.write("trap.sh", "echo injected")
    server = module_user.serve(
        BASH_ENV=str(trap), NODE_OPTIONS="-x", GH_TOKEN="t", GOFLAGS="-mod=mod", TMPDIR=str(module_user.project)
    )
    return server.shell('echo "$GH_TOKEN $GOFLAGS ${NODE_OPTIONS-gone}"; cat; pwd; echo $TMPDIR').split("\n")


def test_code_gets_the_variables_but_no_start_up_file(printed):
    assert printed[:2] == ["exit 0", "t -mod=mod -x"]


def test_code_runs_in_the_project_with_no_input(printed, module_user):
    assert printed[2] == str(module_user.project)


def test_the_temp_folder_is_never_in_the_project(printed, module_user):
    assert not printed[3].startswith(str(module_user.project))


def test_the_temp_folder_goes_with_the_run(printed):
    assert not os.path.exists(printed[3])


def test_a_harmless_value_of_a_risky_variable_is_passed_on(user):
    assert user.serve(**VARIABLES).shell("echo $ENV $NODE_OPTIONS") == "exit 0\nstaging --max-old-space-size=6000"


def test_the_run_command_passes_on_the_whole_environment(user):
    assert f"mine\n{user.temp}" in user.cli("run", "--", "printenv", "PS4", "TMPDIR", **VARIABLES)


def test_a_missing_module_names_an_inactive_virtual_environment(shared_user, shared_server):
    shared_user.write(".venv/pyvenv.cfg", "")
    reply = shared_server.call("ctx_execute", language="python", code="import absent", error=True)
    assert "run .venv/bin/python" in reply


def test_a_missing_program_names_an_inactive_virtual_environment(shared_user, shared_server):
    shared_user.write(".venv/pyvenv.cfg", "")
    shared_user.write(".venv/bin/mytool", "")
    assert "run .venv/bin/mytool" in shared_server.shell("mytool", error=True)


def test_a_virtual_environment_that_the_code_uses_is_not_named(shared_user, shared_server):
    shared_user.write(".venv/pyvenv.cfg", "")
    shared_user.write(".venv/bin/mytool", "")
    assert "not active" not in shared_server.shell("PATH=.venv/bin:$PATH python3 -c 'import absent'", error=True)
