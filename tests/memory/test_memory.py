"""Decisions, and the facts that start them."""

import json
import re
import shutil

import pytest
from bench import decisions
from support import User


def remember(server, content, **arguments):
    return server.call("ctx_remember", content=content, **arguments)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("Always use pnpm to install packages here", "always use pnpm to install the packages here.", True),
        ("Run the linter before each commit", "Always run the linter before each commit please", True),
        ("Always squash commits before merging to main", "Never squash commits before merging to main", False),
        ("The request timeout for the API is 30 seconds", "The request timeout for the API is 60 seconds", False),
        ("We use PostgreSQL for the main orders database", "We use MySQL for the main orders database", False),
        ("Prefer tabs over spaces in all source files", "Prefer spaces over tabs in all source files", False),
        ("Workers can write to the primary database", "Workers can't write to the primary database", False),
        ("Wir verwenden Redis für den Cache", "Wir verwenden Redis nicht für den Cache", False),
        ("We use Redis for the session cache here", "We stopped using Redis for the session cache here", False),
        ("Use moment for dates in the frontend code", "Using moment for dates in the frontend code is banned", False),
        ("Compare values with == in the template code", "Compare values with === in the template code", False),
        ("不要使用制表符", "要使用制表符", False),
        ("The frontend calls the gateway", "The gateway calls the frontend", False),
        ("Kafka feeds the orders service", "Kafka feeds the orders and billing service", False),
        ("Run the linter before each commit to main", "Run the linter after each commit to main", False),
    ],
)
def test_duplicates(first, second, same, server):
    remember(server, first)
    reply = remember(server, second)
    assert reply.startswith("Not stored twice: it matches #1" if same else "Remembered #2")


def test_replacing_keeps_history_and_forgetting_deletes(user, server):
    remember(server, "Use library Alpha", type="constraint", reason="it is small")
    assert "#1 is now history" in remember(server, "Use library Beta", replaces="#1")
    start = user.started("startup")
    assert "Beta" in start
    assert "Alpha" not in start
    assert "replaced by #2] Use library Alpha Reason: it is small" in server.call("ctx_recall", query="library")
    assert "already replaced" in remember(server, "Use Gamma", replaces=1, error=True)
    for number in 2, 1:
        server.call("ctx_remember", forget=number)
    assert b"library" not in user.stored_bytes()
    assert "no decision #1" in server.call("ctx_remember", forget=1, error=True)


def test_recall_and_the_budget_at_start(user, server):
    for n in range(40):
        remember(server, f"Rule {n} holds for module m{n}, since it was measured twice", type="constraint")
    remember(server, "Queues carry the events", type="architecture")
    assert server.call("ctx_recall").startswith("10 of 41 decisions:\n#41")
    assert server.call("ctx_recall", type="constraint", limit=99).startswith("40 of 40")
    assert server.call("ctx_recall", query="queue").startswith("1 of 1")
    start = user.started("startup")
    assert len(start.encode()) <= 2000
    assert "Rule 39 " in start
    assert f"{40 - start.count('constraint: ')} more constraint" in start


def added(user, prompt):
    return user.claude("UserPromptSubmit", prompt=prompt).get("additionalContext", "")


def test_a_decision_arrives_once_between_compactions(user):
    decisions.save(user, [decision for decision, _ in decisions.PAIRS])
    assert decisions.recall(user) >= 0.8
    assert "Cache parsed" not in user.started("startup")
    for _ in range(2):
        assert "Cache parsed templates" in added(user, "persist the template cache on disk")
        assert added(user, "what is the reason for the template cache?") == ""
        user.started("compact")
    assert added(user, "Why is the sky blue?") == ""
    assert added(user, "commit this and push the branch") == ""
    assert added(user, ". ".join(decision for decision, _ in decisions.PAIRS[1:6])).count("\n- #") == 3


def test_a_file_brings_the_decisions_that_name_it(user, server):
    user.write("src/api/client.py", "")
    remember(server, "api/client.py is generated; edit schema.yaml instead, and see Node.js")

    def read(path):
        return user.claude("PostToolUse", tool_name="Read", tool_input={"file_path": path}).get("additionalContext", "")

    assert read("web/client.py") == ""
    assert read("src/api/client.py").endswith("see Node.js [schema.yaml: no longer exists]")
    assert read("src/api/client.py") == ""


