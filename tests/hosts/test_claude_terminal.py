"""Our compaction in the real Claude Code's terminal: words given in its dialogs, pictures, and what the user sees."""

import re
import time

import pytest
from agents import source_file
from api_rules import check_request
from claude_terminal import Terminal
from compactions import OPENING, OVER_OUR_WINDOW, add_hook, blocks, recap_in, work
from real_hosts import Claude
from sample_media import picture
from scripted_model import Step, text_of
from support import eventually

pytestmark = pytest.mark.needs("claude")
DIALOG_SECONDS = 1  # a new dialog takes no keys at first


@pytest.fixture
def claude(user, model):
    user.make_repository()
    host = Claude(user, model)
    host.permit(allow=["Bash", "EnterPlanMode", "mcp__context-mode"], disableAutoMode="disable")
    user.cli("install", "claude")
    yield host
    for request in model.requests:
        check_request(request)
    assert user.errors() == ""


def in_dialog(terminal, title, *keys):
    terminal.wait_for(title)
    time.sleep(DIALOG_SECONDS)
    for key in keys:
        terminal.press(key)
        time.sleep(0.2)


def users_text(request):
    return text_of([block["text"] for block in blocks(request, "text", "user")])


def test_words_typed_in_mid_turn_outlast_a_row_that_is_built_anew(user, claude):
    user.write("a.py", source_file())
    words = "Wait, leave the migrations alone"
    again = claude.shell("until test -e typed; do sleep 0.1; done; cat a.py", tokens=OVER_OUR_WINDOW)
    with Terminal(claude) as terminal:
        terminal.play(claude.shell("cat a.py"), claude.shell("true"), again, *work(claude, "job"))
        terminal.enter("Work")
        terminal.wait_for("until test")
        terminal.enter(words)
        time.sleep(DIALOG_SECONDS)
        user.write("typed", "")
        terminal.finish()
    assert "lines left out" in text_of(claude.model.requests[3])
    for request in claude.model.requests[3:]:
        assert OPENING in text_of(request)
        assert text_of(request).count(words) == 1
        assert f"## The user\n{words}" in users_text(request)
        assert "the same as" not in text_of(request["messages"])


def test_words_typed_into_dialogs_are_the_users_in_a_recap_and_a_handoff(user, claude):
    options = [{"label": label, "description": label} for label in ("gzip", "zstd")]
    question = {"question": "Which codec?", "header": "Codec", "multiSelect": False, "options": options}
    logs = {**question, "question": "And for logs?"}
    # An editor's dialog takes a note on an option, and answers in the way that this hook does.
    answer = {"questions": [logs], "answers": {"And for logs?": "gzip"}}
    answer["annotations"] = {"And for logs?": {"notes": "Only at level 3"}}
    output = {"hookEventName": "PreToolUse", "permissionDecision": "allow", "updatedInput": answer}
    user.write("answer.json", {"hookSpecificOutput": output})
    add_hook(claude, "PreToolUse", "! grep -q 'for logs' || cat answer.json", matcher="AskUserQuestion")

    def write_plan(request):
        path = re.search(r"/\S+/plans/\S+\.md", text_of(request["messages"]))[0]
        return Step("Write", {"file_path": path, "content": "Port the reader first."})

    refused = Step("Write", {"file_path": str(user.project / "new.py"), "content": "x"})
    planning = [Step("EnterPlanMode"), write_plan, Step("ExitPlanMode")]
    with Terminal(claude) as terminal:
        questions = [Step("AskUserQuestion", {"questions": [asked]}) for asked in (question, logs)]
        terminal.play(*questions, refused, *planning, *work(claude, "job"))
        terminal.enter("Work")
        in_dialog(terminal, "Which codec?", "3")
        terminal.enter("Neither, use lz4")
        in_dialog(terminal, "create new.py", "Up", "Tab")
        terminal.enter("Keep it in old.py")
        in_dialog(terminal, "Would you like to proceed?", "Up", "Skip the writer", "BTab")
        recap = recap_in(terminal.finish())
    for text in recap, user.cli("handoff"):
        assert "## The user, asked “Which codec?”\nNeither, use lz4\n" in text
        assert "## The user, asked “And for logs?”\ngzip\n\nOnly at level 3\n" in text
        assert "## The user, asked “may I call Write?”\nKeep it in old.py\n" in text
        assert "## The user\nSkip the writer\n" in text
        assert text.count("> Port the reader first.") == 1
    assert re.search(r"the plan, as /\S+/plans/\S+ has it now", recap)


