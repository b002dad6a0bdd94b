"""The `inspect` command: what a checkpoint holds and needs, from its headers alone."""
