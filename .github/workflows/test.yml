name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Linux x86-64, os: ubuntu-24.04, python: "3.11", lint: true }
          - { name: Linux Arm, os: ubuntu-24.04-arm, python: "3.12" }
          - { name: macOS Arm, os: macos-15, python: "3.13" }
          - { name: Windows x86-64, os: windows-2025, python: "3.12" }
          - { name: No shortcuts, os: ubuntu-24.04, python: "3.12", disable: "internals,threads" }
          - { name: No llvmlite, os: ubuntu-24.04, python: "3.12", remove: llvmlite }
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1"
      WOLFLING_DISABLE: ${{ matrix.disable }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install the tools that test exports for Arm
        if: matrix.lint
        run: sudo apt-get update && sudo apt-get install -y gcc-aarch64-linux-gnu qemu-user
      - name: Install wolfling
        run: python -m pip install -e ".[dev]"
      - name: Remove a dependency
        if: matrix.remove
        run: python -m pip uninstall -y ${{ matrix.remove }}
      - name: Test
        run: python -m pytest -q -n auto --dist loadgroup
      - name: Lint
        if: matrix.lint
        run: ruff check . && ruff format --check . && lint-imports && mypy