@pytest.mark.parametrize("in_git", [False, True])
def test_decisions_follow_a_moved_folder(in_git, user):
    user.write("README.md", "A shop")
    if in_git:
        user.make_repository()
    user.cli("memory", "add", "Keep the ledger exact")
    shutil.copytree(user.project, template_copy := user.folder / "copy/project")
    assert "ledger" not in user.cli("memory", "list", "ledger", cwd=template_copy)
    user.project.rename(moved := user.folder / "renamed")
    assert "#1 [" in user.cli("memory", "list", cwd=moved)
    user.project.mkdir()
    assert "No decisions" in user.cli("memory", "list")


def test_decisions_reach_a_second_clone_and_an_old_database_is_adopted(user):
    user.make_repository()
    user.git("remote", "add", "origin", "git@example.com:team/shop.git")
    user.cli("memory", "add", "Keep the ledger exact")
    user.git("clone", "-q", user.project, clone := user.folder / "clone")
    for url, is_same in ("https://me@example.com/team/shop", True), ("https://example.com/team/blog.git", False):
        user.git("remote", "set-url", "origin", url, cwd=clone)
        assert ("#1 [" in user.cli("memory", "list", cwd=clone)) == is_same
    next(user.data.glob("decisions/*.home")).unlink()
    name = re.search(r"  (project-\w+): 1 decision", user.cli("memory", cwd=clone))[1]
    assert "Imported 1" in user.cli("memory", "adopt", name, cwd=clone)
    assert "#1 [" in user.cli("memory", cwd=clone)


def current(user):
    return sorted(re.findall(r"(?m)^#\d+ \[(?![^]]*replaced)[^]]*\] (.*)", user.cli("memory")))


@pytest.fixture
def team(user):
    user.make_repository()
    for text in "Use tabs", "Queues carry the events", "Deploy on Mondays":
        user.cli("memory", "add", text)
    assert not (user.project / "DECISIONS.md").exists()
    user.cli("memory", "share")
    user.git("add", ".")
    user.git("commit", "-qm", "Share")
    mate = User(user.folder / "mate")
    mate.git("clone", "-q", user.project, ".")
    return user, mate


def test_two_clones_add_replace_and_forget_on_branches_and_agree(team):
    user, mate = team
    assert "(from DECISIONS.md): Use tabs" in mate.started("startup")
    assert mate.git("status", "--porcelain") == ""
    mate.git("switch", "-qc", "side")
    mate.cli("memory", "add", "Invoices are immutable")
    mate.cli("memory", "forget", re.search(r"#(\d+).*Mondays", mate.cli("memory"))[1])
    user.cli("memory", "add", "Prices include VAT")
    user.cli("memory", "add", "Indent with spaces", "--replaces", "1")
    for person in team:
        person.git("commit", "-qam", "Decide")
    user.git("pull", "-q", "--no-rebase", mate.project, "side")
    mate.git("pull", "-q", "--no-rebase", user.project, "main")
    agreed = ["Indent with spaces", "Invoices are immutable", "Prices include VAT", "Queues carry the events"]
    assert current(user) == agreed
    assert current(mate) == agreed
    assert "Mondays" not in user.cli("memory")
    assert user.git("status", "--porcelain") == ""
    assert mate.git("status", "--porcelain") == ""


def test_the_shared_file_is_edited_by_hand_and_left_alone_when_damaged(team):
    user, mate = team
    path = user.project / "DECISIONS.md"
    odd = "~~Two lines~~ & &lt; <br>\n<!-- 2026-01-01 -->"
    user.cli("memory", "add", odd)
    edited = path.read_text().replace("Use tabs", "Use wide tabs") + "\nA remark.\n\n* Written by hand,\n  at length\n"
    path.write_bytes(b"\xef\xbb\xbf" + edited.replace("\n", "\r\n").encode())
    listed = user.cli("memory")
    assert "replaced] Use tabs" in listed
    assert "] Use wide tabs" in listed
    assert "hand,\nat length" in listed
    mate.write("DECISIONS.md", edited)
    assert f"] {odd}\n" in mate.cli("memory")
    path.write_text(damaged := edited + "<<<<<<< HEAD\n- Ours\n=======\n- Theirs\n>>>>>>> side\n")
    assert "conflict marker" in user.cli("memory", "add", "Made meanwhile")
    assert path.read_text() == damaged
    path.write_text(edited)
    user.cli("memory", "share")
    assert "Made meanwhile" in current(user)
    assert "Made meanwhile" in path.read_text()
    assert "A remark." in path.read_text()


