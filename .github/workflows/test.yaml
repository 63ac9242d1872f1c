# The tests that need a cluster skip here. CONTRIBUTING.md says how to run them.
name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements/*.txt
      - run: make lint
      - run: make test

  slow:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      matrix:
        target: [test-long-main, test-long-torch, test-gpu, test-versions, test-seeds]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # Some tests run the workers of the last release.
      - uses: actions/setup-python@v6
        with:
          python-version: | # The last is the default.
            3.14
            3.11
      - run: make ${{ matrix.target }}

  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: docker build --target operator .
      - run: docker build --target trainer .
      - run: docker build --target trainer-torch .
