"""The results that stay beside a recap: files as they last stood, and small measurements."""

import pytest
from agents import source_file
from stories import called, numbered, recap_of, said

import context_mode as cm


def test_a_file_comes_once_with_its_edits_applied():
    before = source_file(60)
    edit = {"file_path": "/work/a.py", "old_string": "total * 7 ", "new_string": "price * 7\n    pass "}
    read = called("Read", numbered(before), file_path="/work/a.py")
    (kept,) = recap_of([said("user", "Mend it"), read, read, called("Edit", **edit)], has_rows=True).kept
    assert kept.text == "[… from about line 1:]\n" + before.replace(edit["old_string"], edit["new_string"]).rstrip()


@pytest.mark.parametrize(
    "change",
    [
        called("Bash", "", command="sed -i s/total/price/ a.py"),
        called("Bash", "", "exit 1", command="sed -i s/total/price/ a.py && make"),
        called("Edit", "", cm.NO_RESULT, file_path="/work/a.py", old_string="def step_1(", new_string="def step_9"),
        called("Write", file_path="/work/a.py", content="all new"),
        called("Edit", file_path="/work/a.py", old_string="total", new_string="price", replace_all=True),
        called("Edit", file_path="/work/a.py", old_string="def step_9(order):\nunseen", new_string="gone"),
    ],
    ids=["by a command", "by one that failed", "by an edit that never ended", "whole", "everywhere", "partly unseen"],
)
def test_text_that_may_have_changed_is_not_kept(change):
    reads = [called("Read", numbered(source_file(20)), file_path="/work/a.py")]
    reads.append(called("Bash", source_file(20), command="cat a.py"))
    kept = recap_of([said("user", "Mend it"), *reads, change], has_rows=True).kept
    assert "def step_9" not in "".join(item.text for item in kept)


@pytest.mark.parametrize(
    ("later", "text"),
    [
        (called("Bash", "", command="git checkout -- a.py"), None),
        (called("Bash", "", command="git stash"), None),
        (called("Bash", "", command="rm /work/a.py"), None),
        (called("Bash", "", command="git checkout -b topic"), "rate = 9\nlast = 2"),
        (called("Read", "File unchanged since last read.", file_path="/work/a.py"), "rate = 9\nlast = 2"),
        (called("Read", numbered("rate = 9"), file_path="/work/a.py"), "rate = 9"),
    ],
)
def test_an_edited_file_is_shown_as_it_last_stood(later, text):
    messages = [called("Read", numbered("rate = 1\nlast = 2"), file_path="/work/a.py")]
    messages += [called("Edit", file_path="/work/a.py", old_string="= 1", new_string="= 9"), later]
    kept = [item.text for item in recap_of(messages, has_rows=True).kept if "rate" in item.text]
    assert kept == ([f"[… from about line 1:]\n{text}"] if text else [])


def test_a_files_text_has_the_edits_that_stay_in_view():
    messages = [called("Write", file_path="/work/a.py", content="rate = 1")]
    messages.append(called("Edit", file_path="/work/a.py", old_string="1", new_string="2"))
    assert recap_of(messages, has_rows=True, in_view=1).kept[0].text.endswith("rate = 2")


def test_a_part_that_is_read_again_replaces_what_was_written():
    messages = [called("Write", file_path="/work/a.py", content=source_file(8))]
    changed = source_file(8).replace("* 1 ", "* 100 ").split("\n", 2)[2]
    messages.append(called("Read", numbered(changed, 3), file_path="/work/a.py", offset=3, limit=6))
    (kept,) = recap_of(messages, has_rows=True).kept
    assert kept.text.count("def step_1(") == 1
    assert kept.text.count("def step_0(") == 1
    assert "* 1 " not in kept.text


def test_a_failed_edit_changes_nothing():
    messages = [called("Write", file_path="/work/a.py", content="rate = 1")]
    messages.append(called("Edit", "No.", "failed", file_path="/work/a.py", old_string="1", new_string="2"))
    assert [kept.text for kept in recap_of(messages, has_rows=True).kept] == ["[… from about line 1:]\nrate = 1"]


def test_a_small_measurement_outlasts_later_looks_and_only_its_latest_run_stays():
    runs = [called("Bash", f"the median is {n} ms today", command="./bench") for n in (41, 37)]
    looks = [called("Read", numbered(source_file(40, f"part{n}")), file_path=f"/work/{n}.py") for n in range(60)]
    texts = [kept.text for kept in recap_of([*runs, *looks], has_rows=True).kept]
    assert "the median is 37 ms today" in texts
    assert "the median is 41 ms today" not in texts


def test_the_index_says_where_other_names_stood():
    looks = [called("Read", numbered("x\n" * 3000 + "def parse_ledger_row():"), file_path="/work/ledger.py")]
    looks.append(called("Bash", "x\n" * 3000 + "see rounding.md", command="cat notes"))
    index = recap_of(looks, has_rows=True).kept[-1].text
    assert sorted(index.split("\n")) == ["[3005-6008]: rounding.md", "ledger.py: parse_ledger_row"]