def test_a_file_of_that_name_that_is_not_ours_stays(user):
    path = user.write("DECISIONS.md", text := "# Ours\n\nWe took up context-mode in May.\n- We meet on Mondays\n")
    user.cli("memory", "add", "Use tabs")
    assert "another file" in user.cli("memory", "share", code=1)
    assert current(user) == ["Use tabs"]
    assert "by hand" in user.cli("memory", "export", "DECISIONS.md", code=1)
    assert path.read_text() == text


def test_what_is_forgotten_stays_so_through_exports(user):
    other = User(user.folder, "other")
    user.cli("memory", "add", "Use A")
    user.cli("memory", "add", "Use B", "--replaces", "1")
    user.cli("memory", "add", "Deploy on Mondays")
    user.cli("memory", "export", "DECISIONS.md")
    assert "- [replaced] Use A" in (user.project / "DECISIONS.md").read_text()
    assert "Mondays" in other.started("startup")
    stale = other.cli("memory", "export")
    user.cli("memory", "forget", "3")
    other.cli("memory", "import", "-", stdin=user.cli("memory", "export"))
    user.cli("memory", "import", "-", stdin=stale)
    assert current(user) == current(other) == ["Use B"]


def test_the_users_own_decisions_and_a_search_of_all_projects(user, server):
    remember(server, "Answer in Danish", scope="user")
    server.call("ctx_index", content="Uploads are tried three times", source="notes")
    other = User(user.folder)
    other.project = user.temp
    assert "Danish" in other.started("startup")
    assert "Danish" in other.cli("memory", "--user")
    assert "Danish" in other.serve().call("ctx_recall")
    assert "Danish" not in other.cli("memory")
    assert "three times" in other.serve().search("uploads", project="global")
    assert "three times" not in other.serve().search("uploads")


def test_the_offer_comes_once_a_project(user):
    assert "ctx_bootstrap" in user.started("startup")
    assert user.started("startup", "s2") == ""


def test_worktrees_share_and_namesakes_do_not(user):
    user.make_repository()
    user.git("worktree", "add", "-q", tree := user.folder / "tree")
    user.cli("memory", "add", "Saved in a worktree", cwd=tree)
    user.git("worktree", "remove", tree)
    assert "Saved in a worktree" in user.cli("memory", "list")
    (namesake := user.folder / "other/project").mkdir(parents=True)
    user.make_repository(namesake)
    assert "No decisions" in user.cli("memory", "list", cwd=namesake)


def test_export_then_import_loses_nothing(user, server):
    remember(server, "Use A", type="convention")
    remember(server, "To be forgotten")
    remember(server, "Two lines 😀\n\n- a bullet\n## a heading\n<!-- {} -->\n    indented", type="pattern")
    remember(server, "Use B", replaces=1)
    remember(server, "Use A", replaces=4)
    server.call("ctx_remember", forget=2)
    user.cli("memory", "export", "decisions.md")
    exported = (user.project / "decisions.md").read_text()
    other = User(user.folder, "empty home")
    user.write("saved.md", exported.replace("\n", "\r\n").encode("utf-16"))
    assert "Imported 4" in other.cli("memory", "import", "saved.md")
    assert other.cli("memory", "export") == exported
    assert other.cli("memory", "list") == user.cli("memory", "list")
    assert "Imported 0" in other.cli("memory", "import", "decisions.md")
    user.write("decisions.md", exported.replace("Two lines", "Three lines") + "- Added by a teammate\n")
    assert "Imported 2" in other.cli("memory", "import", "decisions.md")
    assert "replaced by #6] Two lines" in other.cli("memory", "list")
    assert "line 1 is not under" in other.cli("memory", "import", "-", stdin="- stray", code=1)


