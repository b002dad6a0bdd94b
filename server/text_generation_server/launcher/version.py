"""The `--version` flag of the Python commands."""

from importlib import metadata

import typer

VERSION_HELP = "Print the version and exit."


def print_version(command: str, is_requested: bool) -> None:
    """Prints the version as the router does, and exits."""
    if is_requested:
        typer.echo(f"{command} {metadata.version('benthic')}")
        raise typer.Exit
