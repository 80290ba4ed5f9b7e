"""Benchmarks, run on request: `python -m bench --help` from the tests folder."""
