"""Text that the agent already has is left out, and what differs is shown."""

import json
import re

import pytest
from agents import Agent, source_file
from rereading import LINES, TEXT, is_whole, prompted_agent


@pytest.fixture
def agent(user):
    return prompted_agent(user)


def test_a_second_read_is_short_and_asking_again_gives_all(agent):
    assert is_whole(agent.read("a.py", TEXT))
    note = "Lines 1-80 are left out: unchanged since your earlier read of a.py. Repeat the call to get every line."
    assert agent.read("a.py", TEXT) == f"0\t[{note}]"
    assert is_whole(agent.read("a.py", TEXT))


def test_a_changed_line_comes_with_its_true_number_and_three_on_each_side(agent):
    agent.read("a.py", TEXT)
    shown = agent.read("a.py", TEXT.replace("total * 20 ", "price * 20 "))
    assert re.findall(r"(?m)^(\d+)\t", shown) == [str(number) for number in range(39, 46)]
    assert "42\t    return order.price * 20" in shown
    assert "Lines 1-38" in shown
    assert "Lines 46-80" in shown


def test_removed_lines_show_as_a_seam(agent):
    agent.bash("cat a.py", TEXT)
    shown = agent.bash("cat a.py", "\n".join(LINES[:40] + LINES[44:]))
    assert "\n".join(LINES[37:40] + LINES[44:47]) in shown
    assert shown.count("lines left out") == 2


def test_a_file_cut_short_shows_its_new_end(agent):
    agent.read("a.py", TEXT)
    assert f"60\t{LINES[59]}" in agent.read("a.py", "\n".join(LINES[:60]) + "\n")


def test_a_change_that_is_undone_is_shown(agent):
    agent.bash("cat a.py", TEXT)
    agent.bash("cat a.py", TEXT.replace("total * 20 ", "price * 20 "))
    assert LINES[41] in agent.bash("cat a.py", TEXT)


def test_a_change_that_was_seen_in_a_range_and_undone_is_shown(agent):
    agent.read("a.py", TEXT)
    agent.read("a.py", TEXT.replace("total * 20 ", "price * 20 "), 35, 15)
    assert LINES[41] in agent.read("a.py", TEXT)


def test_asking_again_gives_all_though_a_time_in_it_differs(agent):
    shown = [agent.bash("./report", f"{TEXT}took 0.{n} s\n") for n in range(3)]
    assert [is_whole(text) for text in shown] == [True, False, True]


def test_a_value_that_goes_back_is_shown(agent):
    shown = [agent.bash("./settings", f"{TEXT}replicas = {n}\n{source_file(name='other')}") for n in (3, 5, 5, 3)]
    assert "replicas = 3" in shown[-1]


def test_a_patch_counts_whatever_its_tool_is_called(agent):
    added = "".join(f"+{line}\n" for line in LINES)
    patch = f"*** Begin Patch\n*** Add File: a.py\n{added}*** End Patch"
    agent.call("ApplyPatch", {"diff": patch}, {}, lambda _: "Done.")
    assert "what you wrote to a.py" in agent.bash("cat a.py", TEXT)


@pytest.mark.parametrize("old", [LINES[41], LINES[41].strip(), "total * 20 "], ids=["line", "no indent", "part"])
def test_an_edit_that_was_undone_behind_its_back_is_shown(old, agent):
    agent.read("a.py", TEXT)
    agent.change("Edit", "a.py", old_string=old, new_string=old.replace("total", "price"))
    assert LINES[41] in agent.read("a.py", TEXT)


def test_what_the_agent_wrote_counts(agent):
    agent.change("Write", "a.py", content=TEXT)
    assert "what you wrote to a.py" in agent.read("a.py", TEXT)


def test_what_the_agent_wrote_in_a_shell_and_then_edited_counts(agent):
    other = source_file(name="other")
    agent.bash(f"cat > b.py <<'END'\n{other}END", "")
    agent.change("Edit", "b.py", old_string="def other_7(order):", new_string="def seventh(order):")
    shown = agent.bash("cat b.py", other.replace("other_7(", "seventh("))
    assert "what you wrote to b.py, with your edits applied" in shown
    assert len(shown) < 300


