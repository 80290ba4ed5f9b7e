#!/bin/sh
# Finds Python 3.11 or later, through uv if need be, and runs `context_mode.py install` with these arguments.
set -eu
module=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)/context_mode.py
suitable='import sqlite3, sys
sqlite3.connect(":memory:").execute("CREATE VIRTUAL TABLE t USING fts5(a, tokenize=trigram)")
sys.exit(sys.version_info < (3, 11))'

for python in python3 python3.14 python3.13 python3.12 python3.11 python; do
  if "$python" -c "$suitable" 2>/dev/null; then
    exec "$python" "$module" install "$@"
  fi
done
if command -v uv >/dev/null; then
  exec uv run --no-project --managed-python --python 3.12 python "$module" install "$@"
fi
echo "context-mode needs Python 3.11 or later, with SQLite's FTS5. Install one, or uv, and run this again." >&2
exit 1
