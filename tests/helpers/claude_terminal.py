"""The real Claude Code in a real terminal, which tmux provides."""

import shlex

from real_hosts import merge_json
from scripted_model import Step
from support import eventually, tool_folder


class Terminal:
    """One interactive run of a host that `real_hosts.Claude` has set up. Use it in a `with` statement."""

    def __init__(self, claude, *options, name="terminal", rows=50):
        self.user, self.model = claude.user, claude.model
        self.tmux = ["tmux", "-S", self.user.temp / name]
        merge_json(
            self.user.home / ".claude.json",
            hasCompletedOnboarding=True,
            customApiKeyResponses={"approved": ["dummy"], "rejected": []},
            projects={str(self.user.project): {"hasTrustDialogAccepted": True}},
        )
        command = shlex.join([str(tool_folder("claude") / "claude"), "--permission-mode", claude.mode, *options])
        self.user.run([*self.tmux, "new-session", "-d", "-x", "120", "-y", rows, command], **claude.env)

    def __enter__(self):
        self.wait_for("❯")
        return self

    def __exit__(self, *_):
        self.user.run([*self.tmux, "kill-server"])

    def screen(self):
        return self.user.run([*self.tmux, "capture-pane", "-p"]).stdout

    def wait_for(self, text):
        """Gives the screen once it shows the text."""
        try:
            return eventually(lambda: text in (screen := self.screen()) and screen, 45)
        except AssertionError:
            raise AssertionError(f"{text!r} never came:\n{self.screen()}") from None

    def press(self, *keys):
        self.user.run([*self.tmux, "send-keys", *keys])

    def paste(self, text):
        self.user.run([*self.tmux, "set-buffer", text, ";", "paste-buffer", "-p"])

    def enter(self, text):
        """Types a line, and sends it."""
        self.press("-l", text)
        self.wait_for(text.lstrip("!"))
        self.press("Enter")

    def play(self, *steps):
        """Gives the model its script, with a last answer that shows on the screen."""
        self.last_words = f"Turn {len(self.model.requests)} is over."
        self.model.script[:] = [*steps, Step(text=self.last_words)]

    def ask(self, prompt, *steps):
        """Runs one turn, and gives the model's last request."""
        self.play(*steps)
        self.enter(prompt)
        return self.finish()

    def compact(self):
        """Runs /compact."""

        def count():
            transcripts = self.user.home.glob(".claude/projects/*/*.jsonl")
            return sum(path.read_text().count("<command-name>/compact") for path in transcripts)

        before = count()
        self.enter("/compact")
        eventually(lambda: count() > before)

    def finish(self):
        """Waits for the end of the turn, and gives the model's last request."""
        self.wait_for(self.last_words)
        return self.model.requests[-1]
