# The hooks call the tools that `make lint` installs in .venv, so they use the versions that CI uses.
# The slow ones run before a push, and not before each commit.
minimum_pre_commit_version: "3.2.0"
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]

repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: lint-imports
        name: import order
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
      - id: rustfmt
        name: rustfmt
        entry: cargo fmt --all
        language: system
        types: [rust]
        pass_filenames: false
      - id: make-lint
        name: make lint (adds mypy and clippy)
        entry: make lint
        language: system
        types_or: [python, pyi, rust]
        pass_filenames: false
        stages: [pre-push]
