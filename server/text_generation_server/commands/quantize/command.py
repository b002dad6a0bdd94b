"""The steps of a conversion, in order. Every check that can refuse it comes before the slow steps."""

from loguru import logger

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.checkpoint.resolve import resolve
from text_generation_server.commands.quantize.jobs import output_bytes
from text_generation_server.commands.quantize.metadata import write_config
from text_generation_server.commands.quantize.options import Options
from text_generation_server.commands.quantize.output_folder import OutputFolder
from text_generation_server.commands.quantize.plan import make_plan
from text_generation_server.commands.quantize.source_metadata import SourceMetadata, read_source_metadata
from text_generation_server.commands.quantize.summary import format_summary
from text_generation_server.commands.quantize.writer import write_weights
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.system.errors import StartupError

_MAX_FILE_BYTES = 2 * 10**9


def convert(options: Options, max_file_bytes: int = _MAX_FILE_BYTES) -> str:
    """Writes the quantised checkpoint, and returns the summary to print."""
    output = OutputFolder(options.out, options.overwrite)
    try:
        return _convert(options, output, max_file_bytes)
    except OSError as error:
        location = f" ({error.filename})" if error.filename else ""
        raise StartupError(f"{output.path} was not written: {error.strerror or error}{location}") from None


def _convert(options: Options, output: OutputFolder, max_file_bytes: int) -> str:
    checkpoint, metadata = _fetch_source(options, output)
    source = ModelSource.open(checkpoint.path)
    plan = make_plan(source, options.target, options.ignore)
    written_bytes = output_bytes(plan.jobs)
    with output.staging(written_bytes, metadata.companions_folder) as staging:
        logger.info("Quantising {} to {}", checkpoint.name, options.target)
        metadata.write_companions(staging)
        errors = write_weights(source, plan.jobs, staging, max_file_bytes)
        # config.json is written last, so that what a killed run leaves is not taken for a model.
        write_config(metadata, staging, options.target, list(plan.unquantized))
    source_bytes = sum(header.nbytes for header in source.headers.values())
    summary = format_summary(plan, options.target, errors, source_bytes, written_bytes)
    return f"Wrote {output.path}\n{summary}"


def _fetch_source(options: Options, output: OutputFolder) -> tuple[Checkpoint, SourceMetadata]:
    """Returns the source. Its weights are downloaded only if its metadata and the output folder are usable."""
    checkpoint, download = resolve(options.source, options.revision)
    output.check_apart_from([checkpoint.folder, *(checkpoint.folder / file for file in checkpoint.weights)])
    metadata = read_source_metadata(checkpoint)
    if download:
        # The next check recognises an earlier output's companion files by comparing them with these.
        download.fetch_companions()
    output.check_replaceable(metadata.companions_folder)
    if download:
        if checkpoint.gguf and download.missing_weights:
            # The tensors' headers are here already, so the plan's refusals need not wait for the download.
            make_plan(ModelSource.from_gguf(checkpoint.gguf), options.target, options.ignore)
        download.finish()
    return checkpoint, metadata
