"""Running code: every language, every way to end, and what comes back."""

import json
import os
import signal
import subprocess

import pytest
from support import TOOLS, eventually, handle, is_alive, noisy_log, tool_folder

AWKWARD_NAME = 'it\'s a "file" $HOME `x` é.txt'
# language: (a program that it needs, code that prints 42, code that prints the file's content and path)
LANGUAGES = {
    "javascript": ("node", "console.log(6 * 7)", "console.log(FILE_CONTENT, file_path, FILE_CONTENT_PATH)"),
    "typescript": ("bun", "const n: number = 42; console.log(n)", "console.log(FILE_CONTENT as string, file_path)"),
    "python": ("python3", "from __future__ import annotations\nprint(6 * 7)", "print(FILE_CONTENT, file_path)"),
    "shell": ("sh", "echo $((6 * 7))", 'echo "$FILE_CONTENT" "$file_path"'),
    "ruby": ("ruby", "puts 6 * 7", "puts FILE_CONTENT, file_path"),
    "go": ("go", 'import "strings"\nfmt.Println(strings.ToLower("42"))', "fmt.Println(FILE_CONTENT, file_path)"),
    "rust": ("rustc", 'fn main() { println!("{}", 6 * 7); }', 'println!("{} {}", file_content, file_path);'),
    "php": ("php", "echo 6 * 7;", "<?php echo $FILE_CONTENT, $file_path;"),
    "perl": ("perl", "use strict; print 6 * 7", "print $FILE_CONTENT, $file_path"),
    "r": ("Rscript", "cat(6 * 7)", "cat(FILE_CONTENT, file_path)"),
    "elixir": ("elixir", "IO.puts(6 * 7)", "IO.puts(file_content <> file_path)"),
}


def with_tool(user, name):
    user.env["PATH"] = f"{tool_folder(name)}{os.pathsep}{user.env['PATH']}"


def require(user, program):
    if not user.has(program):
        assert not TOOLS.exists(), f"{program} is missing; run .ci/install-tools"
        pytest.skip(f"{program} is not installed")


@pytest.mark.parametrize("language", LANGUAGES)
def test_language_runs_code_and_files(language, user):
    program, code, file_code = LANGUAGES[language]
    with_tool(user, program)
    require(user, program)
    path = user.write(AWKWARD_NAME, 'naïve $text "quoted"')
    server = user.serve()
    assert server.call("ctx_execute", language=language, code=code) == "exit 0\n42"
    reply = server.call("ctx_execute_file", language=language, code=file_code, path=AWKWARD_NAME)
    assert 'naïve $text "quoted"' in reply and str(path) in reply and "[stderr]" not in reply


@pytest.mark.parametrize(("program", "language"), [("node", "js"), ("bun", "js"), ("bun", "ts"), ("tsx", "ts")])
def test_require_import_and_await_find_the_project(program, language, user):
    with_tool(user, program)
    require(user, program)
    user.write("node_modules/seven/index.js", "module.exports = 7")
    user.write("six.mjs", "export const six = 6")
    server = user.serve()
    for code in (
        'import { six } from "./six.mjs"; console.log(six * require("seven") * await Promise.resolve(1))',
        'const fs = require("fs"); console.log(await Promise.resolve(6 * require("seven")))',
    ):
        assert server.call("ctx_execute", language=language, code=code) == "exit 0\n42"
    assert "boom" in server.call("ctx_execute", language=language, code='await 0; throw new Error("boom")', error=True)


def test_a_compiled_language_keeps_its_exit_code_and_build_errors(user, server):
    require(user, "go")
    assert server.call("ctx_execute", language="go", code="os.Exit(7)", error=True) == "exit 7 (no output)"
    reply = server.call("ctx_execute", language="go", code="nope()", error=True)
    assert reply.startswith("the build failed, exit") and "undefined: nope" in reply


def test_a_missing_runtime_is_named(user):
    reply = user.serve(PATH=str(user.temp)).call("ctx_execute", language="ruby", code="1", error=True)
    assert "No ruby runtime" in reply and "Install Ruby" in reply


@pytest.mark.parametrize(
    ("ending", "status"), [("exit 1", "exit 1"), ("kill -SEGV $$", "killed by SIGSEGV (signal 11)")]
)
def test_no_failure_is_hidden(ending, status, server):
    assert server.shell(f"echo out; echo careful >&2; {ending}", error=True) == f"{status}\nout\n[stderr]\ncareful"
    digest = server.shell(f"seq 9000; echo careful > /dev/stderr; {ending}", error=True)
    assert digest.startswith(status) and "9002: careful" in digest and "9000: 9000" in digest


def test_a_timeout_returns_what_was_printed(user):
    reply = user.serve(CONTEXT_MODE_TIMEOUT_MS="1500").shell("echo started; sleep 9999", error=True)
    assert reply == "timed out after 1.5 s; pass a larger `timeout` (ms), or `background`\nstarted"


