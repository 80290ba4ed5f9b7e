"""The store keeps within its size and its age, and decisions outlast both."""

import time

import pytest
from databases import change_database
from sample_guide import GUIDE
from support import handle


@pytest.mark.slow
def test_the_cache_keeps_its_cap_and_returns_space(user):
    server = user.serve(CONTEXT_MODE_CACHE_MB="3")
    server.call("ctx_remember", content="Keep the ledger exact")
    labels = [handle(server.shell(f"seq {n} 100000")) for n in range(12)]
    assert len(user.stored_bytes()) < 3_200_000
    assert "Keep the ledger" in server.call("ctx_recall")
    is_kept = [f'"{label}"' in server.call("ctx_read") for label in labels]
    assert is_kept == sorted(is_kept)
    assert not is_kept[0]
    assert is_kept[-2]


def test_the_oldest_source_of_all_projects_goes_first(user):
    older, newer = (user.serve(cwd=folder, CONTEXT_MODE_CACHE_MB="4") for folder in (user.temp, user.project))
    older.shell("seq 200000")
    labels = [handle(newer.shell("seq 200000")) for _ in range(2)]
    assert "Nothing is stored" in older.call("ctx_read")
    assert labels[-1] in newer.call("ctx_read")


def age(user, days):
    """Makes every source this old and unused, and the next tidying due."""
    change_database(user, "store", "UPDATE sources SET created = ?, used = 0", time.time() - days * 86400)
    (user.data / "tidied").unlink()


def test_sources_last_fourteen_days(user, server):
    user.write("guide.md", GUIDE)
    server.call("ctx_index", path="guide.md", source="guide")
    server.call("ctx_remember", content="Keep this for good")
    age(user, 13)
    assert "three times" in user.serve().search("upload")
    age(user, 15)
    assert "No match" in user.serve().search("upload")
    assert "Keep this" in server.call("ctx_recall")


def test_use_renews_a_folder(user, server):
    user.write("docs/a.md", "token")
    server.call("ctx_index", path="docs")
    server.call("ctx_index", content="unused", source="other")
    for _ in range(6):
        change_database(user, "store", "UPDATE sources SET created = created - 3 * 86400, used = used - 3 * 86400")
        (user.data / "tidied").unlink()
        assert "[source=" in server.search("token")
    assert "other" not in server.call("ctx_read")
