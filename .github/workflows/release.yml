name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        # The older the Linux, the more systems its binary runs on.
        runner: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: cargo test --locked
      - run: cargo build --locked --release
      - name: The tag names the version
        run: test "$(target/release/dewar --version)" = "dewar ${GITHUB_REF_NAME#v}"
      - run: packaging/archive target/release/dewar dist
      - name: The archive installs and answers
        run: |
          ./install.sh --archive dist/*.tar.gz --prefix "$RUNNER_TEMP/prefix"
          "$RUNNER_TEMP/prefix/bin/dewar" run --model smol:135m --temperature 0 "What is the capital of France?" | grep Paris
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      IS_EARLY: ${{ contains(github.ref_name, '-') }}
      BASE: ${{ vars.DOWNLOAD_BASE || format('{0}/{1}/releases', github.server_url, github.repository) }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: packaging/formula "$BASE" "${GITHUB_REF_NAME#v}" dist > dist/dewar.rb
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes --prerelease="$IS_EARLY" install.sh dist/*
