"""The `text-generation-launcher` command: flags, model resolution and supervision. Imports no torch."""
