"""Resolves `--model-id` to a checkpoint. It is tried as a local path, then as a short name, then as a Hub id."""

import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import is_offline_mode
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from loguru import logger

from text_generation_server.checkpoint.config import CONFIG_FILE
from text_generation_server.checkpoint.files import (
    METADATA_FILES,
    Checkpoint,
    gguf_checkpoint,
    holds_only_gguf,
    list_files,
    local_checkpoint,
)
from text_generation_server.checkpoint.gguf.model import is_gguf
from text_generation_server.checkpoint.gguf.selection import list_models, select_by_tag, select_only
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
# A repository keeps a GGUF model at most a few folders deep. The limit only ends a loop of links.
_MAX_SNAPSHOT_DEPTH = 8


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

    def gguf_refusal(self) -> StartupError:
        return StartupError(
            "--weights-cache-override cannot be used with a GGUF model, which needs nothing from the Hub beside its "
            f"weights: drop the flag, or give {self.weights_folder} as --model-id"
        )


def resolve(
    model_id: str, revision: str | None, cache: Path | None = None, override: WeightsOverride | None = None
) -> tuple[Checkpoint, Download | None]:
    """Returns a checkpoint whose metadata has been read, and the download of its weights if they are on the Hub."""
    if checkpoint := _from_disk(model_id):
        if revision:
            logger.warning("--revision {} has no effect on a local model", revision)
        if override:
            logger.warning("--weights-cache-override has no effect on a local model")
        return checkpoint, None

    name, tag = _split_tag(model_id)
    if repo_id := SHORT_NAMES.get(name.lower()):
        logger.info("Model: {} is short for {} on the Hub", name, repo_id)
    elif os.path.isfile(_local_path(model_id)):  # noqa: PTH113
        raise StartupError(
            f"{model_id} is a file: give the folder that holds config.json and the .safetensors files, or a GGUF file"
        )
    elif _is_hub_id(name):
        repo_id = name
        logger.info("Model: {} on the Hub, since no folder or file has that name", model_id)
    else:
        raise StartupError(
            f"There is no folder or file {model_id!r}, and that is not a Hub id such as owner/name or owner/name:TAG "
            "either"
        )

    if cache is not None:
        cache = Path(os.path.expandvars(os.path.expanduser(cache)))  # noqa: PTH111
    if override and tag:
        raise override.gguf_refusal()
    return _from_hub(Repository(repo_id, revision or DEFAULT_REVISION, cache, tag), override)


def _split_tag(model_id: str) -> tuple[str, str | None]:
    name, _, tag = model_id.rpartition(":")
    return (name, tag) if name and tag else (model_id, None)


def _local_path(name: str) -> str:
    # Unlike Path's methods, os.path's do not raise for an unknown ~user, an over-long name or a private folder.
    return os.path.expanduser(name)  # noqa: PTH111


def _from_disk(model_id: str) -> Checkpoint | None:
    """Returns the checkpoint, if `model_id` is a GGUF file, a folder, or a folder and a tag."""
    # A path that exists has no tag, whatever colons are in it.
    name, tag = (model_id, None) if os.path.lexists(_local_path(model_id)) else _split_tag(model_id)
    path = Path(_local_path(name))
    exists = os.path.lexists(_local_path(name))
    # The working directory may be private too, which must not hide a Hub id.
    if exists or path.is_absolute():
        _check_permission(path)
    if exists and os.path.isdir(path):  # noqa: PTH112
        return _from_folder(model_id, path.absolute(), tag)
    # A repository's name may end in .gguf too, but a missing file is more likely if its folder exists.
    if (exists or (tag is None and os.path.isdir(path.parent))) and is_gguf(path):  # noqa: PTH112
        if tag:
            raise StartupError(f"{name} is one GGUF file, and a tag such as {tag!r} chooses among several: drop it")
        logger.info("Model: the file {}", path.absolute())
        return gguf_checkpoint(model_id, path.absolute().parent, path.name)
    return None


def _check_permission(path: Path) -> None:
    """Refuses a path that this user may not read, such as one of Ollama's blobs. It would seem missing or no model."""
    try:
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except PermissionError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None
    except OSError:
        pass


def _from_folder(model_id: str, folder: Path, tag: str | None) -> Checkpoint:
    # A large model's parts are in a subfolder that is named for its quantisation.
    files = list_files(folder, max_depth=1)
    if tag:
        file = select_by_tag(str(folder), list_models(files), tag)
    elif holds_only_gguf(files):
        file = select_only(str(folder), list_models(files))
    else:
        logger.info("Model: the folder {}", folder)
        return local_checkpoint(model_id, folder)
    logger.info("Model: {} in the folder {}", file, folder)
    return gguf_checkpoint(model_id, folder, file)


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
    if download.checkpoint.gguf:
        raise override.gguf_refusal()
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
        _cached_checkpoint(repository, snapshot)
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
            checkpoint = _cached_checkpoint(repository, snapshot)
        else:
            checkpoint = override.link_checkpoint(repository.id, snapshot)
    except StartupError as error:
        raise StartupError(f"{reason}, and the copy in {repository.cache} is incomplete: {error}") from None
    cached = checkpoint.path if checkpoint.gguf else snapshot
    logger.log("INFO" if is_offline_mode() else "WARNING", "{}: using the cached copy in {}", reason, cached)
    return checkpoint


def _cached_checkpoint(repository: Repository, snapshot: Path) -> Checkpoint:
    if file := repository.select_gguf(list_files(snapshot, _MAX_SNAPSHOT_DEPTH)):
        return gguf_checkpoint(repository.model_name, snapshot, file, commit=snapshot.name)
    return local_checkpoint(repository.id, snapshot, commit=snapshot.name)
