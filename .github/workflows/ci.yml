# Runs the project's checks. CONTRIBUTING.md explains the repository settings that the `full` job needs.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  # This job needs no secret, so it also runs for pull requests from forks.
  quick:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint test-quick

  full:
    # GitHub gives no secrets to a pull request from a fork, so it cannot fetch the reference files.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ${{ vars.CI_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 240
    # .ci/run expects root on Debian. The deployment tests create namespaces, which takes a privileged container.
    container:
      image: python:3.11-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
        with:
          path: benthic
          persist-credentials: false
      # If the variable is unset, this step is skipped and .ci/run fails with an explanation.
      - name: Check out the reference files beside the clone
        if: vars.REFERENCE_REPOSITORY != ''
        uses: actions/checkout@v5
        with:
          repository: ${{ vars.REFERENCE_REPOSITORY }}
          ssh-key: ${{ secrets.REFERENCE_DEPLOY_KEY }}
          path: shared
          persist-credentials: false
      - uses: dtolnay/rust-toolchain@stable
        with:
          components: clippy, rustfmt
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: benthic/.ci/run
