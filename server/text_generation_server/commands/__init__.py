"""The checkpoint tools of the `text-generation-server` command."""