def test_numbers_that_are_new_can_be_counted_from_every_tenth_line(agent):
    agent.bash("cat a.py", TEXT)
    shown = agent.bash("nl -ba a.py", "".join(f"{n:6}\t{line}\n" for n, line in enumerate(LINES[:-1], 1)))
    assert re.findall(r"(?m)^(\d+)\t", shown) == [str(number) for number in range(1, 80, 10)]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("git diff", "@@ -0,0 +1,80 @@\n" + "".join(f"+{line}\n" for line in LINES[:-1])),
        ("cat b.py; git diff", "@@ -0,0 +1,80 @@\n" + "".join(f"+{line}\n" for line in LINES[:-1])),
        ("grep -n . a.py", "".join(f"{n}:{line}\n" for n, line in enumerate(LINES[:-1], 1))),
    ],
    ids=["diff", "diff after a file", "hits"],
)
def test_diffs_and_hits_are_never_shortened_and_a_first_read_after_them_is_whole(command, output, agent):
    assert agent.bash(command, output) == output
    assert agent.bash(command, output) == output
    assert agent.bash("cat a.py", TEXT) == TEXT


@pytest.mark.parametrize("read", [Agent.read, lambda agent, name, text: agent.bash(f"sed -n 1,99p {name}", text)])
def test_the_first_read_of_a_file_is_whole_however_like_another(read, agent):
    read(agent, "web/package.json", TEXT)
    assert read(agent, "api/package.json", TEXT).count("def step_") == 40
    assert "api/package.json" in read(agent, "api/package.json", TEXT)


def test_a_note_names_its_file(agent):
    agent.bash("cat *.py a.py", TEXT)
    assert "Lines 1-80 of a.py " in agent.read("a.py", TEXT)


@pytest.mark.parametrize("above", ["import os", "import os\nimport re\nimport sys"], ids=["a line", "several"])
def test_lines_that_hold_an_edit_are_never_called_an_older_version(above, agent):
    agent.read("a.py", "\n" * 9 + TEXT, 10, 80)
    agent.change("Edit", "a.py", old_string=LINES[41], new_string="    return 0")
    agent.change("Edit", "a.py", old_string=above, new_string="import json")
    shown = agent.bash("sed -n 10,89p a.py", TEXT.replace(LINES[41], "    return 0"))
    assert "older" not in shown
    assert "return 0" in shown or "with your edits applied" in shown


@pytest.mark.parametrize("setting", [{"DISABLE": "repeats"}, {"DISABLE": "digests"}, {"KEEP_WHOLE": "cat"}])
def test_settings_that_keep_repeats(setting, user, agent):
    user.env |= {f"CONTEXT_MODE_{key}": value for key, value in setting.items()}
    assert agent.bash("cat a.py", TEXT) == TEXT
    assert agent.bash("cat a.py", TEXT) == TEXT


def test_our_own_tools_leave_out_repeats_apart_from_ctx_read(agent):
    def ours(tool):
        reply = [{"type": "text", "text": "exit 0\n" + TEXT}]
        return agent.call(f"mcp__context-mode__{tool}", {"code": "cat a.py"}, reply, lambda given: given[0]["text"])

    agent.read("a.py", TEXT)
    assert is_whole(ours("ctx_read"))
    agent.compact()
    agent.read("a.py", TEXT)
    assert re.match(r"exit 0\n(.*\n){3}\[\d+ lines left out", ours("ctx_execute"))


def test_the_record_of_what_was_given_holds_no_text(user, agent):
    agent.read("a.py", TEXT)
    assert b"as agreed" not in user.stored_bytes()


def test_the_saving_is_booked(user, agent):
    first, second = agent.read("a.py", TEXT), agent.read("a.py", TEXT)
    saved = json.loads(user.cli("stats", "--json"))["conversation"]["steps"]["repeats"]
    assert saved == pytest.approx(len(first) - len(second), abs=5)
    assert "By step: tidying 0 B, repeats 2." in user.cli("stats")
