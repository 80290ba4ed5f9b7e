"""Saving and listing decisions, through the real tool and command."""

import re


def remember(server, content, **arguments):
    return server.call("ctx_remember", content=content, **arguments)


def current(user):
    """The first line of each decision that has not been replaced, sorted."""
    return sorted(re.findall(r"(?m)^#\d+ \[(?![^]]*replaced)[^]]*\] (.*)", user.cli("memory")))