def test_contexers_file_and_tool_names(user, server):
    entry = {
        "id": "a-1",
        "type": "decision",
        "subtype": "constraint",
        "session_id": "old",
        "timestamp": "2026-01-05T12:00:00+00:00",
    }
    entries = [{**entry, "content": "Never log tokens"}, {**entry, "type": "task", "content": "Fix the bug"}]
    entries += [{**entry, "content": "Unsure", "status": status} for status in ("ignored", "pending_approval")]
    reply = user.cli("memory", "import", user.write("old.json", {"entries": entries}))
    assert "Imported 1" in reply
    assert "Left out 1 (ignored)" in reply
    assert "1 (pending_approval)" in reply
    assert "#1 [constraint, 2026-01-05] Never log tokens" in server.call("get_context", entry_type="constraint")
    assert "(pattern)" in server.call(
        "update_context", content="Handlers are thin", subtype="pattern", repo_path=str(user.project)
    )
    assert "Handlers" in server.call("get_context_for_prompt", prompt="why are handlers thin?")
    server.call("capture_context", description="Port the exporter")
    assert "Port the exporter" in server.search("exporter")
    assert "Port" not in server.call("get_context")
    assert server.call("bootstrap_context") == server.call("ctx_bootstrap")
    assert "get_context" not in json.dumps(server.request("tools/list"))


def test_bootstrap_states_facts_with_evidence_and_stores_nothing(user, server):
    user.write(
        "package.json", {"name": "shop", "scripts": {"test": "vitest"}, "dependencies": {"jpg": "1", "express": "5"}}
    )
    user.write("pyproject.toml", '[project]\nname = "tool"\ndependencies = ["flask-cors", "Django>=5"]')
    user.write(
        "go.mod",
        "module x/y\n\ngo 1.22\n\nrequire (\n\tgithub.com/jackc/pgx/v5 v5.1.0\n\tx/gin v1.0.0 // indirect\n)\n",
    )
    user.write("Cargo.toml", "[package")
    user.write(".github/workflows/ci.yml", "")
    reply = server.call("ctx_bootstrap")
    for fact in (
        "Lists express (web framework)",
        "`vitest` [package.json]",
        "Lists django",
        "Needs Go 1.22 [go.mod]",
        "Lists pgx",
        "Could not be read",
        "GitHub Actions",
    ):
        assert fact in reply
    assert not any(f"Lists {name} " in reply for name in ("pg", "flask", "gin"))
    assert "No decisions" in server.call("ctx_recall")


def test_types_can_be_guessed_and_changed(user, server):
    assert "(constraint)" in remember(server, "Never commit generated files")
    assert "(pattern)" in user.cli("memory", "add", "--type", "pattern", "Indent with tabs")
    assert "#2 [convention" in remember(server, "Indent with tabs", type="convention")
    exported = user.cli("memory", "export")
    for text in exported.replace("tabs", "spaces"), exported, exported.replace("## convention", "## architecture"):
        assert "Imported 1" in user.cli("memory", "import", "-", stdin=text)
    current = server.call("ctx_recall")
    assert "architecture" in current
    assert "tabs" in current
    assert "spaces" not in current


def test_forgetting_a_replacement_leaves_history_as_history(server):
    remember(server, "Use A")
    remember(server, "Use B", replaces=1)
    server.call("ctx_remember", forget=2)
    assert ", replaced] Use A" in server.call("ctx_recall", query="use")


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


def test_an_edit_beside_an_addition_survives_a_merge(team):
    user, mate = team
    mate.write("DECISIONS.md", (mate.project / "DECISIONS.md").read_text().replace("Mondays", "Tuesdays"))
    user.cli("memory", "add", "Prices include VAT")
    for person in team:
        person.git("commit", "-qam", "Decide")
    user.git("pull", "-q", "--no-rebase", mate.project, "main")
    assert current(user) == ["Deploy on Tuesdays", "Prices include VAT", "Queues carry the events", "Use tabs"]


def test_a_change_on_a_branch_without_the_file_waits_for_it(team):
    user, _ = team
    user.git("switch", "-qc", "old", "HEAD~")
    user.cli("memory", "add", "Indent with spaces", "--replaces", "1")
    user.git("switch", "-q", "main")
    before = (user.project / "DECISIONS.md").read_text()
    assert "Use tabs" not in current(user)
    assert "Indent with spaces" in user.started("startup")
    assert (user.project / "DECISIONS.md").read_text() == before  # neither a list nor a hook writes to it
    user.cli("memory", "add", "Wrap at 100")
    assert "Indent with spaces" in (user.project / "DECISIONS.md").read_text()
    assert "Imported 0" in user.cli("memory", "import", "DECISIONS.md")


