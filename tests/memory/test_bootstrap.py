"""`ctx_bootstrap`: the facts about a project from which its first decisions are made."""

import pytest

GO_MOD = "module x/y\n\ngo 1.22\n\nrequire (\n\tgithub.com/jackc/pgx/v5 v5.1.0\n\tx/gin v1.0.0 // indirect\n)\n"


@pytest.fixture(scope="module")
def project_server(new_user):
    """The server of a project in four languages, one of whose manifests is broken."""
    user = new_user()
    package = {"name": "shop", "scripts": {"test": "vitest"}, "dependencies": {"jpg": "1", "express": "5"}}
    user.write("package.json", package)
    user.write("pyproject.toml", '[project]\nname = "tool"\ndependencies = ["flask-cors", "Django>=5"]')
    user.write("go.mod", GO_MOD)
    user.write("Cargo.toml", "[package")
    user.write(".github/workflows/ci.yml", "")
    return user.serve()


@pytest.mark.parametrize(
    "fact",
    [
        "Lists express (web framework)",
        "`vitest` [package.json]",
        "Lists django",
        "Needs Go 1.22 [go.mod]",
        "Lists pgx",
        "Could not be read",
        "GitHub Actions",
    ],
)
def test_it_states_facts_with_their_evidence(fact, project_server):
    assert fact in project_server.call("ctx_bootstrap")


@pytest.mark.parametrize("name", ["pg", "flask", "gin"])
def test_a_part_of_a_name_or_an_indirect_dependency_is_no_fact(name, project_server):
    assert f"Lists {name} " not in project_server.call("ctx_bootstrap")


def test_it_stores_nothing(project_server):
    project_server.call("ctx_bootstrap")
    assert "No decisions" in project_server.call("ctx_recall")


def test_the_offer_comes_once_a_project(user):
    assert "ctx_bootstrap" in user.started("startup")
    assert user.started("startup", "s2") == ""
