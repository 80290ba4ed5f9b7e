"""The manual's examples are run, and print what the pages show. helpers/manual_pages.py says how a page is read."""

import re
import sys
import tomllib

import pytest
from example_user import ExampleUser
from manual_pages import PAGES, is_shown_as, steps_of

import context_mode

# The page on architecture is for those who change the product, and its blocks are no examples of use.
STEPS = {page.stem: list(steps_of(page.read_text())) for page in PAGES if page.stem != "architecture"}
RUNNABLE = [name for name, steps in STEPS.items() if any(step.kind != "not run" for step in steps)]
MOST_NOT_RUN = 5

needs_bash = pytest.mark.skipif(sys.platform == "win32", reason="the examples are for a POSIX shell")


@pytest.fixture
def reader(tmp_path):
    reader = ExampleUser(tmp_path)
    yield reader
    reader.close()


def faults_in(steps, reader):
    """Follows a page, and tells of each step that does not go as the page says."""
    actions = {"command": reader.type, "call": reader.call_tool, "shows": reader.play}
    for step in steps:
        if step.kind == "scene":
            reader.play(step.subject)
        elif step.kind == "file":
            reader.save(step.subject, step.text)
        elif step.kind == "quiet command":
            printed = reader.type(step.subject)
            if reader.status:
                yield f"line {step.line}: {step.subject}\nexited with {reader.status}:\n{printed}"
        elif step.kind != "not run":
            printed = actions[step.kind](step.subject)
            if not is_shown_as(printed, step.text):
                yield f"line {step.line}: {step.subject}\nThe page shows:\n{step.text}It printed:\n{printed}"


@needs_bash
@pytest.mark.parametrize(
    "name", [name if name == "first-day" else pytest.param(name, marks=pytest.mark.slow) for name in RUNNABLE]
)
def test_a_page_shows_what_the_product_prints(name, reader):
    if faults := list(faults_in(STEPS[name], reader)):
        pytest.fail("\n".join(faults), pytrace=False)


@needs_bash
@pytest.mark.parametrize(
    "page",
    ["```console\n$ context-mode memory\nNo decisions.\n```\n", "```sh\ncontext-mode log 9\n```\n"],
    ids=["other words", "a failure"],
)
def test_a_false_example_is_found(page, reader):
    assert len(list(faults_in(steps_of(page), reader))) == 1


def examples_on(name, kind):
    """Those that show some of what is printed."""
    return [step.subject for step in STEPS[name] if step.kind == kind and step.text.strip("…\n")]


def test_every_command_has_an_example():
    shown = re.findall(r"context-mode (\w+)", "\n".join(examples_on("commands", "command")))
    assert {command.name for command in context_mode.COMMANDS} - set(shown) == set()


def test_every_listed_tool_has_an_example(server):
    listed = {tool["name"] for tool in server.request("tools/list")["result"]["tools"]}
    assert listed - {call["name"] for call in examples_on("tools", "call")} == set()


def test_the_examples_give_tools_only_arguments_that_they_have():
    """A tool ignores any other, so its reply would not tell."""
    known = {(tool.name, argument.name) for tool in context_mode.TOOLS for argument in tool.arguments}
    calls = [call for name in STEPS for call in examples_on(name, "call")]
    assert {(call["name"], argument) for call in calls for argument in call["arguments"]} - known == set()


def test_the_examples_of_settings_have_only_known_keys():
    files = [step for steps in STEPS.values() for step in steps if step.kind == "file"]
    configs = [tomllib.loads(step.text) for step in files if step.subject.endswith("config.toml")]
    tables = [table for config in configs for table in [config, *config.pop("projects", {}).values()]]
    unknown = {key for table in tables for key in table} - set(context_mode.Settings.__annotations__)
    assert unknown == {"compact_after"}  # the example of a mistake


def test_few_blocks_are_not_run():
    assert sum(step.kind == "not run" for steps in STEPS.values() for step in steps) <= MOST_NOT_RUN


def test_the_readme_shows_no_other_command_than_it_runs():
    """Its block with the tests cannot be run, so the other command in that block is run under its own heading."""
    (block,) = (step.text for step in STEPS["README"] if step.kind == "not run")
    assert block.partition("#")[0].strip() in examples_on("README", "command")


@pytest.mark.parametrize(
    ("shown", "is_true"),
    [
        ("one 12 s\ntwo\nthree", True),
        ("one … s\n…", True),
        ("…\ntwo\n…\nthree", True),
        ("one …     s\n…", True),
        ("one 12 s\ntwo", False),
        ("one 13 s\n…", False),
        ("one …\nthree", False),
        ("…\nthree\ntwo\n…", False),
        ("", False),
    ],
)
def test_only_an_ellipsis_stands_for_other_text(shown, is_true):
    assert is_shown_as("one 12 s\ntwo\nthree\n", shown) == is_true


@pytest.mark.parametrize(
    "page",
    [
        "```text\nexit 0\n```\n",
        "```console\nexit 0\n```\n",
        '```json\n{"name": "ctx_stats"}\n```\n',
        "<!-- shows: the recap -->\n",
        "<!-- not ran: a typo -->\n```sh\nls\n```\n",
    ],
)
def test_a_block_that_cannot_be_checked_is_refused(page):
    with pytest.raises(ValueError):
        list(steps_of(page))


def test_no_block_is_hidden_by_indentation():
    assert [page.name for page in PAGES if re.search(r"(?m)^ +```|^ *~~~", page.read_text())] == []
