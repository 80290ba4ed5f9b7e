"""The user's rules against reading a file hold in every tool that could read it."""

import pytest
from config_file import rules

pytest_plugins = ["shared_server"]


@pytest.fixture(params=["./docs/private.txt", "private.txt", "docs/**", "/docs/*.txt", "**/priv*", "/{project}/docs"])
def guarded(request, shared_user, shared_server):
    """A server that has indexed docs/private.txt, which a rule has since forbidden. link.txt leads to that file."""
    shared_user.write("docs/private.txt", "classified")
    (shared_user.project / "link.txt").symlink_to("docs/private.txt")
    shared_server.call("ctx_index", path="docs/private.txt")
    rules(shared_user, deny=[f"Read({request.param.format(project=shared_user.project)})"])
    return shared_server


def test_the_file_tools_refuse_the_file_by_any_path(guarded):
    for path in "docs/private.txt", "link.txt", "docs/../docs/private.txt":
        assert "Denied by" in guarded.call("ctx_index", path=path, error=True)
        assert "Denied by" in guarded.call("ctx_execute_file", path=path, language="shell", code="true", error=True)


def test_shell_may_name_the_file_but_not_open_it(guarded):
    assert "Denied by" in guarded.shell("cat docs/private.txt", error=True)
    assert "Denied by" in guarded.shell("cd docs && grep x private.txt", error=True)
    assert "Denied by" in guarded.shell("cat private.txt", cwd="docs", error=True)
    assert "Denied by" not in guarded.shell("grep docs/private.txt /dev/null", error=True)


def test_the_file_is_left_out_of_the_index(guarded):
    assert "forbidden by a Read rule" in guarded.call("ctx_index", path=".")
    assert "No match" in guarded.search("classified")


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ("grep -rn TOKEN .", True),
        ("grep -rn TOKEN --include=*.py .", False),
        ("grep -rn TOKEN . --exclude .env --exclude-dir=config", False),
        ("jq .env package.json", False),
        ("jq . .env", True),
        ("(cd src); cat config/prod.json", True),
        ("cd src; cd -; cat config/prod.json", True),
        ("bash -c 'cd src'; cat $PWD/config/prod.json", True),
        ("cd src; cat config/prod.json", False),
        ("grep -r TOKEN --exclude=*.log --include=*.py .", True),
        ("grep -r TOKEN --exclude-dir=config config/prod.json", True),
        ("wc -l *", False),
        ("git diff -- . ':!.env'", False),
        ("git log --grep .env", False),
        ("ls . config", False),
    ],
)
def test_a_path_rule_holds_for_the_files_that_a_command_opens(code, is_refused, shared_user, shared_server):
    for name in ".env", "config/prod.json", "src/a.py":
        shared_user.write(name, "TOKEN")
    (shared_user.project / "secrets").mkdir()
    rules(shared_user, deny=["Read(./.env)", "Read(./config/prod.json)", "Read(./secrets/**)"])
    assert ("Denied by" in shared_server.shell(code, error=None)) == is_refused
