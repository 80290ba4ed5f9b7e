"""Context added in the real Claude Code by a model that only uses Bash, with and without us."""

import shlex

from real_hosts import Claude
from scripted_model import ScriptedModel, text_of
from support import User

from .digests import cases

SETUPS = {"bare": None, "default": [], "no capture": ["--no-capture-failures"]}


def size(request):
    return len(text_of([request["system"], request["tools"], request["messages"]]).encode())


def run(user, options):
    baseline = bare = None
    for number, (name, flags) in enumerate(SETUPS.items()):
        person, model = User(user.folder / str(number)), ScriptedModel()
        claude = Claude(person, model)
        if flags is not None:
            person.cli("install", "claude", *flags)
        steps, wanted = [], []
        for case_name, output, case in cases(options.corpus):
            # Each case runs under its own command line, by a stand-in for its program, or for `cat`'s file.
            person.write(f"{case_name}.sh", f"cat {shlex.quote(str(output))}; exit {case['exit_code']}")
            words = [word for word in shlex.split(case["command"]) if "=" not in word or word.startswith("-")]
            steps.append(claude.shell(f"{words[0]}() {{ sh {case_name}.sh; }}; {shlex.join(words)}"))
            wanted.append(case["must_keep"])
        results = claude.results(*steps)
        kept = sum(fact in text_of(result["content"]) for result, facts in zip(results, wanted) for fact in facts)
        baseline = baseline or size(model.requests[0])
        added = size(model.requests[-1]) - baseline
        bare = bare or added
        figures = f"{added:,} B added ({added / bare:.2f}), {kept} of {sum(map(len, wanted))} facts"
        print(f"{name:20}{figures}, {len(model.requests)} requests")
        model.close()
