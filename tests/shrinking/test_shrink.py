"""Reading stays whole on every route, tidying loses no fact, and a digest goes only where it can be followed up."""

import json
import random
import subprocess
import sys

import pytest
from agents import Agent, source_file
from support import ROOT, handle, noisy_log

SOURCE = (ROOT / "tests/helpers/support.py").read_text()
LOG = noisy_log(400)
PROSE = " ".join(f"When order {word} is paid twice, the second payment has to be refunded." for word in "abcdefghij")
TICKET = {"key": "SHOP-7", "description": "\n\n".join(f"{n}. {PROSE}" for n in "ABCDEFGHIJKLM"), "tags": ["tax", "eu"]}
HITS = "".join(
    f"src/pkg{n // 9}/file.go:{n + 1}:{'//' if n % 7 else ''}\t\ttotal := weigh(order, {n})\n" for n in range(241)
)
COMMITS = "".join(
    f"commit {n:040x}\nAuthor: A <a@example.com>\nDate:   Mon Jan 5 10:00:00 2026\n\n    fix: round line {n}\n\n"
    + ("    BREAKING CHANGE: cents are whole\n\n" if n == 15 else f"    {PROSE[:200]}\n\n")
    for n in range(30)
)
DIFF = "--- a/a.py\n+++ b/a.py\n@@ -1,300 +1,300 @@\n" + "".join(
    f"-x = f({n},   1)\n+error = f({n}, 1)\n" for n in range(300)
)
LOCALE = "".join(f'  "cart.item{n}": "You have {n} items in your cart",\n' for n in range(200))
WORDS = PROSE.lower().replace(",", "").replace(".", "").split()
CHAT = [" ".join(random.Random(n).choices(WORDS, k=12)) + "." for n in range(150)]
LINKS = {f"{name}_url": f"https://example.com/users/octocat/{name}" for name in WORDS[:14]}
SCHEMA = {f"/thing{n}": {"get": {"operationId": f"thing{n}", "responses": {"200": {"ref": "#/ok"}}}} for n in range(70)}
PEOPLE = list(enumerate(first + second for first in WORDS[:11] for second in WORDS[:11]))[:120]
HELP = "usage: tool\n" + "".join(f"  --option-{n} VALUE      sets the option number {n}\n" for n in range(200))


def shown(answer, original):
    output = answer.get("updatedToolOutput")
    return original if not output else output["stdout"] if isinstance(output, dict) else output[0]["text"]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("git log -30", COMMITS),
        ("./history", COMMITS),
        ("git log -L 1,300:a.py", COMMITS[:300] + DIFF),
        ("ruff format --diff", DIFF),
        ("svn diff", DIFF),
        ("./make-patch", DIFF),
        ("sed -n 200,400p locales/en.json", LOCALE),
        ("cat locales/en.json", "{\n" + LOCALE + '  "end": ""\n}'),
        ("sed -n 1,400p app.log", LOG),
        ("tool --help", HELP),
        ("python -m pydoc shop", HELP),
        ("review --base main", LOG[:7000] + "\n# Review\n" + "\n".join(f"- Finding {n}. {PROSE}" for n in "ABC")),
        ("base64 -d < blob", SOURCE),
        ("unzip -p a.zip a.py", source_file(400)),
        ("context-mode read out-1 1-400", LOG),
        ("gh issue view 7 --json body,labels", json.dumps(TICKET)),
        ("gh api repos/a/b/issues/7", json.dumps([TICKET | {"url": "https://example.com/" + "x" * 9000}])),
        ("cat dos.bat; cat a.py", SOURCE.replace("\n", "\r\n")),
        ("cat colours.py", SOURCE.replace("(", "\x1b[31m(")),
        ("gh api repos/a/b/issues/7/comments", json.dumps([{"user": LINKS, "body": text} for text in CHAT[:14]])),
        ("./ticket", json.dumps({"description": "结账页面在客户修改地址时会丢失优惠券。" * 450}, ensure_ascii=False)),
        ("./thread", "".join(f"[2026-01-05 10:00:11] ann: {text}\n" for text in CHAT)),
        ("./thread --csv", "user,text\n" + "".join(f"ann,{text}\n" for text in CHAT)),
        ("cat openapi.json", json.dumps(SCHEMA, indent=2)),
        ("cat CODEOWNERS", "".join(f"/services/svc{n}/       @org/team{n % 9}      @user{n}\n" for n in range(220))),
        ("date; git blame a.py", "".join(f"0a1b2c3d (Ann 2026-01-05 10:00:00 +0000 {n}) x\n" for n in range(200))),
        ("tail -n +300 app.log | head -400", LOG),
        ("cat .gitignore", "".join(f"build/generated/file{n}.o\n" for n in range(400))),
    ],
    ids=lambda value: value[:24],
)
def test_reading_is_left_as_it_is(command, output, user):
    assert len(output) > 8000 and user.bash(command, output) == {}


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("jest --verbose | tail -400", "".join(f"  ✓ {text}\n" for text in CHAT)),
        ("journalctl", "".join(f"Jan 05 10:00:11 web app[77]: {text}\n" for text in CHAT)),
        ("cat saved.txt", "".join(f"[{n}/400] Building object src/part{n}.o\n" for n in range(400))),
        (
            "cat coverage.json",
            json.dumps({f"a{n}.py": {"lines": n, "hit": 3, "miss": 1, "n": 0} for n in range(200)}, indent=2),
        ),
    ],
    ids=lambda value: value[:16],
)
def test_machine_output_that_resembles_reading_is_digested(command, output, user):
    assert "(the rest: " in shown(user.bash(command, output), output)


