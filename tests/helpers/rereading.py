"""A source file for an agent to read again and again."""

from agents import Agent, source_file

TEXT = source_file()
LINES = TEXT.split("\n")


def prompted_agent(user):
    agent = Agent(user)
    agent.prompt()
    return agent


def is_whole(shown, text=TEXT):
    """Whether every line of the text was shown, with no note of a gap."""
    return all(line in shown for line in text.split("\n")) and "left out" not in shown
