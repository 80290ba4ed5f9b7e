"""Benchmarks, run on request: `python -m bench --help` from the tests folder."""

import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
sys.path += [str(TESTS / "helpers"), str(TESTS.parent)]
