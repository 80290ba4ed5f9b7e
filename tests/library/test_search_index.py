"""Which files and texts are indexed, how they are cut up, and how the index follows changes."""

import json

import pytest
from sample_guide import GUIDE

pytest_plugins = ["shared_server"]


@pytest.fixture
def guide(shared_user, shared_server):
    shared_user.write("guide.md", GUIDE)
    shared_server.call("ctx_index", path="guide.md", source="guide")
    return shared_server


@pytest.mark.parametrize(
    "saved",
    [GUIDE.replace("\n", "\r\n").encode("utf-8-sig"), GUIDE.encode("utf-16"), GUIDE.replace("\n", "\r").encode()],
    ids=["BOM and CRLF", "UTF-16", "CR"],
)
def test_a_file_gives_the_same_however_it_was_saved(saved, shared_user, guide):
    expected = guide.search("retry upload")
    shared_user.write("guide.md", saved)
    assert guide.search("retry upload") == expected


def test_json_is_cut_by_key_path(shared_user, shared_server):
    services = {f"service{n}": {"port": 8000 + n, "about": f"Handles queue number {n}. " * 8} for n in range(40)}
    shared_user.write("a.json", "// ports\n" + json.dumps({"services": services}, indent=1)[:-1] + ",}")
    shared_server.call("ctx_index", path="a.json")
    reply = shared_server.search("service17 port", limit=1)
    assert "services.service17]" in reply
    assert "8017" in reply


def test_no_chunk_is_unbounded(shared_server):
    shared_server.call("ctx_index", content="# T\n" + "word " * 90_000 + "needle " + "word " * 9000, source="wall")
    reply = shared_server.search("needle")
    assert "needle" in reply
    assert len(reply) < 2500


def test_a_label_that_is_used_again_replaces_its_text(guide):
    guide.call("ctx_index", content="alpha", source="note")
    assert "alpha" in guide.search("alpha")
    guide.call("ctx_index", content="omega", source="note")
    assert "No match" in guide.search("alpha")


def test_a_file_is_followed_as_it_changes_and_goes(shared_user, guide):
    guide.call("ctx_index", content="omega", source="note")
    path = shared_user.write("guide.md", "# New\n\nfresh words")
    assert "fresh words" in guide.search("fresh")
    path.unlink()
    assert "No match" in guide.search("fresh")
    assert "omega" in guide.search("omega")


class TestAFolderInARepository:
    @pytest.fixture(scope="class")
    @staticmethod
    def indexer(module_user):
        """A server whose folder `docs` has three files to index, two ignored, a dependency and an image."""
        module_user.make_repository()
        module_user.write(".gitignore", "*.gen.md\n!keep.gen.md\n/docs/private/\n")
        for name in "a.md", "keep.gen.md", "x.gen.md", "private/b.md", "node_modules/c.md", "deep/d.py":
            module_user.write(f"docs/{name}", f"token {name}")
        module_user.write("docs/image.md", b"\x89PNG\r\n")
        return module_user.serve()

    def test_the_reply_says_what_was_skipped_and_why(self, indexer):
        reply = indexer.call("ctx_index", path="docs", source="docs")
        assert "Indexed 3 files" in reply
        assert "Skipped 2 (ignored by .gitignore): private, x.gen.md" in reply
        assert "Skipped 1 (binary): image.md" in reply

    def test_indexing_stops_at_the_limit_of_files(self, indexer):
        assert "Stopped at the limit of 1 file;" in indexer.call("ctx_index", path="docs", maxFiles=1)

    def test_the_command_line_picks_by_extension(self, indexer, module_user):
        assert "Indexed 1 file" in module_user.cli("index", "docs", "--ext", "py")

    def test_an_image_is_refused_by_its_kind(self, indexer):
        assert "is PNG image" in indexer.call("ctx_index", path="docs/image.md", error=True)

    def test_a_missing_path_is_refused(self, indexer):
        assert "not a file" in indexer.call("ctx_index", path="nope", error=True)


@pytest.fixture
def two_folders(shared_user):
    for name in "docs/a.md", "docs/b.txt", "docs/c.py", "docs2/d.md":
        shared_user.write(name, f"token {name}")


@pytest.mark.parametrize(
    "arguments", [{"include": ["**/*.{md,txt}"]}, {"extensions": "md,txt"}, {"exclude": ["docs/*.py"]}], ids=str
)
def test_globs_and_extensions_pick_a_folders_files(arguments, two_folders, shared_server):
    assert "Indexed 2 files" in shared_server.call("ctx_index", path="docs", source="docs", **arguments)


def test_a_folders_label_selects_its_files_alone(two_folders, shared_server):
    for _ in range(2):  # indexing it again adds no hits
        shared_server.call("ctx_index", path="docs", source="docs", exclude=["docs/*.py"])
    shared_server.call("ctx_index", path="docs2", source="project")
    assert shared_server.search("token", source="project").count("[source=") == 1
    assert shared_server.search("token", source="docs", limit=9).count("[source=") == 2


def test_an_indexed_folder_is_listed_grepped_and_followed(shared_user, shared_server):
    for name in "a.md", "deep/b.md":
        shared_user.write(f"docs/{name}", f"token in {name}")
    shared_server.call("ctx_index", path="docs", source="docs")
    shared_user.write("docs/deep/new.md", "a latecomer token")
    assert "latecomer" in shared_server.search("latecomer")

    sources = shared_server.call("ctx_read")
    assert sources.startswith('"docs" · 3 files')
    assert "\n" not in sources
    assert "\ndeep/new.md · 1 line" in shared_server.call("ctx_read", source="docs")
    assert shared_server.call("ctx_read", source="docs", grep="tok.+").count("1 matching line") == 3
    assert "latecomer" in shared_server.call("ctx_read", source="deep/new.md")


def test_a_new_file_in_an_indexed_folder_is_read_by_its_path(shared_user, shared_server):
    shared_user.write("app/deep/a.js", "res.sendFile = function (path) {\n}\n")
    shared_server.call("ctx_index", path="app")
    shared_user.write("app/a.js", "fresh")
    assert "fresh" in shared_server.call("ctx_read", source="./app/a.js")
    assert "fresh" in shared_server.call("ctx_read", source="a.js")


@pytest.mark.parametrize("in_git", [True, False])
def test_ignoring_is_as_git_says(in_git, user, server):
    user.write(".gitignore", "a[^x].md\n[[:upper:]].md\ntracked.md\n")
    for name in "ax.md", "ay.md", "B.md", "b.md", "tracked.md", "global.md":
        user.write(name, "token")
    if in_git:
        user.write("../home/.config/git/ignore", "global.md\n")
        user.make_repository()
        user.git("add", "-f", "tracked.md")
    server.call("ctx_index", path=".", source="all")
    names = [line.split()[0] for line in server.call("ctx_read", source="all").splitlines()[1:]]
    assert names == ["ax.md", "b.md", "tracked.md" if in_git else "global.md"]


def test_a_repository_inside_another_has_its_own_ignore_rules(user, server):
    for name, text in ("inner/.gitignore", "made.md"), ("inner/made.md", "token"), ("inner/kept.md", "token"):
        user.write(name, text)
    user.make_repository()
    user.make_repository(user.project / "inner")
    assert "(ignored by .gitignore): inner/made.md" in server.call("ctx_index", path=".")
