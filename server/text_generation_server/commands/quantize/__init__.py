"""The `quantize` command: from any checkpoint that loads to a quantised one on disk."""