@pytest.mark.parametrize(
    ("command", "start"),
    [
        ("git diff; grep -rn TODO src", "@@ -1 +1 @@\n+"),
        ("grep -A1 Summary a.md", ""),
        ("grep -n refunded a.md", "2:"),
        ("grep -rnE 'fn|handler' .", "a.js:1:"),
    ],
)
def test_a_long_line_stays_unless_it_is_a_generated_hit(command, start, user):
    assert user.bash(command, f"# Summary\n{start}{PROSE * 15}\n") == {}


def test_a_ticket_from_another_server_keeps_its_prose(user):
    text = json.dumps(TICKET, indent=2)
    answer = user.claude("PostToolUse", tool_name="mcp__jira__get_issue", tool_input={}, tool_response=text)
    assert json.loads(shown(answer, text)) == TICKET


@pytest.mark.parametrize(
    "command", ["git status --short; grep -rn total src", "git add -A && git grep -n total", "rg -n total"]
)
def test_every_hit_stays_under_its_files_name(command, user):
    found, file = [], ""
    for line in shown(user.bash(command, HITS), "").splitlines():
        if line[0].isdigit():
            found.append(f"{file}:{line}")
        else:
            file = line
    assert found == HITS.splitlines()


@pytest.mark.parametrize("name", ["a.py", "a.diff", "a.txt"])
def test_reading_is_whole_through_our_tools_and_run(name, user, server):
    text = {"a.py": SOURCE, "a.diff": DIFF, "a.txt": COMMITS}[name]
    user.write(name, text)
    whole = "exit 0\n" + text.removesuffix("\n")
    assert server.shell(f"cat {name}") == user.cli("run", "--", "cat", name).removesuffix("\n") == whole
    assert server.call("ctx_batch_execute", commands=[f"cat {name}"]) == f"## cmd_1: {whole}"
    assert "(the rest: " in server.shell(f"cat {name}", intent="total")


def test_a_small_batch_is_whole_however_it_is_divided(server):
    reply = server.call("ctx_batch_execute", commands=["seq 1300", *["true"] * 19])
    assert "\n".join(map(str, range(1, 1301))) in reply


def test_reading_too_large_for_the_host_comes_as_a_first_page(user, server):
    hits = "".join(f"src/pkg{n // 400}/file.go:{n + 1}:\ttotal := weigh(order, {n})\n" for n in range(2000))
    response = {"stdout": hits[:30_000], "persistedOutputPath": str(user.write("tool-results/a.txt", hits))}
    page = shown(
        user.claude("PostToolUse", tool_name="Bash", tool_input={"command": "rg -n total"}, tool_response=response), ""
    )
    onward = int(page.partition('lines="')[2].partition("-")[0])
    assert f"\n{onward - 1}:\ttotal := weigh(order, {onward - 2})\n[… go on" in page and len(page) < 9000
    assert f"in 5 files: src/pkg0/file.go {401 - onward}, src/pkg1/file.go 400" in page
    assert server.read_all(handle(page)) + "\n" == hits


