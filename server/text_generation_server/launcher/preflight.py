"""Preflight checks, and the download of the weights. Every check that can refuse a model comes before that download."""

import math
import os
import subprocess
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants
from loguru import logger
from rich.filesize import decimal

from text_generation_server.checkpoint.config import stored_dtype
from text_generation_server.checkpoint.files import TOKENIZER_FILE, Checkpoint
from text_generation_server.checkpoint.gguf.metadata_files import write_metadata_files
from text_generation_server.checkpoint.gguf.tokenizer import tokenizer_files
from text_generation_server.checkpoint.hub import Download
from text_generation_server.checkpoint.memory import groups_from_file_size
from text_generation_server.checkpoint.quant_config import (
    FormatFamily,
    Quantize,
    check_quantize_flag,
    check_quantize_flag_against_method,
)
from text_generation_server.checkpoint.resolve import WeightsOverride, resolve
from text_generation_server.checkpoint.tensor_sizes import resident_file_bytes
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.capacity import Capacity, Footprint
from text_generation_server.launcher.commands import tokenizer_check_command
from text_generation_server.launcher.scratch import scratch_folder
from text_generation_server.launcher.supervisor import describe_exit
from text_generation_server.model_loader.configs import CheckpointConfigs, gguf_configs, read_configs
from text_generation_server.system.errors import StartupError
from text_generation_server.system.resources import available_memory, free_disk_bytes


def run_preflight(settings: Settings, scratch: Path) -> Checkpoint:
    """Checks that this host can serve the model, downloads what is missing of it, and returns its checkpoint."""
    checkpoint, download = _resolve(
        settings.model_id,
        settings.revision,
        scratch,
        cache=settings.huggingface_hub_cache,
        override_folder=settings.weights_cache_override,
    )
    configs = _read_configs(checkpoint)
    _check_lengths(settings, configs.model.max_positions)

    download_bytes = download.missing_bytes if download else 0
    # With nothing to download, this check is left to the shard, which sees the tensors. They are surer than the config.
    # A GGUF header has the tensors' own types.
    if settings.quantize and (download_bytes or checkpoint.gguf):
        _check_quantize_flag(settings.quantize, checkpoint, configs)

    _check_capacity(settings, checkpoint, download, configs)
    checkpoint = _with_converted_folder(checkpoint, scratch)
    _check_tokenizer(settings, checkpoint)

    if download:
        download.finish()
    return checkpoint


def download_only(model_id: str, revision: str | None, override_folder: Path | None) -> None:
    """Runs `download-weights`. It checks the disk but not the memory, because another machine may do the serving."""
    with scratch_folder(Path(constants.HF_HOME)) as scratch:
        checkpoint, download = _resolve(model_id, revision, scratch, cache=None, override_folder=override_folder)
        _read_configs(checkpoint)
        if checkpoint.gguf:
            # A tokenizer that cannot be built is refused now, and not after hours of download.
            tokenizer_files(checkpoint.gguf)
        if download is None:
            logger.info("There is nothing to download")
            return
        free_bytes = free_disk_bytes(checkpoint.folder)
        if download.missing_bytes > free_bytes:
            raise StartupError(
                f"{checkpoint.name} needs {decimal(download.missing_bytes)} more disk space, "
                f"with {decimal(int(free_bytes))} free"
            )
        download.finish()


def _resolve(
    model_id: str, revision: str | None, scratch: Path, *, cache: Path | None, override_folder: Path | None
) -> tuple[Checkpoint, Download | None]:
    # The Xet transfer library keeps its own files under HF_HOME, even if the Hub cache is elsewhere.
    if not os.access(constants.HF_HOME, os.W_OK):
        os.environ.setdefault("HF_XET_CACHE", str(scratch / "xet"))
    override = WeightsOverride(override_folder, links_folder=scratch / "model") if override_folder else None
    return resolve(model_id, revision, cache, override)


def _read_configs(checkpoint: Checkpoint) -> CheckpointConfigs:
    # The shard reads the configs in the same way, so a bad one gets the same error here.
    return gguf_configs(checkpoint.gguf) if checkpoint.gguf else read_configs(checkpoint.folder)


