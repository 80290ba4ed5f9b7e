"""The rules of Anthropic's Messages API on roles, pairing and ids, which the scripted model does not enforce."""

import re


def blocks_in(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_request(request):
    turns = [message for message in request["messages"] if message["role"] != "system"]
    assert turns[0]["role"] == "user"
    assert turns[-1]["role"] == "user"
    called, waiting = set(), []
    for message in turns:
        blocks = blocks_in(message)
        assert blocks
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        assert sorted(answered) == sorted(waiting)
        assert all(block["type"] == "tool_result" for block in blocks[: len(answered)])
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        assert not waiting or message["role"] == "assistant"
        for call in waiting:
            assert re.fullmatch(r"[\w-]+", call)
            assert call not in called
            called.add(call)