def test_a_page_keeps_standard_error(user, server):
    user.write("a.py", source_file(4000))
    reply = server.shell("cat a.py missing.py", error=True)
    assert reply.startswith("exit 1 ·") and "(the first page)" in reply and "missing.py: No such file" in reply


def test_a_read_of_a_log_is_digested_unless_a_range_was_chosen(user):
    log = noisy_log(1100)
    digest = Agent(user).read("tasks/b1.output", log)
    assert "order 7731" in digest and 'source="out-1"' in digest and len(digest) < 2500
    assert Agent(user).read("app.log", log, 1, 900).count("\n") == 899
    assert Agent(user, session="s2").read("notes.txt", log).count("\n") == 1100


def test_structured_content_is_digested_by_its_lines(user):
    response = json.dumps({"pod": "api-7", "logs": LOG})
    digest = shown(user.claude("PostToolUse", tool_name="mcp__k8s__logs", tool_input={}, tool_response=response), "")
    assert "401 lines" in digest and "202: 2026-01-05 10:25:00 ERROR payment failed" in digest


def test_no_status_is_stated_that_is_unknown_or_belied(user):
    response = {"stdout": LOG, "stderr": "", "returnCodeInterpretation": "No matches found"}
    command = {"command": "sh fails.sh && grep -c x f"}
    digest = shown(user.claude("PostToolUse", tool_name="Bash", tool_input=command, tool_response=response), "")
    assert digest.startswith("ended with a status other than 0 · ")
    digest = shown(user.bash("npm test | tail -300", (ROOT / "tests/outputs/jest.txt").read_text()), "")
    assert digest.startswith("failures reported") and "exit 0" not in digest


