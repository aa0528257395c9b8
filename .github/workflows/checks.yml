name: Checks

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The systems that `.ci/run` can only emulate or type-check.
  native:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-22.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - uses: Swatinem/rust-cache@v2
      - run: cargo test --locked

  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # Debian 12 has Python 3.11, and the packages that `.ci/install` names.
      image: rust:1.95-bookworm
      # The tests of peers make network namespaces.
      options: --privileged
    steps:
      - uses: actions/checkout@v5
      - run: apt-get update --quiet && apt-get install --yes --quiet python3-venv
      - run: rustup component add clippy rustfmt
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - uses: Swatinem/rust-cache@v2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/dewar-ci
          key: tools-${{ hashFiles('.ci/install', 'tests/suites/requirements.txt', 'tools/**/*.py') }}
      - run: .ci/run