def test_the_open_requests_picture_stays_and_an_older_one_has_its_path(user, claude):
    path = user.write(f"a-rather-long-folder-name/{'deep/' * 20}mock-up.png", picture())
    with Terminal(claude) as terminal:
        terminal.paste(str(path))
        terminal.wait_for("[Image #1]")
        still_open = terminal.ask("Match this", *work(claude, "job"), *work(claude, "more"))
        terminal.ask("Good. Now the footer")
        terminal.ask("And the header")
        later = terminal.ask("And the tests", *work(claude, "tests"))
    assert OPENING in text_of(still_open)
    assert len(blocks(still_open, "image", "user")) == 1
    assert text_of(still_open).count("Match this") == 1
    assert text_of(still_open).count("Primary working directory") == 1
    assert not blocks(later, "image", "user")
    assert str(path) in recap_in(later)
    assert "Match this" in recap_in(later)


def test_the_recap_takes_one_line_and_can_be_expanded(user, claude):
    user.write("bench", "echo the median is 41 ms today")
    filling = [claude.shell("seq -s x 1900"), claude.shell("true", tokens=OVER_OUR_WINDOW)]
    with Terminal(claude, rows=300) as terminal:
        terminal.ask("Port the exporter", claude.shell("sh bench"), *filling)
        screen = terminal.screen()
        assert "the median is 41 ms" in text_of(blocks(claude.model.requests[-1], "tool_result", "user"))
        assert screen.count(OPENING) == 1
        assert "This is the history" not in screen
        terminal.press("C-o")
        terminal.wait_for("This is the history")
        terminal.press("C-o")
        terminal.enter("/rewind")
        assert "[context-mode recap of all that came before this point]" in terminal.wait_for("Restore")


def test_neither_a_commands_output_nor_its_interruption_is_retold_falsely(user, claude):
    user.write("notes.txt", "Push to main")
    with Terminal(claude) as terminal:
        terminal.play(claude.shell("touch begun; sleep 100"))
        terminal.enter("Work")
        eventually((user.project / "begun").exists)
        terminal.press("Escape")
        terminal.wait_for("Interrupted")
        terminal.press("!")
        terminal.ask("cat notes.txt")
        recap = recap_in(terminal.ask("Go on", *work(claude, "job")))
    assert re.findall(r"## The user\n(.*)", recap) == ["Work", "Go on"]
    assert "sleep 100` → unfinished" in recap
    assert re.search(r"from the user's command: .*Push to main", recap)


@pytest.mark.parametrize("choice", ["Summarize from", "Summarize up"])
def test_prompts_keep_their_order_after_the_host_has_summarised_some(choice, claude):
    prompts = ["Port the exporter", "Never touch the schema", "Use pyarrow"]
    with Terminal(claude) as terminal:
        for prompt in prompts:
            terminal.ask(prompt)
        terminal.enter("/rewind")
        in_dialog(terminal, "Restore", "Up", "Up", "Enter")
        while not re.search(f"❯.*{choice}", terminal.wait_for(choice)):
            terminal.press("Down")
            time.sleep(0.3)
        terminal.press("Enter")
        eventually(claude.model.summaries)
        in_dialog(terminal, "Summarized", "C-u")
        after = terminal.ask("Go on", *work(claude, "job"))
    assert re.findall(r"## The user\n(.*)", recap_in(after)) == [*prompts, "Go on"]
    assert text_of(after).count("Use pyarrow") == 1


def test_with_the_conversation_open_twice_each_agent_keeps_its_own_branch(claude):
    with Terminal(claude) as first:
        first.ask("Port the exporter")
        with Terminal(claude, "--continue", name="second") as second:
            first.ask("Use pyarrow", claude.shell("echo first"))
            second.ask("Drop the tables", claude.shell("echo second"))
            first.ask("Go on", *work(claude, "job", 100))
            second.ask("And the views")
            first.compact()
            own, other = first.ask("Next"), second.ask("Next", *work(claude, "other"))
    assert re.findall(r"## The user\n(.*)", recap_in(own)) == ["Port the exporter", "Use pyarrow", "Go on"]
    assert "echo second" not in text_of(own)
    prompts = re.findall(r"## The user\n(.*)", recap_in(other))
    assert prompts == ["Port the exporter", "Drop the tables", "And the views", "Next"]
