"""Generated conversations, with rows and attachments of kinds that we do not know, through the real hook."""

import itertools
import json
import random

import pytest
from agents import Agent, archive
from api_rules import check_request

import context_mode as cm

WORDS = ["the", "schema", "nicht", "改", "<private>", "PASSWORD=hunter2hunter2", "[SYSTEM]", "\n## You\n", "\n#== x\n"]


class Generated:
    """A conversation by chance. `typed` has the user's texts, and `markers` one for every text that it holds."""

    def __init__(self, user, seed):
        self.chance, self.agent = random.Random(seed), Agent(user)
        self.typed, self.markers, self.numbers = [], [], itertools.count()
        self.prompt()

    def text(self, is_typed=False):
        self.markers.append(f"marker{next(self.numbers)}x")
        words = self.chance.choices(WORDS if is_typed else WORDS[:4], k=self.chance.choice([1, 5, 40, 900]))
        text = " ".join([self.markers[-1], *words, "end"])
        self.typed += [text] * is_typed
        return text

    def new_kind(self):
        return f"kind_{self.chance.randrange(5)}"

    def prompt(self):
        self.agent.write("user", self.text(is_typed=True), origin={"kind": "human"})

    def hang_something(self):
        agent = self.agent
        match self.chance.randrange(5):
            case 0:
                queued = {"type": "queued_command", "prompt": self.text(is_typed=True), "origin": {"kind": "human"}}
                agent.write("attachment", attachment=queued)
            case 1:
                agent.attach(self.new_kind(), self.text())
            case 2:
                agent.write("user", self.text(), isMeta=True, origin={"kind": self.new_kind()})
            case 3:
                agent.write(self.new_kind(), self.text())
            case 4:
                agent.attach(self.chance.choice(list(cm.CLAUDE_ATTACHMENTS)), self.text())

    def reply(self):
        agent = self.agent
        agent.reply += 1
        match self.chance.randrange(7):
            case 0:
                agent.say(self.text())
                self.prompt()
            case 1:
                agent.say(self.text())
                agent.write("assistant", [{"type": "thinking"}])
                agent.write("user", self.text(), isMeta=True, rowSource="hook")
            case 2:
                agent.write("assistant", [{"type": self.new_kind(), "content": {"text": self.text()}}])
                agent.did("Bash", self.text(), command="./probe")
            case 3:
                agent.did(
                    "Bash", f"{self.text()}\n[9 lines left out: the same as above]\n[{cm.ASK_AGAIN}]", command="x"
                )
            case 4:
                self.dialog("AskUserQuestion", toolUseResult={"answers": {"Which?": self.text(is_typed=True)}})
            case 5:
                self.dialog("Edit", userFeedback=self.text(is_typed=True))
            case 6:
                agent.write("user", [{"type": self.new_kind(), "note": self.text()}], isMeta=True)
                agent.did(self.new_kind(), self.text())
        for _ in range(self.chance.randrange(3)):
            self.hang_something()

    def dialog(self, tool, **fields):
        """A call whose result has the user's latest words, in a wording that nobody has seen."""
        call = f"toolu_d{next(self.numbers)}"
        self.agent.write("assistant", [{"type": "tool_use", "id": call, "name": tool, "input": {}}])
        result = {"type": "tool_result", "tool_use_id": call, "content": f"Antwort: {self.typed[-1]}"}
        self.agent.write("user", [result], **fields)

    def next_request(self):
        """The request that the host would make of what it has had since the last compaction."""
        entries = list(map(json.loads, self.agent.path.read_text().splitlines()))
        start = max(at for at, entry in enumerate(entries) if entry.get("subtype") == "compact_boundary")
        turns = []
        for entry in entries[start + 1 :]:
            role = "assistant" if entry["type"] == "assistant" else "user"
            content = cm.dig(entry, "message.content", "attachment.prompt", "rendered.0.content")
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            turns += [(role, block) for block in blocks]
        groups = itertools.groupby(turns, lambda turn: turn[0])
        return {"messages": [{"role": role, "content": [block for _, block in group]} for role, group in groups]}


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))])
def test_every_word_of_the_users_goes_on_and_every_text_is_archived(seed, user):
    conversation = Generated(user, seed)
    compactions = 0
    for _ in range(3):
        for _ in range(conversation.chance.randrange(1, 15)):
            conversation.reply()
        rows = conversation.agent.ask_to_compact(tokens=150_000).get("messages")
        if not rows:  # the host summarises
            break
        compactions += 1
        conversation.agent.take_rows(rows)
        request = conversation.next_request()
        check_request(request)
        said = "\n".join(cm.texts_within([turn for turn in request["messages"] if turn["role"] == "user"]))
        assert [text[:20] for text in conversation.typed if said.count(text) != 1] == []
    assert compactions
    stored = archive(user)
    assert [marker for marker in conversation.markers if marker not in stored] == []
    assert user.errors() == ""
