"""Code runs in every language, alone and over a file."""

import shutil

import pytest
from needed_programs import require, with_tool

pytest_plugins = ["shared_server"]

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


@pytest.fixture(scope="module")
def polyglot(module_user):
    """A server that finds the program of each language."""
    for program, _, _ in LANGUAGES.values():
        with_tool(module_user, program)
    return module_user.serve()


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_language_runs_code(language, polyglot, module_user):
    program, code, _ = LANGUAGES[language]
    require(module_user, program)
    assert polyglot.call("ctx_execute", language=language, code=code) == "exit 0\n42"


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_language_gets_a_files_content_and_path(language, polyglot, module_user):
    program, _, code = LANGUAGES[language]
    require(module_user, program)
    path = module_user.write(AWKWARD_NAME, 'naïve $text "quoted"')
    reply = polyglot.call("ctx_execute_file", language=language, code=code, path=AWKWARD_NAME)
    assert 'naïve $text "quoted"' in reply
    assert str(path) in reply
    assert "[stderr]" not in reply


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


def test_a_compiled_language_keeps_its_exit_code(shared_user, shared_server):
    require(shared_user, "go")
    assert shared_server.call("ctx_execute", language="go", code="os.Exit(7)", error=True) == "exit 7 (no output)"


def test_a_failed_build_shows_the_compilers_errors(shared_user, shared_server):
    require(shared_user, "go")
    reply = shared_server.call("ctx_execute", language="go", code="nope()", error=True)
    assert reply.startswith("the build failed, exit")
    assert "undefined: nope" in reply


def test_a_missing_runtime_is_named(user):
    reply = user.serve(PATH=str(user.temp)).call("ctx_execute", language="ruby", code="1", error=True)
    assert "No ruby runtime" in reply
    assert "Install Ruby" in reply


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("php", 'if ("<?xml") echo 42;'),
        ("go", '// a comment\nimport "strings"\nfmt.Print(strings.ToLower("42"))'),
        ("javascript", "const text = `\nimport x from 'y'`; if (require.main === module && __dirname) console.log(42)"),
    ],
)
def test_code_that_only_looks_like_another_form_runs(language, code, shared_user, shared_server):
    require(shared_user, LANGUAGES[language][0])
    assert shared_server.call("ctx_execute", language=language, code=code) == "exit 0\n42"


@pytest.mark.parametrize("options", ["-Eeuo pipefail", "-o errexit -o pipefail"])
def test_a_shebangs_options_hold(options, shared_server):
    assert (
        shared_server.shell(f"\n#!/bin/bash {options}\nfalse | true\necho went on", error=True) == "exit 1 (no output)"
    )


@pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")
class TestWhereTheUsersShellIsZsh:
    SECOND_IN_BASH = 'a=(x y); echo "${a[1]}"'  # zsh counts from 1, and prints the first

    @pytest.fixture(scope="class")
    @staticmethod
    def zsh_server(module_user):
        return module_user.serve(SHELL=shutil.which("zsh"))

    def test_shell_code_runs_in_zsh(self, zsh_server):
        assert zsh_server.shell(self.SECOND_IN_BASH) == "exit 0\nx"

    def test_bash_code_runs_in_bash(self, zsh_server):
        assert zsh_server.call("ctx_execute", language="bash", code=self.SECOND_IN_BASH) == "exit 0\ny"

    def test_a_shebang_chooses_bash(self, zsh_server):
        assert zsh_server.shell(f"#!/usr/bin/env bash\n{self.SECOND_IN_BASH}") == "exit 0\ny"

    def test_sh_code_splits_words_as_sh_does(self, zsh_server):
        assert zsh_server.call("ctx_execute", language="sh", code='x="a b"; printf "[%s]" $x') == "exit 0\n[a][b]"
