"""When a hook brings a decision to the agent: with a prompt, a file or a repository."""

import pytest
from bench import decisions
from hook_events import use
from saved_decisions import remember


def added(user, prompt):
    """What the hook adds to a prompt."""
    return user.claude("UserPromptSubmit", prompt=prompt).get("additionalContext", "")


@pytest.fixture
def architect(user):
    """A user who has saved the decisions of tests/decisions.txt."""
    decisions.save(user, [decision for decision, _ in decisions.PAIRS])
    return user


def test_most_prompts_find_their_decision(architect):
    assert decisions.recall(architect) >= 0.8


def test_a_decision_arrives_once_between_compactions(architect):
    assert "Cache parsed" not in architect.started("startup")
    for _ in range(2):
        assert "Cache parsed templates" in added(architect, "persist the template cache on disk")
        assert added(architect, "what is the reason for the template cache?") == ""
        architect.started("compact")


def test_an_unrelated_prompt_brings_none(architect):
    assert added(architect, "Why is the sky blue?") == ""
    assert added(architect, "commit this and push the branch") == ""


def test_a_prompt_brings_at_most_three(architect):
    five = ". ".join(decision for decision, _ in decisions.PAIRS[1:6])
    assert added(architect, five).count("\n- #") == 3


def test_a_file_brings_the_decisions_that_name_it(user, server):
    user.write("src/api/client.py", "")
    remember(server, "api/client.py is generated; edit schema.yaml instead, and see Node.js")

    def read(path):
        return user.claude("PostToolUse", tool_name="Read", tool_input={"file_path": path}).get("additionalContext", "")

    assert read("web/client.py") == ""
    assert read("src/api/client.py").endswith("see Node.js [schema.yaml: no longer exists]")
    assert read("src/api/client.py") == ""


def test_a_file_of_another_repository_brings_none_of_this_ones_decisions(user, server, tmp_path):
    remember(server, "src/db.py must use Postgres only")
    assert use(user, "Read", file_path=str(tmp_path / "web/src/db.py")) == {}
    assert "Postgres" in use(user, "Read", file_path=str(user.project / "src/db.py"))["additionalContext"]


@pytest.fixture
def shop(user):
    """A repository with a decision, beside another. The host starts in the folder above both."""
    for name in "shop", "blog":
        user.write(f"{name}/cart.py", "total = 0\n")
        user.make_repository(user.project / name)
        remember(user.serve(cwd=user.project / name), f"Prices in the {name} are whole cents")
    return user.project / "shop"


def test_decisions_arrive_when_the_agent_enters_their_repository(shop, user):
    assert "No saved decisions" not in user.started("startup")
    told = user.bash("cd shop && ls", "cart.py")["additionalContext"]
    assert "Prices in the shop" in told
    assert "blog" not in told


def test_a_repositorys_decisions_arrive_once(shop, user):
    user.bash("cd shop && ls", "cart.py")
    assert user.bash("cd shop && ls", "cart.py") == {}


def test_a_decision_is_saved_for_the_repository_that_is_named(shop, user, server):
    remember(server, "The cart never rounds", repository="shop")
    assert "never rounds" in user.serve(cwd=shop).call("ctx_recall")
