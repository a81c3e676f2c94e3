name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      PYTHON: python
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: ./run tests
      - run: ./run lint
        if: matrix.os == 'ubuntu-24.04'

  # The tests' pinned PyTorch does not install on the newest Python. So there, the product alone runs.
  newest-python:
    runs-on: ubuntu-24.04
    env:
      PYTHON: python
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: ./run check --model HuggingFaceTB/SmolLM2-135M-Instruct
