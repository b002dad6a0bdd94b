"""Models on the Hugging Face Hub and in its standard cache."""

import os
import secrets
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from typing import Literal

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, get_token
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import TensorInfo  # type: ignore[attr-defined]
from loguru import logger
from rich.filesize import decimal

from text_generation_server.checkpoint.files import (
    METADATA_FILES,
    MOST_METADATA_BYTES,
    Checkpoint,
    check_is_model,
    weight_files,
)
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import LoggedProgress

# How long a silent Hub may delay the start of a model that is already cached.
_FIRST_ANSWER_SECONDS = 10


class HubError(StartupError):
    """The Hub did not deliver. The cache may still have the model."""


class Repository:
    """One revision of a model."""

    def __init__(self, repo_id: str, revision: str, cache: Path | None = None) -> None:
        self.id = repo_id
        self.revision = revision
        name = repo_folder_name(repo_id=repo_id, repo_type="model")
        # Older TGI images kept the cache directly in what is now HF_HOME.
        caches = [Path(cache or constants.HF_HUB_CACHE).absolute(), Path(constants.HF_HOME).absolute()]
        self.cache = next((cache for cache in caches if os.access(cache / name, os.R_OK)), caches[0])
        self._storage = self.cache / name
        self._ref = self._storage / "refs" / revision

    def __str__(self) -> str:
        return f"revision {self.revision} of {self.id}"

    def cached(self) -> Path | None:
        """The folder in the cache, which is named for its commit, with no use of the network."""
        try:
            commit = self._ref.read_text().strip()
        except OSError:
            commit = self.revision
        folder = self._snapshot(commit)
        return folder if commit and os.access(folder, os.R_OK) else None

    def begin_download(self) -> "Download":
        """Fetches the small files, so that the model can be judged before its weights are fetched."""
        with self._explained():
            api = HfApi(token=_token())
            commit = api.model_info(self.id, revision=self.revision, timeout=_FIRST_ANSWER_SECONDS).sha
            if commit is None:
                raise HubError(f"The Hub names no commit for {self}")
            listing = api.list_repo_tree(self.id, revision=commit)
            files = {file.path: file for file in listing if isinstance(file, RepoFile)}
        check_is_model(self.id, files)
        for name in filter(files.__contains__, METADATA_FILES):
            if files[name].size > MOST_METADATA_BYTES:
                raise StartupError(
                    f"{name} of {self.id} is over {decimal(MOST_METADATA_BYTES)}, the limit for such a file"
                )
            self.fetch(name, commit)

        folder = self._snapshot(commit)
        weights = {name: files[name].size for name in weight_files(self.id, folder, files)}
        missing = {name: size for name, size in weights.items() if not self._has_content(files[name], folder)}
        return Download(self, commit, Checkpoint(self.id, folder, weights, commit), missing, tuple(files))

    def fetch(self, name: str, commit: str, *, show_progress: bool = False) -> None:
        progress = None if show_progress and sys.stdout.isatty() else LoggedProgress
        with self._explained():
            HfApi(token=_token()).hf_hub_download(
                self.id, name, revision=commit, cache_dir=self.cache, tqdm_class=progress
            )

    def tensors_in(self, name: str, commit: str) -> Mapping[str, TensorInfo]:
        """The header of a weights file, with none of the rest downloaded."""
        with self._explained():
            try:
                return HfApi(token=_token()).parse_safetensors_file_metadata(self.id, name, revision=commit).tensors
            except errors.SafetensorsParsingError as error:
                raise StartupError(f"{name} of {self.id} is damaged: {error}") from None

    def remember(self, commit: str) -> None:
        """Makes `commit` the one that the revision means when the Hub cannot be asked."""
        if commit != self.revision:
            # The cache may be read-only. Renamed into place, because other servers may share it.
            with suppress(OSError):
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                # Not named for the process id, which is 1 in every container.
                draft = self._ref.with_name(f"{self._ref.name}.{secrets.token_hex(8)}.tmp")
                draft.write_text(commit)
                draft.replace(self._ref)

    def _snapshot(self, commit: str) -> Path:
        return self._storage / "snapshots" / commit

    def _has_content(self, file: RepoFile, snapshot: Path) -> bool:
        # A new commit shares the blobs that it did not change.
        blob = self._storage / "blobs" / (file.lfs.sha256 if file.lfs else file.blob_id)
        return (snapshot / file.path).exists() or blob.exists()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise HubError(
                f"{self.id} is gated (accept its terms on the Hub, then set HF_TOKEN to a token of that account)"
            ) from None
        except errors.RevisionNotFoundError:
            raise HubError(f"{self.id} has no revision {self.revision!r} on the Hub") from None
        except errors.HfHubHTTPError as error:
            # The Hub does not let strangers tell a private model from an absent one.
            if error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND):
                raise HubError(f"{self.id} was not found on the Hub (a private model needs a valid HF_TOKEN)") from None
            status = f"{error.response.status_code} {error.response.reason_phrase}"
            raise HubError(f"The Hub answered {status} for {self.id}") from None
        except (httpx2.HTTPError, errors.LocalEntryNotFoundError) as error:
            raise HubError(f"The Hub cannot be reached ({error.__cause__ or error})") from None
        # A full or read-only disk, a proxy's page in place of JSON, a failure of the native transfer library.
        except (OSError, ValueError, RuntimeError, errors.XetDownloadError) as error:
            raise HubError(f"{self.id} cannot be downloaded ({error})") from None


@dataclass(frozen=True)
class Download:
    """The rest of a download whose small files have arrived."""

    repository: Repository
    commit: str
    checkpoint: Checkpoint
    # Bytes of each weights file that is not in the cache.
    missing: Mapping[str, int]
    # All that the commit has outside its subfolders.
    files: Collection[str]

    @property
    def size(self) -> int:
        return sum(self.missing.values())

    def fetch_matching(self, globs: Collection[str]) -> None:
        """For files that serving has no use for."""
        for name in self.files:
            if any(fnmatchcase(name, glob) for glob in globs):
                self.repository.fetch(name, self.commit)

    def finish(self) -> None:
        if self.missing:
            logger.info("Downloading {} to {}", decimal(self.size), self.repository.cache)
        # A file at a time, on this thread, so that a signal stops the transfer and its partial file is removed.
        for number, (name, size) in enumerate(self.checkpoint.weights.items(), start=1):
            if name in self.missing:
                logger.info(
                    "Downloading file {} of {}: {}, {}", number, len(self.checkpoint.weights), name, decimal(size)
                )
            self.repository.fetch(name, self.commit, show_progress=True)
        # Last, so that an update which fails half way leaves the earlier copy in use.
        self.repository.remember(self.commit)
        logger.info("Commit {} is in the cache at {}", self.commit, self.repository.cache)


def _token() -> str | Literal[False]:
    """False for none, which keeps the library from looking again."""
    # HF_API_TOKEN is TGI's own, and wins there too. The library knows the other two names and `hf auth login`.
    try:
        token = os.environ.get("HF_API_TOKEN", "").strip() or get_token()
    except PermissionError:
        # The home folder is another user's.
        return False
    if token and not (token.isascii() and token.isprintable()):
        # Caught here, because the HTTP client's complaint would quote it.
        raise HubError("The Hub token holds characters that no token has")
    return token or False
