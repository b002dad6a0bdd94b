"""Getting a model's files ready. Whatever can refuse a model comes before its weights are downloaded."""

import os
import subprocess
from pathlib import Path

from huggingface_hub import constants
from loguru import logger
from rich.filesize import decimal

from text_generation_server.checkpoint.config import read_json
from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.checkpoint.hub import Download
from text_generation_server.checkpoint.quant_config import declared_method, refuse_contradiction
from text_generation_server.checkpoint.resolve import WeightsOverride, resolve
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.capacity import Capacity, Footprint, free_disk
from text_generation_server.launcher.commands import tokenizer_check_command
from text_generation_server.launcher.scratch import scratch_folder
from text_generation_server.launcher.supervisor import describe_exit
from text_generation_server.models.registry import architecture_of
from text_generation_server.system.errors import StartupError


def prepare(settings: Settings, scratch: Path) -> Checkpoint:
    """A checkpoint that is all on disk, and that this machine can be expected to serve."""
    places = settings.huggingface_hub_cache, settings.weights_cache_override, scratch
    checkpoint, download = _find(settings.model_id, settings.revision, *places)
    config = read_json(checkpoint.folder / "config.json")
    architecture_of(config)
    method = declared_method(config, checkpoint.folder)
    to_download = download.size if download else 0
    # With nothing to download, the shard soon tells from the tensors, which are surer than the config.
    if to_download:
        refuse_contradiction(checkpoint.name, method, settings.quantize)
    size = sum(checkpoint.weights.values())
    footprint = Footprint(to_download, size) if method else Footprint.of_unquantized(config, size, to_download)
    Capacity.measure(settings, checkpoint.folder).check(checkpoint.name, footprint, settings.quantize)
    _check_tokenizer(settings, checkpoint)
    if download:
        download.finish()
    return checkpoint


def download_only(model_id: str, revision: str | None, weights: Path | None) -> None:
    """Asks nothing of this machine but disk space, since another may do the serving."""
    with scratch_folder(Path(constants.HF_HOME)) as scratch:
        checkpoint, download = _find(model_id, revision, None, weights, scratch)
        architecture_of(read_json(checkpoint.folder / "config.json"))
        if download is None:
            logger.info("There is nothing to download")
        elif download.size > (free := free_disk(checkpoint.folder)):
            raise StartupError(
                f"{checkpoint.name} needs {decimal(download.size)} more disk space, with {decimal(int(free))} free"
            )
        else:
            download.finish()


def _find(
    model_id: str, revision: str | None, cache: Path | None, weights: Path | None, scratch: Path
) -> tuple[Checkpoint, Download | None]:
    # The transfer library keeps its own files under HF_HOME, even if the cache is elsewhere.
    if not os.access(constants.HF_HOME, os.W_OK):
        os.environ.setdefault("HF_XET_CACHE", str(scratch / "xet"))
    return resolve(model_id, revision, cache, WeightsOverride(weights, scratch / "model") if weights else None)


def _check_tokenizer(settings: Settings, checkpoint: Checkpoint) -> None:
    command = tokenizer_check_command(settings, checkpoint)
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        logger.error("{}", done.stdout.decode(errors="replace").strip())
        raise StartupError(describe_exit("The check of the tokenizer, chat template and keys", done.returncode))
