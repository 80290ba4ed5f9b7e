"""Finds and changes a user's databases behind the product's back."""

import sqlite3
from contextlib import closing

import context_mode

SCHEMAS = {
    "store": context_mode.STORE,
    "index": context_mode.INDEX,
    "sessions": context_mode.SESSIONS,
    "history": context_mode.HISTORY,
    "history-index": context_mode.HISTORY_INDEX,
    "decisions": context_mode.MEMORY,
}
SOME_OUTPUT = "seq 2000"  # a command that prints just enough to be stored


def database(user, name):
    """The path of one of `SCHEMAS`, for a user who has one project."""
    return next(user.data.glob("decisions/*.db" if name == "decisions" else f"projects/*/{name}.db"))


def change_database(user, name, statement, *values):
    with closing(sqlite3.connect(database(user, name))) as connection, connection:
        connection.execute(statement, values)