@pytest.mark.parametrize("start", ["sleep 100 &", "setsid sleep 100 &"])
def test_a_child_that_holds_the_pipe_does_not_hold_the_reply(start, user, server):
    require(user, start.split()[0])
    pid = server.shell(f"{start} echo $!").split("\n")[1]
    server.close()
    eventually(lambda: not is_alive(pid))


@pytest.mark.parametrize("code", ["{}", "({}) &"])
def test_a_background_job_stays_readable_and_ends_with_the_server(code, user, server):
    loop = "sh -c 'echo $$'; until [ -e go ]; do sleep 0.05; done; echo later; exec sleep 100"
    reply = server.shell(code.format(loop.replace("echo $$", "echo $PPID")), background=True, timeout=700)
    assert reply.startswith("running in the background")
    user.write("go", "")
    eventually(lambda: "2: later" in server.call("ctx_read", source=handle(reply)))
    pid = server.read_all(handle(reply)).split("\n")[0]
    assert "still running" in server.read_all(handle(reply)) and is_alive(pid)
    server.close()
    eventually(lambda: not is_alive(pid))


def test_a_background_jobs_output_can_be_read_at_a_terminal_while_it_runs_and_afterwards(user, server):
    code = "until [ -e go ]; do sleep 0.05; done; echo 'port 80 is taken' >&2; sleep 100"
    label = handle(server.shell(code, background=True, timeout=100))
    user.write("go", "")
    eventually(lambda: "port 80 is taken" in user.cli("read", label))
    server.close()
    assert "port 80 is taken" in user.cli("read", label)


def test_the_environment(user):
    trap = user.write("trap.sh", "echo injected")
    server = user.serve(
        BASH_ENV=str(trap), NODE_OPTIONS="-x", GH_TOKEN="t", GOFLAGS="-mod=mod", TMPDIR=str(user.project)
    )
    lines = server.shell('echo "$GH_TOKEN $GOFLAGS ${NODE_OPTIONS-gone}"; cat; pwd; echo $TMPDIR').split("\n")
    assert lines[:3] == ["exit 0", "t -mod=mod -x", str(user.project)]
    assert not lines[3].startswith(str(user.project)) and not os.path.exists(lines[3])


def test_sizes_at_which_output_stays_whole(server):
    assert "source=" not in server.shell("seq 1800")  # 7,893 bytes
    assert "source=" in server.shell("seq 1900")
    assert "source=" in server.shell("seq 1300", intent="numbers")
    assert "source=" not in server.shell("seq 3000", budget="20000")
    assert 9000 < len(server.shell("seq 30000", budget=12000).encode()) <= 12000


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        ("naïve ✓\n".encode("utf-16"), "naïve ✓"),
        ("naïve text\n".encode("utf-16-le"), "naïve text"),
        ("naïve café\n".encode("latin-1"), "naïve café"),
        (b"\xef\xbb\xbfa\r\nb\r\n", "a\nb"),
        (b"\x1b[31mred\x1b[0m\n 10%\r 50%\r100%\n", "red\n100%"),
        (b"error: no disk\r 50%\r100%\n", "error: no disk\n100%"),
        (b"kept\nold\n\x1b[1A\x1b[2Knew\n", "kept\nnew"),
        (
            b"\x89PNG\r\n" + bytes(range(256)),
            "[PNG image, 262 B: not text, so not shown. Send it to a file to keep it.]",
        ),
    ],
)
def test_output_is_decoded_and_cleaned(data, shown, user, server):
    user.write("data", data)
    assert server.shell("cat data") == f"exit 0\n{shown}"


def test_one_record_of_a_large_json(user, server):
    records = [{"id": n, "name": f"customer {n}", "notes": "x" * 325} for n in range(20_000)]
    assert user.write("big.json", records).stat().st_size > 7_400_000
    code = "import json; print(json.loads(FILE_CONTENT)[13000])"
    reply = server.call("ctx_execute_file", path="big.json", language="py", code=code)
    assert "customer 13000" in reply and len(reply) < 1000


def test_file_content_is_the_same_however_the_file_was_saved(user, server):
    user.write("a.json", '{"a":\r\n"é"}'.encode("utf-16"))
    reply = server.call("ctx_execute_file", path="a.json", language="python", code="print(repr(FILE_CONTENT))")
    assert reply == "exit 0\n" + repr('{"a":\n"é"}')


def test_a_batch_is_plain_shell_with_a_status_each(user, server):
    user.write("app.log", noisy_log())
    commands = [
        "for n in 1 2; do echo $n; done",
        {"label": "check", "command": "if true; then (exit 4); fi"},
        "cat <<EOF\nhere\nEOF",
        {"label": "log", "command": "cat app.log"},
    ]
    reply = server.call("ctx_batch_execute", commands=json.dumps(commands), queries="request 2222")
    assert reply.startswith("## cmd_1: exit 0\n1\n2\n\n## check: exit 4 (no output)\n\n## cmd_3: exit 0\nhere\n")
    assert "order 7731" in reply and "served request 2222 in" in reply
    assert "1: here" in server.search("here", source="batch:cmd_3")


