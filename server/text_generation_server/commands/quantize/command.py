"""A conversion from start to end. Whatever can refuse comes before whatever is slow."""

from loguru import logger

from text_generation_server.checkpoint.config import read_json
from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.checkpoint.resolve import resolve
from text_generation_server.commands.quantize.deletable_files import COMPANIONS
from text_generation_server.commands.quantize.metadata import copy_companions, write_config
from text_generation_server.commands.quantize.options import Options
from text_generation_server.commands.quantize.output_folder import Destination
from text_generation_server.commands.quantize.plan import make_plan
from text_generation_server.commands.quantize.summary import report
from text_generation_server.commands.quantize.writer import write_weights, written_bytes
from text_generation_server.model_loader.source import Source
from text_generation_server.models.registry import architecture_of
from text_generation_server.system.errors import StartupError

_FILE_BYTES = 2 * 10**9


def convert(options: Options, file_bytes: int = _FILE_BYTES) -> str:
    """Writes the checkpoint, and returns a report on it."""
    destination = Destination(options.out, options.overwrite)
    try:
        return _convert(options, destination, file_bytes)
    except OSError as error:
        culprit = f" ({error.filename})" if error.filename else ""
        raise StartupError(f"{destination.path} was not written: {error.strerror or error}{culprit}") from None


def _convert(options: Options, destination: Destination, file_bytes: int) -> str:
    checkpoint = _fetch(options, destination)
    source = Source.open(checkpoint.folder)
    plan = make_plan(source, options.target, options.ignore)
    size = written_bytes(*plan.jobs)
    with destination.draft(size, checkpoint.folder) as draft:
        logger.info("Quantising {} to {}", checkpoint.name, options.target)
        copy_companions(checkpoint.folder, draft)
        losses = write_weights(source, plan.jobs, draft, file_bytes)
        # Last, so that what a killed run leaves is not taken for a model.
        write_config(checkpoint.folder, draft, options.target, list(plan.left_alone))
    source_size = sum(header.nbytes for header in source.headers.values())
    return f"Wrote {destination.path}\n{report(plan, options.target, losses, source_size, size)}"


def _fetch(options: Options, destination: Destination) -> Checkpoint:
    checkpoint, download = resolve(options.source, options.revision)
    destination.check_apart_from([checkpoint.folder, *(checkpoint.folder / file for file in checkpoint.weights)])
    architecture_of(read_json(checkpoint.folder / "config.json"))
    if download:
        # An earlier output's copies of these are known by comparison.
        download.fetch_matching(COMPANIONS)
    destination.check_vacant(checkpoint.folder)
    if download:
        download.finish()
    return checkpoint
