"""The `text-generation-server` command."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer
from loguru import logger

from text_generation_server.errors import StartupError
from text_generation_server.logs import configure_logging
from text_generation_server.shard.settings import Limits, Settings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def commands() -> None:
    """Benthic's model shard. To serve a model, run text-generation-launcher, which starts it."""


@app.command()
def serve(
    folder: Path,
    uds_path: Annotated[Path, typer.Option()],
    max_batch_prefill_tokens: Annotated[int, typer.Option()],
    max_concurrent_requests: Annotated[int, typer.Option()],
    max_batch_total_tokens: int | None = None,
    max_total_tokens: int | None = None,
    quantize: str | None = None,
    dtype: str | None = None,
    backend: str = "auto",
    device: str | None = None,
) -> None:
    """Run one rank. Internal: only the launcher of the same version knows these options."""
    # A shard holds nothing worth saving, and an orderly exit would wait for a step or a collective to end.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    configure_logging(f"shard {os.environ.get('RANK', '0')}")
    # Imported late, because torch takes seconds and --help should not.
    from text_generation_server.shard.serve import serve

    limits = Limits(max_batch_prefill_tokens, max_concurrent_requests, max_batch_total_tokens, max_total_tokens)
    try:
        serve(Settings(folder, uds_path, quantize, dtype, backend, device, limits))
    except StartupError as error:
        logger.error("{}", error)
        raise typer.Exit(1) from None


def main() -> None:
    app()