def test_a_batch_runs_side_by_side_or_shares_its_timeout(server):
    waiting = ["until [ -e b ]; do sleep 0.02; done; echo first", "touch b; echo second"]
    reply = server.call("ctx_batch_execute", commands=waiting, concurrency="2")
    assert reply == "## cmd_1: exit 0\nfirst\n\n## cmd_2: exit 0\nsecond"
    reply = server.call("ctx_batch_execute", commands=["sleep 99", "echo late"], timeout=300, error=True)
    assert "cmd_1: timed out" in reply and "cmd_2: not run" in reply


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"language": "cobol", "code": "x"}, "Choose from: javascript"),
        ({"language": "shell"}, "needs `code`"),
        ({"language": "shell", "code": "x", "timeout": "soon"}, "`timeout` must be a number"),
        ({"language": "shell", "code": "x", "cwd": "nowhere"}, "nowhere does not exist"),
    ],
)
def test_bad_arguments_name_the_way_out(arguments, said, server):
    assert said in server.call("ctx_execute", error=True, wait_for_previous=True, **arguments)


def test_run_prints_the_digest_and_exits_as_the_command_did(user):
    user.write("app.log", noisy_log())
    reply = user.cli("run", "--", "sh", "-c", "cat app.log; exit 5", code=5)
    assert reply.startswith("exit 5 · 3,000 lines") and "order 7731" in reply
    assert "8: 2026-01-05 10:00:07" in user.cli("read", handle(reply), "8")
    assert "order 7731" in user.cli("search", "payment", "order")
    assert "order 7731" in user.cli("run", stdin=noisy_log())
    assert user.cli("run", "--", "cat", stdin="piped") == "exit 0\npiped\n"
    assert "cannot run no-such-program" in user.cli("run", "--", "no-such-program", code=127)
    assert "SIGTERM" in user.cli("run", "--", "sh", "-c", "kill $$", code=143)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("php", 'if ("<?xml") echo 42;'),
        ("go", '// a comment\nimport "strings"\nfmt.Print(strings.ToLower("42"))'),
        ("javascript", "const text = `\nimport x from 'y'`; if (require.main === module && __dirname) console.log(42)"),
    ],
)
def test_code_that_only_looks_like_another_form(language, code, user, server):
    require(user, LANGUAGES[language][0])
    assert server.call("ctx_execute", language=language, code=code) == "exit 0\n42"


def test_a_batch_fits_the_hosts_limit(server):
    server.initialize(name="Visual Studio Code")
    reply = server.call("ctx_batch_execute", commands=["seq 3000"] * 12)
    assert len(reply.encode()) < 8000 and reply.count("3000: 3000") == 12


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_prints_what_it_has_and_leaves_nothing(number, user):
    script = "trap 'echo tidied; exit' TERM; echo partial; sleep 99 & echo $! > new; mv new pid; wait"
    options = {"cwd": user.project, "env": user.env, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen([*user.command, "run", "--", "sh", "-c", script], **options) as run:
        eventually((user.project / "pid").exists)
        run.send_signal(number)
        assert run.stdout.read() == b"interrupted\npartial\ntidied\n" and run.wait() == 128 + number
    assert not is_alive((user.project / "pid").read_text().strip()) and not os.listdir(user.temp)


def test_a_background_job_is_waited_for_followed_and_mourned(user, server):
    code = "sleep 0.3; seq 50; echo listening on 80; until [ -e stop ]; do sleep 0.05; done; exit 4"
    reply = server.shell(code, background=True, until=r"listening on \d+")
    assert "`until` was seen" in reply
    assert server.call("ctx_read", source=handle(reply), tail=2).endswith(
        "lines\n50: 50\n51: listening on 80\n52: [still running]"
    )
    user.write("stop", "")
    assert "has ended: exit 4" in eventually(lambda: server.shell("true").partition("\n")[2])
    assert server.shell("true") == "exit 0 (no output)"
    assert "Simplify" in server.shell("true", background=True, until=r"^(\w+ ?)+ready", error=True)
    assert "NOT seen" in server.shell("sleep 60", background=True, until="never(", timeout=200)


@pytest.mark.slow
def test_output_without_end_is_shrunk_while_it_comes(server):
    reply = server.shell("seq 400000; echo ERROR late >&2; sleep 60", timeout=3000, error=True)
    assert reply.startswith("timed out after 3 s") and "400,002 lines" in reply and "ERROR late" in reply


@pytest.mark.parametrize("timeout", [-1, "soon", "nan", 1e300])
def test_a_timeout_that_is_no_time_is_refused(timeout, server):
    assert "`timeout` must be a number, 0 or more" in server.shell("true", timeout=timeout, error=True)