def _with_converted_folder(checkpoint: Checkpoint, scratch: Path) -> Checkpoint:
    """Gives the metadata files that a model lacks a place in `scratch`, because its own folder may be read-only."""
    if checkpoint.gguf:
        folder = scratch / "gguf"
        try:
            write_metadata_files(checkpoint.gguf, folder)
        except OSError as error:
            raise StartupError(f"{folder} cannot be written: {error.strerror}. Name another folder in TMPDIR") from None
        return replace(checkpoint, converted_folder=folder)
    if not (checkpoint.folder / TOKENIZER_FILE).exists():
        # The router converts a tiktoken.model, and leaves the result for the shards.
        return replace(checkpoint, converted_folder=scratch)
    return checkpoint


def _check_quantize_flag(quantize: Quantize, checkpoint: Checkpoint, configs: CheckpointConfigs) -> None:
    if checkpoint.gguf is None:
        method = configs.quantization.method if configs.quantization else None
        check_quantize_flag_against_method(quantize, method, checkpoint.name)
    elif quantize is not Quantize.GGUF:
        aliases = FormatFamily.GGUF.aliases() if checkpoint.gguf.is_quantized else ()
        check_quantize_flag(quantize, aliases, checkpoint.name)


def _check_lengths(settings: Settings, max_positions: int) -> None:
    """Refuses limits beyond the model's context. The KV cache's size is known only after loading."""
    for flag, tokens, largest in (
        ("--max-total-tokens", settings.max_total_tokens, max_positions),
        ("--max-input-tokens", settings.max_prompt_tokens, max_positions - 1),
    ):
        if tokens and tokens > largest:
            raise StartupError(
                f"{flag} is {tokens}, but the model takes {max_positions} tokens: set it to {largest} or less"
            )


def _check_capacity(
    settings: Settings, checkpoint: Checkpoint, download: Download | None, configs: CheckpointConfigs
) -> None:
    download_bytes = download.missing_bytes if download else 0
    capacity = _measure_capacity(settings, checkpoint.folder)
    footprint = _footprint(download_bytes, sum(checkpoint.weights.values()), checkpoint, configs)
    # Headers may have to be fetched, so they are read only for a model that does not fit whole.
    if configs.model.routed_share and not capacity.has_memory_for(footprint, settings.quantize):
        resident_bytes = resident_file_bytes(checkpoint, download, configs.model.num_hidden_layers)
        footprint = replace(_footprint(download_bytes, resident_bytes, checkpoint, configs), has_experts_on_disk=True)
    capacity.check(checkpoint.name, footprint, settings.quantize)


def _footprint(download_bytes: int, file_bytes: int, checkpoint: Checkpoint, configs: CheckpointConfigs) -> Footprint:
    gguf, config = checkpoint.gguf, configs.model
    if configs.quantization or (gguf and gguf.is_quantized):
        return Footprint(download_bytes, file_bytes)
    groups = groups_from_file_size(
        file_bytes,
        gguf.stored_dtype if gguf else stored_dtype(configs.raw.values),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        tie_word_embeddings=config.tie_word_embeddings,
    )
    return Footprint.of_unquantized(download_bytes, groups)


def _measure_capacity(settings: Settings, folder: Path) -> Capacity:
    # A GPU's memory is not checked here. The shard reports a model that does not fit in it.
    memory_bytes = available_memory() if settings.runs_on_cpu else math.inf
    return Capacity(free_disk_bytes(folder), memory_bytes, len(settings.local_ranks), settings.nnodes)


def _check_tokenizer(settings: Settings, checkpoint: Checkpoint) -> None:
    """Has the router load the tokenizer, the chat template and the credentials, as it will when it starts."""
    command = tokenizer_check_command(settings, checkpoint)
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode != 0:
        logger.error("{}", result.stdout.decode(errors="replace").strip())
        raise StartupError(describe_exit("The check of the tokenizer, chat template and keys", result.returncode))
