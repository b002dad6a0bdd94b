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
from text_generation_server.checkpoint.hub import Download
from text_generation_server.checkpoint.memory import groups_from_file_size
from text_generation_server.checkpoint.quant_config import check_quantize_flag_against_method
from text_generation_server.checkpoint.resolve import WeightsOverride, resolve
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.capacity import Capacity, Footprint
from text_generation_server.launcher.commands import tokenizer_check_command
from text_generation_server.launcher.scratch import scratch_folder
from text_generation_server.launcher.supervisor import describe_exit
from text_generation_server.model_loader.configs import read_configs
from text_generation_server.models.configs.base import ModelConfig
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
    # The shard makes the same call, so a bad config gets the same error here.
    config, model_config, quantization = read_configs(checkpoint.folder)
    _check_lengths(settings, model_config.max_positions)

    download_bytes = download.missing_bytes if download else 0
    # With nothing to download, this check is left to the shard, which sees the tensors. They are surer than the config.
    if settings.quantize and download_bytes:
        method = quantization.method if quantization else None
        check_quantize_flag_against_method(settings.quantize, method, checkpoint.name)

    file_bytes = sum(checkpoint.weights.values())
    if quantization:
        footprint = Footprint(download_bytes, file_bytes)
    else:
        footprint = _unquantized_footprint(download_bytes, file_bytes, stored_dtype(config.values), model_config)
    _measure_capacity(settings, checkpoint.folder).check(checkpoint.name, footprint, settings.quantize)
    # The router converts a tiktoken.model, and leaves the result for the shards. The model's folder may be read-only.
    if not (checkpoint.folder / TOKENIZER_FILE).exists():
        checkpoint = replace(checkpoint, converted_folder=scratch)
    _check_tokenizer(settings, checkpoint)

    if download:
        download.finish()
    return checkpoint


def download_only(model_id: str, revision: str | None, override_folder: Path | None) -> None:
    """Runs `download-weights`. It checks the disk but not the memory, because another machine may do the serving."""
    with scratch_folder(Path(constants.HF_HOME)) as scratch:
        checkpoint, download = _resolve(model_id, revision, scratch, cache=None, override_folder=override_folder)
        read_configs(checkpoint.folder)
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


def _unquantized_footprint(download_bytes: int, file_bytes: int, dtype: str, config: ModelConfig) -> Footprint:
    groups = groups_from_file_size(
        file_bytes,
        dtype,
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
