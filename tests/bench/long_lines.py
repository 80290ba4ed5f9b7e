"""Whether any reader of text takes more than linear time on one long, repetitive line."""

import contextlib

import context_mode as cm

from .speed import timed

UNITS = [
    *" \ta1.-/\"'`<[({#\\\r\b\x1b$*:,=",
    "a.",
    "a ",
    "a:",
    "aA",
    "<a ",
    '<a b="',
    "<!--",
    "</a>",
    "](",
    "/*",
    "$(",
    "\x1b]",
    "\x1b[1",
    "://",
    "://a:",
]
UNITS += [
    "token=",
    "key ",
    "sk-",
    "eyJ",
    "curl ",
    "cookie:",
    "bearer ",
    "PRIVATE KEY-----",
    "error: ",
    "use ",
    "import ",
    "system(",
    "env ",
    "a;",
    "<<a\n",
    "\n",
    "\n ",
]
SMALL, GROWTH = 50_000, 4


def digest(text):
    output = cm.text_output(text, cm.Hint(frozenset({"work"}))).but(failed=True, intent="a 1")
    cm.shrink(output, cm.Recipient(30_000, 30_000), cm.discard)


def prompt(text):
    cm.fitted_prompts({0: cm.real_prompt(text)}, cm.CONTEXT_BYTES)
    list(cm.user_messages(text))
    cm.parse_message(cm.archive_text(cm.Message("call", text, args={"command": text})), "", 1)
    cm.files_quoted(text, ["/work"])
    cm.without_repeat_notes(text + cm.ASK_AGAIN)
    cm.names_in(text)
    cm.files_named_in(text)


READERS = {
    "masking": cm.mask_secrets,
    "cleaning": cm.clean_terminal,
    "digest": digest,
    "shell": cm.shell_commands,
    "calls in code": lambda text: cm.embedded_shell("ruby", text),
    "JavaScript": lambda text: cm.language_named("js").prepare("node", text, ""),
    "Go": lambda text: cm.language_named("go").prepare("go", text, ""),
    "HTML": lambda text: cm.html_to_markdown(text, ""),
    "Markdown": lambda text: list(cm.chunk_document("# " + text + "\n" + text, "markdown")),
    "JSON": lambda text: cm.chunk_json("[" + text),
    "words": lambda text: (cm.query_terms(text), cm.key_words(text), cm.haystack(text)),
    "prompts": prompt,
}


def run(*_):
    def seconds(reader, text):
        def read():
            with contextlib.suppress(cm.Problem):
                reader(text)

        return min(timed(read), timed(read))

    for name, reader in READERS.items():
        times = {
            unit: [seconds(reader, unit * (size // len(unit))) for size in (SMALL, SMALL * GROWTH)] for unit in UNITS
        }
        steep = {
            unit: round(large / small)
            for unit, (small, large) in times.items()
            if large > 0.05 and large > 2 * GROWTH * small
        }
        slowest = max(times, key=lambda unit: times[unit][1])
        print(
            f"{name:15} slowest {times[slowest][1]:.2f} s on {slowest!r}; worse than linear: {steep or 'none'}",
            flush=True,
        )
