"""The `quantize` command, which writes a quantised copy of any checkpoint that loads."""
