"""Runs `text-generation-server` as `python -m text_generation_server`, which is how the launcher starts a shard."""

from text_generation_server.cli import main

main()
