"""From `--model-id` to a checkpoint: a folder, else a short name, else a Hub id."""

import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import is_offline_mode
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from loguru import logger

from text_generation_server.checkpoint.files import METADATA_FILES, Checkpoint, local_checkpoint
from text_generation_server.checkpoint.hub import Download, HubError, Repository
from text_generation_server.system.errors import StartupError

SHORT_NAMES = {
    # The size that fits one machine.
    "deepseek-v2": "deepseek-ai/DeepSeek-V2-Lite-Chat",
    "deepseek-v2-lite": "deepseek-ai/DeepSeek-V2-Lite-Chat",
    "deepseek-v2-236b": "deepseek-ai/DeepSeek-V2-Chat",
    "deepseek-v3": "deepseek-ai/DeepSeek-V3",
    "deepseek-r1": "deepseek-ai/DeepSeek-R1",
    "deepseek-v3.2": "deepseek-ai/DeepSeek-V3.2",
    "deepseek-v4-flash": "deepseek-ai/DeepSeek-V4-Flash",
}


@dataclass(frozen=True)
class WeightsOverride:
    weights: Path
    # A folder to create, of links to the files of both places, since the shards read a model from one.
    links: Path

    def join(self, name: str, snapshot: Path) -> Checkpoint:
        """`snapshot` is the cache's folder for a commit, and has the small files."""
        try:
            weights = [file for file in self.weights.absolute().iterdir() if file.suffix == ".safetensors"]
            self.links.mkdir()
            for file in (*weights, *(snapshot / small for small in METADATA_FILES)):
                if file.exists():
                    (self.links / file.name).symlink_to(file)
            return local_checkpoint(name, self.links, snapshot.name)
        except (OSError, StartupError) as error:
            raise StartupError(f"--weights-cache-override {self.weights} cannot be used: {error}") from None


def resolve(
    model_id: str, revision: str | None, cache: Path | None = None, override: WeightsOverride | None = None
) -> tuple[Checkpoint, Download | None]:
    """A checkpoint whose small files are on disk, and the download that will bring its weights if they are not."""
    # Unlike Path's methods, these never raise: not for an unknown ~user, an over-long name or a private folder.
    path = os.path.expanduser(model_id)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        folder = Path(path).absolute()
        logger.info("Model: the folder {}", folder)
        if revision:
            logger.warning("--revision {} has no effect on a folder", revision)
        if override:
            logger.warning("--weights-cache-override has no effect on a folder")
        return local_checkpoint(model_id, folder), None

    if repo_id := SHORT_NAMES.get(model_id.lower()):
        logger.info("Model: {} is short for {} on the Hub", model_id, repo_id)
    elif os.path.isfile(path):  # noqa: PTH113
        raise StartupError(f"{model_id} is a file: give the folder that holds config.json and the .safetensors files")
    elif _is_hub_id(model_id):
        repo_id = model_id
        logger.info("Model: {} on the Hub, since no folder has that name", repo_id)
    else:
        raise StartupError(f"There is no folder {model_id!r}, and that is not a Hub id such as owner/name either")
    cache = cache and Path(os.path.expandvars(os.path.expanduser(cache)))  # noqa: PTH111
    return _from_hub(Repository(repo_id, revision or "main", cache), override)


def _is_hub_id(model_id: str) -> bool:
    try:
        validate_repo_id(model_id)
    except HFValidationError:
        return False
    return True


def _from_hub(repository: Repository, override: WeightsOverride | None) -> tuple[Checkpoint, Download | None]:
    if is_offline_mode():
        reason = "HF_HUB_OFFLINE is set"
    else:
        try:
            download = repository.begin_download()
        except HubError as error:
            reason = str(error)
        else:
            if override is None:
                return download.checkpoint, download
            checkpoint = override.join(repository.id, download.checkpoint.folder)
            repository.remember(download.commit)
            return checkpoint, None

    if (folder := repository.cached()) is None:
        hint = "" if "/" in repository.id else f". The short names are {', '.join(SHORT_NAMES)}"
        raise StartupError(f"{reason}, and {repository} is not in the cache at {repository.cache}{hint}")
    try:
        checkpoint = (
            override.join(repository.id, folder) if override else local_checkpoint(repository.id, folder, folder.name)
        )
    except StartupError as error:
        raise StartupError(f"{reason}, and the copy in {repository.cache} is incomplete: {error}") from None
    logger.log("INFO" if is_offline_mode() else "WARNING", "{}: using the cached copy in {}", reason, folder)
    return checkpoint, None
