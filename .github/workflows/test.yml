name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os != 'Windows'
        run: python tests/run.py
      # The other files send POSIX signals or rely on file modes.
      - if: runner.os == 'Windows'
        run: python tests/run.py tests/test_module.py tests/test_properties.py tests/test_search.py tests/test_memory.py tests/test_fetch.py
