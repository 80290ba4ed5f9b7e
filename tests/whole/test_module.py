"""The rules of the one file, and that the manual covers it."""

import ast
import bisect
import re
import symtable
import sys
from itertools import takewhile

import pytest
from support import MODULE, ROOT

import context_mode

SOURCE = MODULE.read_text()
LINES = SOURCE.split("\n")
TREE = ast.parse(SOURCE)
BANNERS = {
    number: found[1] for number, line in enumerate(LINES, 1) if (found := re.fullmatch("# ==== (.+) ====", line))
}


HEADINGS = [number for number, line in enumerate(LINES, 1) if re.fullmatch("# -- .+ --", line)]


def section_of(node):
    return bisect.bisect(HEADINGS, node.lineno)


def defined_names(node):
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]


def global_names(table):
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return own.union(*map(global_names, table.get_children()))


USES = [(node, global_names(symtable.symtable(ast.unparse(node), "", "exec"))) for node in TREE.body]
HOMES = {name: section_of(node) for node in TREE.body for name in defined_names(node)}


def test_a_section_uses_only_those_above_it():
    assert [
        (node.lineno, name) for node, names in USES for name in names if HOMES.get(name, 0) > section_of(node)
    ] == []


def test_every_name_is_defined_once_and_used():
    assert len(HOMES) == sum(len(defined_names(node)) for node in TREE.body)
    tools = {tool.name for tool in context_mode.TOOLS}
    assert set(HOMES) - tools - {name for _, names in USES for name in names} == set()


def test_the_docstring_maps_the_sections():
    assert re.findall(r"(?m)^    (\S.*?)  ", context_mode.__doc__) == list(BANNERS.values())
    assert len(BANNERS) == 10


def account_under(number):
    """The lines of comment that follow a banner or a heading."""
    return list(takewhile(lambda line: line.startswith("#"), LINES[number:]))


def test_each_part_opens_with_an_account():
    assert [name for number, name in BANNERS.items() if len(account_under(number)) < 5] == []


def test_each_heading_says_what_it_is_for():
    assert [LINES[number - 1] for number in HEADINGS if not account_under(number)] == []


def test_a_payload_is_read_only_by_the_hosts_own_code():
    """What comes after the hosts' blocks knows an event's fields, and no host's format."""
    all_hosts = LINES.index("# -- All hosts --")
    reads = [node.lineno for node in ast.walk(TREE) if isinstance(node, ast.Attribute) and node.attr == "payload"]
    hosts_part = next(number for number, name in BANNERS.items() if name == "Hosts")
    assert [number for number in reads if not hosts_part < number < all_hosts] == []


def test_only_the_standard_library_is_imported():
    plain = {alias.name for node in ast.walk(TREE) if isinstance(node, ast.Import) for alias in node.names}
    others = {node.module for node in ast.walk(TREE) if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in plain | others} <= sys.stdlib_module_names | {
        "compression"
    }  # from 3.14 on


def test_a_hook_imports_nothing_heavy(user):
    payload = '{"session_id": "s", "tool_name": "Bash", "tool_input": {"command": "make"}, "tool_response": {}}'
    report = user.run(
        [user.command[0], "-X", "importtime", *user.command[1:], "hook", "claude", "posttooluse"], payload
    ).stderr
    imported = set(re.findall(r"\| +(\S+)\n", report))
    assert "_sqlite3" in imported
    assert not imported & {
        "typing",
        "dataclasses",
        "pathlib",
        "subprocess",
        "argparse",
        "hashlib",
        "threading",
    }


def test_an_old_python_gets_one_clear_line(user):
    ast.parse(SOURCE, feature_version=(3, 8))
    pretend = f"import runpy, sys; sys.version_info = (3, 9); runpy.run_path({str(MODULE)!r})"
    done = user.run([sys.executable, "-c", pretend])
    assert (done.returncode, done.stderr) == (1, "context-mode needs Python 3.11 or later; this is 3.9.\n")


def documented():
    yield from (
        ("tools", f"`{name}`")
        for tool in context_mode.TOOLS
        for name in [tool.name, *(item.name for item in tool.arguments)]
    )
    yield from (("tools", f"`{language.name}`") for language in context_mode.LANGUAGES)
    yield from (("hosts", f"`{host.id}`") for host in context_mode.HOSTS)
    yield from (("settings", f"`{key}`") for key in context_mode.Settings.__annotations__)
    for command in context_mode.COMMANDS:
        yield "commands", f"`{command.name}"
        yield from (("commands", names[0]) for names, _ in command.options if names[0].startswith("--"))


def test_the_manual_has_every_tool_command_host_and_setting():
    assert [(page, text) for page, text in documented() if text not in (ROOT / f"docs/{page}.md").read_text()] == []


@pytest.mark.parametrize("command", [command.name for command in context_mode.COMMANDS])
def test_every_command_has_help(command, user):
    assert f"usage: context-mode {command}" in user.cli(command, "--help")


def test_the_manual_counts_the_hosts_right():
    assert f"Claude Code and {len(context_mode.HOSTS) - 1} other hosts" in (ROOT / "README.md").read_text()
    assert f"works with {len(context_mode.HOSTS)} of them" in (ROOT / "docs/hosts.md").read_text()


def test_a_misspelt_role_is_refused():
    with pytest.raises(AssertionError, match="must all be in ROLES"):
        context_mode.roles(shel=("bash",))


def test_the_architectures_example_of_a_host_reads_a_payload(tmp_path):
    names = dict(vars(context_mode))
    exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text())[1], names)
    payload = {"cwd": str(tmp_path), "tool_name": "run_shell", "tool_response": {"stdout": "3 passed"}}
    assert context_mode.normalise(names["ACME"], "posttooluse", "post", payload).result.text == "3 passed"


def test_the_benchmarks_use_only_names_that_the_module_has():
    """They run only on request, so a renamed function would otherwise go unnoticed."""
    code = "".join(path.read_text() for path in (ROOT / "tests/bench").glob("*.py"))
    used = set(re.findall(r"\bcm\.(\w+)", code))
    assert used - set(vars(context_mode)) == set()