def test_markdown_as_people_write_it(team):
    user, _ = team
    more = "\n## Constraints:\n\n1. Numbered and\nwrapped\n- ~~Old~~ (dropped)\n"
    more += "\n<!--\n- Hidden\n-->\n```\n- name: x\n```\n"
    before = current(user)
    user.write("DECISIONS.md", (user.project / "DECISIONS.md").read_text() + more)
    assert set(current(user)) - set(before) == {"Numbered and"}
    assert "Numbered and\nwrapped" in user.cli("memory", "--type", "constraint")


@pytest.mark.parametrize(
    "heading", ["## Don't", "## Open questions", "## Anti-patterns", "## pattern\n### Avoid", "# Never"]
)
def test_a_bullet_comes_with_a_heading_that_changes_its_sense(heading, team):
    user, _ = team
    path = user.project / "DECISIONS.md"
    path.write_text(path.read_text() + f"\n{heading}\n\n- Force-push to main\n")
    wanted = heading.rpartition("# ")[2] + ": Force-push to main"
    assert wanted in user.started("startup")
    user.cli("memory", "add", "Retry with backoff", "--type", "pattern")
    assert {wanted, "Retry with backoff"} <= set(current(user))


def test_bullets_edited_by_hand_are_read_as_written(team):
    user, _ = team
    path = user.project / "DECISIONS.md"
    user.cli("memory", "forget", "2")
    text = re.sub(r"(Mondays <!--.*-->)", r"\1\n  except on holidays", path.read_text())
    text += "\n## Conventions\n\n### Releases\n\n- Steps:\n\n  1. Tag it\n- ~~Python 3.9~~ Python 3.12 at least\n"
    path.write_text(text + "- Queues carry the events\n\n## Rejected ideas\n\n### Stores\n\n- Move to MongoDB\n")
    path.write_text(path.read_text() + "\n## Deprecated APIs\n\n- Never call v1\n- ~~Use Redis~~ no longer true\n")
    listed = user.cli("memory")
    assert "Deprecated APIs: Never call v1" in current(user)
    assert "replaced] Deprecated APIs: Use Redis" in listed
    assert "] Deploy on Mondays\nexcept on holidays" in listed
    assert "replaced] Move to MongoDB" in listed
    assert "Steps:\n\n1. Tag it" in user.cli("memory", "--type", "convention")
    assert {"Releases: Queues carry the events", "Releases: ~~Python 3.9~~ Python 3.12 at least"} < set(current(user))


def test_a_shared_file_in_another_encoding_is_not_rewritten(team):
    user, _ = team
    path = user.project / "DECISIONS.md"
    path.write_bytes(data := path.read_bytes() + "\n- Не удаляйте логи\n".encode("cp1251"))
    assert "not saved as UTF-8" in user.cli("memory", "add", "Keep logs for a year")
    assert path.read_bytes() == data


def test_masking_in_a_decision_is_told(server):
    assert "was masked: “Log in with DB_PASSWORD=[masked]”" in remember(server, "Log in with DB_PASSWORD=Zq8vLm2xPw")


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


def test_they_arrive_once(shop, user):
    user.bash("cd shop && ls", "cart.py")
    assert user.bash("cd shop && ls", "cart.py") == {}


def test_a_decision_is_saved_for_the_repository_that_is_named(shop, user, server):
    remember(server, "The cart never rounds", repository="shop")
    assert "never rounds" in user.serve(cwd=shop).call("ctx_recall")


def test_a_file_of_another_repository_brings_none_of_this_ones_decisions(user, server, tmp_path):
    remember(server, "src/db.py must use Postgres only")
    outside = {"file_path": str(tmp_path / "web/src/db.py")}
    assert user.claude("PostToolUse", tool_name="Read", tool_input=outside, tool_response={}) == {}
    inside = {"file_path": str(user.project / "src/db.py")}
    assert (
        "Postgres"
        in user.claude("PostToolUse", tool_name="Read", tool_input=inside, tool_response={})["additionalContext"]
    )
