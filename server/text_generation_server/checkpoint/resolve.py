"""Resolves `--model-id` to a checkpoint. It is tried as a folder, then as a short name, then as a Hub id."""

import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import is_offline_mode
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from loguru import logger

from text_generation_server.checkpoint.config import CONFIG_FILE
from text_generation_server.checkpoint.files import METADATA_FILES, Checkpoint, local_checkpoint
from text_generation_server.checkpoint.hub import DEFAULT_REVISION, Download, HubError, Repository
from text_generation_server.system.errors import StartupError

SHORT_NAMES = {
    # The plain name means V2-Lite, because that is the size which fits one machine.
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
    """The `--weights-cache-override` folder, whose weights files replace those of a Hub model."""

    weights_folder: Path
    # Shards read a model from one folder, so this one is created, with links to the weights and the metadata files.
    links_folder: Path

    def link_checkpoint(self, name: str, snapshot: Path) -> Checkpoint:
        """Combines these weights with the metadata files in `snapshot`, a commit's folder in the Hub cache."""
        try:
            weights = (file for file in self.weights_folder.absolute().iterdir() if file.suffix == ".safetensors")
            targets = {file.name: file for file in weights}
            targets |= {file_name: snapshot / file_name for file_name in METADATA_FILES}
            self.links_folder.mkdir()
            for file_name, target in targets.items():
                if target.exists():
                    link = self.links_folder / file_name
                    link.parent.mkdir(exist_ok=True)
                    link.symlink_to(target)
            return local_checkpoint(name, self.links_folder, commit=snapshot.name)
        except (OSError, StartupError) as error:
            raise StartupError(f"--weights-cache-override {self.weights_folder} cannot be used: {error}") from None


def resolve(
    model_id: str, revision: str | None, cache: Path | None = None, override: WeightsOverride | None = None
) -> tuple[Checkpoint, Download | None]:
    """Returns a checkpoint whose metadata files are on disk, and the download of its weights if they are on the Hub."""
    # Unlike Path's methods, os.path's do not raise for an unknown ~user, an over-long name or a private folder.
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

    if cache is not None:
        cache = Path(os.path.expandvars(os.path.expanduser(cache)))  # noqa: PTH111
    return _from_hub(Repository(repo_id, revision or DEFAULT_REVISION, cache), override)


def _is_hub_id(model_id: str) -> bool:
    try:
        validate_repo_id(model_id)
    except HFValidationError:
        return False
    return True


def _from_hub(repository: Repository, override: WeightsOverride | None) -> tuple[Checkpoint, Download | None]:
    if is_offline_mode():
        return _from_cache(repository, override, reason="HF_HUB_OFFLINE is set"), None
    try:
        download = repository.begin_download(has_fallback=_is_cached(repository, override))
    except HubError as error:
        return _from_cache(repository, override, reason=str(error)), None
    if override is None:
        return download.checkpoint, download
    checkpoint = override.link_checkpoint(repository.id, download.checkpoint.folder)
    repository.update_ref(download.commit)
    return checkpoint, None


def _is_cached(repository: Repository, override: WeightsOverride | None) -> bool:
    """True if the cache has the files that are needed from the Hub."""
    snapshot = repository.cached_snapshot()
    if snapshot is None:
        return False
    if override:
        return (snapshot / CONFIG_FILE).exists()
    try:
        local_checkpoint(repository.id, snapshot)
    except StartupError:
        return False
    return True


def _from_cache(repository: Repository, override: WeightsOverride | None, reason: str) -> Checkpoint:
    """Returns the cached copy of a model. `reason` says why the Hub is not used."""
    snapshot = repository.cached_snapshot()
    if snapshot is None:
        # A name with no owner is probably a mistyped short name.
        hint = "" if "/" in repository.id else f". The short names are {', '.join(SHORT_NAMES)}"
        raise StartupError(f"{reason}, and {repository} is not in the cache at {repository.cache}{hint}")
    try:
        if override is None:
            checkpoint = local_checkpoint(repository.id, snapshot, commit=snapshot.name)
        else:
            checkpoint = override.link_checkpoint(repository.id, snapshot)
    except StartupError as error:
        raise StartupError(f"{reason}, and the copy in {repository.cache} is incomplete: {error}") from None
    logger.log("INFO" if is_offline_mode() else "WARNING", "{}: using the cached copy in {}", reason, snapshot)
    return checkpoint
