"""A command that the user wants to be asked about runs only once the hook has asked."""

from config_file import rules

TOOL = "mcp__context-mode__ctx_execute"


def test_ask_is_put_by_the_hook_or_else_refused(user, server):
    rules(user, ask=["Bash(echo *)"])
    arguments = {"language": "shell", "code": "echo asked"}
    assert "host's own shell" in server.call("ctx_execute", error=True, **arguments)

    answer = user.claude("PreToolUse", tool_name=TOOL, tool_input=arguments)
    assert answer["permissionDecision"] == "ask"
    assert server.call("ctx_execute", **arguments) == "exit 0\nasked"
    assert "host's own shell" in server.call("ctx_execute", error=True, **arguments)


def test_the_hook_does_not_ask_about_other_commands(user):
    rules(user, ask=["Bash(echo *)"])
    assert user.claude("PreToolUse", tool_name=TOOL, tool_input={"language": "shell", "code": "true"}) == {}


def test_an_approval_covers_one_call(user, server):
    rules(user, ask=["Bash(touch *)"])
    arguments = {"language": "shell", "code": "touch x"}

    def ask():
        user.claude("PreToolUse", tool_name=TOOL, tool_input=arguments, tool_use_id="a")

    def call(meta):
        key = server.start("tools/call", {"name": "ctx_execute", "arguments": arguments, "_meta": meta})
        return server.text(key, error=None)

    ask()
    assert "needs their approval" in call({"claudecode/toolUseId": "b"})

    ask()
    user.claude("UserPromptSubmit", prompt="No, do not")
    assert "needs their approval" in call({})

    ask()
    assert call({"claudecode/toolUseId": "a"}).startswith("exit 0")
