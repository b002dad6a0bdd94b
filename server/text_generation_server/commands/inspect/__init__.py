"""The `inspect` command, which reports what a checkpoint holds and needs, from its headers alone."""