@pytest.mark.parametrize(
    ("last", "has_failed"),
    [
        ("FAIL\tshop\t0.004s", True),
        ("make: *** [Makefile:2: all] Error 1", True),
        ("a.py::crash Fatal Python error: Aborted" + "\n  File ..." * 30, True),
        ("a.py::test_page[500 error] PASSED [100%]", False),
        ("✔ locks the account after 3 failed logins", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_verdict_behind_a_pipe(last, has_failed, user):
    passing = "".join(f"a.py::test_order_{n} PASSED\n" for n in range(400))
    assert shown(user.bash("./check | tail -500", passing + last), "").startswith("failures reported") == has_failed


@pytest.mark.parametrize(
    ("kind", "header", "has_tools"),
    [
        ("deep", "tools: Bash, Read", False),
        ("deep", "tools: Bash, mcp__context-mode__ctx_execute", False),
        ("deep", "disallowedTools: mcp__context-mode", False),
        ("deep", "tools:\n  - Bash\n  - mcp__context-mode__*", True),
        ("deep", "tools:\n  Bash, Read", False),
        ("deep", "description: a --- b\ntools: Bash", False),
        ("deep", "model: small", True),
        ("plugin:reviewer", "", False),
        ("Explore", "", True),
    ],
)
def test_a_digest_goes_only_to_an_agent_that_can_read_the_rest(kind, header, has_tools, user):
    user.write(".claude/agents/team/other-name.md", f"---\nname: deep\n{header}\n---\nWork.")
    assert (Agent(user, "a", kind).bash("make", LOG) != LOG) == has_tools


@pytest.mark.skipif(sys.platform == "win32", reason="the host's command line is not read there")
@pytest.mark.parametrize(
    ("options", "has_tools"),
    [
        (["--strict-mcp-config"], False),
        (["--strict-mcp-config", "--mcp-config", '{"mcpServers": {"context-mode": {}}}'], True),
        (["--disallowedTools", "Write", "mcp__context-mode"], False),
        (["--disallowedTools", "Write", "--model", "mcp__context-mode"], True),
    ],
)
def test_the_hosts_options_can_take_our_tools_away(options, has_tools, user):
    with subprocess.Popen([sys.executable, "-c", "input()", *options], stdin=subprocess.PIPE) as host:
        user.env["CLAUDE_PID"] = str(host.pid)
        assert bool(user.bash("make", LOG)) == has_tools
        host.stdin.write(b"\n")


def test_the_hosts_own_grep_and_glob_are_tidied(user):
    names = [f"{user.project}/src/deep/file{n}.py" for n in range(30)]
    glob = user.claude(
        "PostToolUse", tool_name="Glob", tool_input={}, tool_response={"filenames": names, "truncated": True}
    )
    assert glob["updatedToolOutput"]["truncated"] and "\n  file29.py" in glob["updatedToolOutput"]["filenames"][0]
    response = {"mode": "content", "filenames": [], "content": HITS, "appliedLimit": 250}
    grep = user.claude("PostToolUse", tool_name="Grep", tool_input={}, tool_response=response)["updatedToolOutput"]
    assert grep["appliedLimit"] == 250 and grep["content"].count("total :=") == 241 and len(grep["content"]) < len(HITS)
    user.env["CONTEXT_MODE_DISABLE"] = "tidying"
    assert user.claude("PostToolUse", tool_name="Grep", tool_input={}, tool_response=response) == {}


def test_passing_lines_become_a_count_and_are_stored(user, server):
    passing = "".join(f"test_cart.py::test_{n} PASSED{' ' * 30}[ 50%]\n" for n in range(40))
    text = (
        passing + "test_cart.py::test_tax FAILED\nE   assert 'a    b' == 'a b'\n" + "=" * 30 + " 1 failed " + "=" * 30
    )
    short = shown(user.bash("pytest -v | tail -50", text), "")
    assert short.splitlines()[1:5] == [
        "[39 more passing or progress lines]",
        "test_cart.py::test_tax FAILED",
        "E   assert 'a    b' == 'a b'",
        "=" * 30 + " 1 failed " + "=" * 30,
    ]
    assert server.read_all(handle(short)) == text


@pytest.mark.parametrize("width", [2000, 90_000], ids=["one reply", "a first page"])
def test_a_hit_in_a_generated_line_is_cut_round_its_matches(width, user, server):
    filler = "a.b(c);" * width
    user.write("app.min.js", line := f"start();{filler}useCart(1);{filler}end()")
    user.write("cart.js", written := f"// useCart: {PROSE * 4}")
    reply = server.shell("grep -n 'use[C]art\\|useCart\\b' app.min.js cart.js")
    assert "app.min.js:1:start();" in reply and ";useCart(1);a.b(c);" in reply and f"cart.js:1:{written}" in reply
    assert "[cut from " in reply and len(reply) < 4000
    assert line[:15_000] in server.call("ctx_read", source=handle(reply))


def test_a_generated_hit_that_the_host_cut_before_its_match_keeps_its_place(user):
    place = f"My App.app/{'deep/' * 30}data.json:1:"
    assert shown(user.bash("rg -n useCart", place + '{"a":1},' * 2000), "").startswith(f"{place}… [cut from")


def test_the_steps_of_a_cmake_build_become_a_count(user):
    steps = (
        f"[ {n}%] {step} part{n}\n"
        for n in range(30)
        for step in ("Building C object", "Linking C executable", "Built target")
    )
    assert "[89 more passing or progress lines]" in shown(user.bash("make", "".join(steps)), "")


def test_a_search_of_a_log_with_a_limit_is_whole(user):
    hits = "".join(
        f"2026-01-05 10:00:00 ERROR payment declined for {name} on checkout, try {n}\n" for n, name in PEOPLE
    )
    assert len(hits) > 8000 and user.bash("grep ERROR app.log | head -120", hits) == {}
    assert "cause" not in shown(user.bash("grep ERROR app.log", hits), "")


def test_a_long_read_that_the_host_delivers_stays_whole(user):
    assert Agent(user).read("a.py", source_file(12_000)).count("def step_") == 6000
