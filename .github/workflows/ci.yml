# This workflow has never run. By hand, the Python tests have run on Linux (x86-64) only.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  lint-and-test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  wheel:
    name: ${{ matrix.os }} ${{ matrix.pins }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.13" }
          - { os: ubuntu-24.04-arm, python: "3.12" }
          - { os: macos-latest, python: "3.12" }
          - { os: windows-latest, python: "3.12" }
          # The oldest versions that pyproject.toml allows.
          - { os: ubuntu-latest, python: "3.11", pins: "torch==2.10.* transformers==5.0.* numpy==2.2.5" }
    runs-on: ${{ matrix.os }}
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Test the Rust crates
        if: ${{ !matrix.pins }}
        run: cargo test --workspace --exclude blocksparse-bindings
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist
          manylinux: "2_28"
      - name: Install the wheel
        run: python -m pip install "$(echo dist/*.whl)[dev]" ${{ matrix.pins }}
      - run: python -m blocksparse check
      - run: python -m pytest
      - uses: actions/upload-artifact@v4
        if: ${{ !matrix.pins }}
        with:
          name: wheel-${{ matrix.os }}
          path: dist

  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - name: Run the tests that the sdist holds
        run: |
          tar -xzf dist/*.tar.gz -C "$RUNNER_TEMP"
          cd "$RUNNER_TEMP"/blocksparse_torch-*
          python -m pip install ".[dev]"
          python -m pytest
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist
