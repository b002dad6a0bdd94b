# Builds the wheels and the images for x86-64 and Arm. It publishes nothing.
name: Build

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install build auditwheel patchelf
      # The extension uses Python's stable ABI, so one wheel serves 3.11 and every later version.
      - name: Build the sdist, and the wheel from it
        run: python -m build
      - name: Tag the wheel with the oldest glibc that it supports
        run: auditwheel repair --wheel-dir wheelhouse dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: |
            wheelhouse/*.whl
            dist/*.tar.gz
          if-no-files-found: error

  image:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        target: [cpu, cuda]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker build --target "$TARGET" --tag "benthic:$TARGET" .
      - name: Check that the launcher starts, and that torch and the native kernels load
        run: |
          docker run --rm "benthic:$TARGET" --help
          docker run --rm --entrypoint python "benthic:$TARGET" -c 'import torch, text_generation_kernels._native'
