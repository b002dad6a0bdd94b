"""Downloads models from the Hugging Face Hub, and finds them in its cache.

A download has two phases. The metadata files or the GGUF headers come first, so that a model can be refused before its
weights are fetched.
"""

import os
import secrets
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Literal

import httpx2
from huggingface_hub import (
    HfApi,
    RepoFile,
    ResolvedRevision,
    constants,
    errors,
    get_token,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import TensorInfo  # type: ignore[attr-defined]
from loguru import logger
from rich.filesize import decimal

from text_generation_server.checkpoint.config import CONFIG_FILE
from text_generation_server.checkpoint.files import (
    MAX_METADATA_BYTES,
    METADATA_FILES,
    Checkpoint,
    check_is_model,
    holds_only_gguf,
    is_companion,
    select_weights_files,
)
from text_generation_server.checkpoint.gguf.header import GgufHeader, parse_header
from text_generation_server.checkpoint.gguf.model import missing_file_error, read_gguf, read_local_header
from text_generation_server.checkpoint.gguf.names import check_is_not_piece, has_gguf_name
from text_generation_server.checkpoint.gguf.selection import list_models, select_by_tag, select_default
from text_generation_server.checkpoint.hub_ranges import fetch_range
from text_generation_server.checkpoint.hub_retries import is_server_error, is_transient, retrying
from text_generation_server.system.errors import StartupError
from text_generation_server.system.logs import LoggedProgress

DEFAULT_REVISION = "main"
# This limits how long a silent Hub can delay the start of a model that is already cached.
_FIRST_REQUEST_TIMEOUT_SECONDS = 10


class HubError(StartupError):
    """A request to the Hub failed. The cache may still have the model."""


class Repository:
    """One revision of a model repository on the Hub, and its copy in the cache."""

    def __init__(self, repo_id: str, revision: str, cache: Path | None = None, tag: str | None = None) -> None:
        """`tag` chooses among the repository's GGUF models."""
        self.id = repo_id
        self.revision = revision
        self.tag = tag
        self.model_name = f"{repo_id}:{tag}" if tag else repo_id
        # Older TGI images kept the cache directly in the folder that is HF_HOME in newer ones. A cache that has any
        # commit of the model is preferred, because another commit may share most of its files.
        caches = [Path(cache or constants.HF_HUB_CACHE).absolute(), Path(constants.HF_HOME).absolute()]
        folder_name = repo_folder_name(repo_id=repo_id, repo_type="model")
        self.cache = next((cache for cache in caches if os.access(cache / folder_name, os.R_OK)), caches[0])
        self._folder = self.cache / folder_name

    def __str__(self) -> str:
        return f"revision {self.revision} of {self.model_name}"

    def select_gguf(self, files: Collection[str]) -> str | None:
        """Returns the first file of the GGUF model that is meant, or None if the repository's safetensors are."""
        if self.tag:
            return select_by_tag(self.id, list_models(files), self.tag)
        return select_default(self.id, list_models(files)) if holds_only_gguf(files) else None

    def cached_snapshot(self) -> Path | None:
        """Returns the revision's folder in the cache, which may be incomplete. It makes no network request."""
        return _find_snapshot(self.id, self.revision, self.cache)

    def begin_download(self, *, has_fallback: bool = False) -> "Download":
        """Fetches the metadata of the revision's current commit, and returns the rest of the download.

        If the caller `has_fallback`, the first request is not retried, so that an outage does not delay the start.
        """
        retry = retrying(lambda error: not has_fallback and is_transient(error))
        with self._api() as api:
            commit = retry(api.model_info, self.id, revision=self.revision, timeout=_FIRST_REQUEST_TIMEOUT_SECONDS).sha
            if commit is None:
                raise HubError(f"The Hub names no commit for {self}")
            tree = api.list_repo_tree(self.id, revision=commit, recursive=True)
            files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
        if gguf_file := self.select_gguf(files):
            checkpoint = self._fetch_gguf_headers(gguf_file, files, commit)
        else:
            checkpoint = self._fetch_metadata_files({name: file.size for name, file in files.items()}, commit)
        snapshot = checkpoint.folder
        missing = {
            name: size for name, size in checkpoint.weights.items() if not self._find_cached(files[name], snapshot)
        }
        others = (name for name in files if has_gguf_name(name) and name not in checkpoint.weights)
        cached_others = tuple(name for name in others if self._find_cached(files[name], snapshot))
        # The other files of a GGUF repository have no bearing on the model.
        model_files = tuple(checkpoint.weights if gguf_file else files)
        return Download(self, commit, checkpoint, model_files, missing, cached_others)

    def _fetch_metadata_files(self, sizes: Mapping[str, int], commit: str) -> Checkpoint:
        check_is_model(self.id, sizes)
        paths: dict[str, Path] = {}
        for name in METADATA_FILES:
            if name not in sizes:
                continue
            if sizes[name] > MAX_METADATA_BYTES:
                limit = decimal(MAX_METADATA_BYTES)
                raise StartupError(f"{name} of {self.id} is over {limit}, the limit for such a file")
            paths[name] = self.fetch(name, commit)

        snapshot = paths[CONFIG_FILE].parent
        weights = {name: sizes[name] for name in select_weights_files(self.id, snapshot, sizes)}
        return Checkpoint(self.id, snapshot, weights, commit)

    def _fetch_gguf_headers(self, first_file: str, files: Mapping[str, RepoFile], commit: str) -> Checkpoint:
        logger.info("Choosing {} of {}", first_file, self.id)
        check_is_not_piece(first_file)
        snapshot = self._folder / "snapshots" / commit

        def read_header(path: Path) -> GgufHeader:
            name = path.relative_to(snapshot).as_posix()
            if name not in files:
                raise missing_file_error(name, f"{name} is missing from {self.id}")
            if cached := self._find_cached(files[name], snapshot):
                return read_local_header(cached)
            return parse_header(f"{name} of {self.id}", files[name].size, partial(self._fetch_range, name, commit))

        gguf = read_gguf(snapshot / first_file, read_header)
        sizes = {name: file.size for name, file in files.items()}
        return Checkpoint.of_gguf(self.model_name, snapshot, gguf, sizes, commit)

    def _fetch_range(self, name: str, commit: str, offset: int, count: int) -> bytes:
        with self._api() as api:
            url = hf_hub_url(self.id, name, revision=commit, endpoint=api.endpoint)
            return retrying(is_transient)(fetch_range, url, api.token, offset, count)

    def fetch(self, name: str, commit: str, *, show_progress: bool = False) -> Path:
        """Downloads one file, unless it is cached, and returns its path.

        `snapshot_download` is not used, because it transfers on worker threads, which a signal does not interrupt. On
        the main thread, a signal stops the transfer at once and the library removes the partial file.
        """
        progress = None if show_progress and sys.stdout.isatty() else LoggedProgress
        with self._api() as api:

            def download() -> str:
                return api.hf_hub_download(self.id, name, revision=commit, cache_dir=self.cache, tqdm_class=progress)

            return Path(retrying(is_server_error)(download))

    def fetch_header(self, name: str, commit: str) -> Mapping[str, TensorInfo]:
        """Returns the header of a safetensors file, without downloading its tensors."""
        retry = retrying(is_transient)
        with self._api() as api:
            try:
                return retry(api.parse_safetensors_file_metadata, self.id, name, revision=commit).tensors
            except errors.SafetensorsParsingError as error:
                raise StartupError(f"{name} of {self.id} is damaged: {error}") from None

    def update_ref(self, commit: str) -> None:
        """Records in the cache that the revision means `commit`, for later starts without the Hub.

        huggingface_hub writes a ref only as it asks the Hub for a branch's head. That is either before the weights
        arrive, or after the branch may have moved on.
        """
        if self.revision == commit:
            return
        ref = self._folder / "refs" / self.revision
        # Other servers may share the cache, so the ref is renamed into place. A process id would not make the
        # temporary name unique, since it is 1 in every container.
        temporary = ref.with_name(f"{ref.name}.{secrets.token_hex(8)}.tmp")
        with suppress(OSError):  # The cache may be read-only.
            ref.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(commit)
            temporary.replace(ref)

    def _find_cached(self, file: RepoFile, snapshot: Path) -> Path | None:
        """Returns the file's copy in the cache, if any. A new commit shares the blobs of its unchanged files.

        The library's dry run would make a request for each file, and a large model has hundreds.
        """
        blob = self._folder / "blobs" / (file.lfs.sha256 if file.lfs else file.blob_id)
        return next((path for path in (snapshot / file.path, blob) if path.exists()), None)

    @contextmanager
    def _api(self) -> Iterator[HfApi]:
        """Yields a Hub client, and turns its failures into a `HubError` that says what to do."""
        try:
            yield HfApi(token=_token())
        except errors.GatedRepoError:
            raise HubError(
                f"{self.id} is gated (accept its terms on the Hub, then set HF_TOKEN to a token of that account)"
            ) from None
        except errors.RevisionNotFoundError:
            raise HubError(f"{self.id} has no revision {self.revision!r} on the Hub") from None
        except errors.HfHubHTTPError as error:
            # The Hub does not let outsiders tell a private model from an absent one.
            if error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND):
                raise HubError(f"{self.id} was not found on the Hub (a private model needs a valid HF_TOKEN)") from None
            status = f"{error.response.status_code} {error.response.reason_phrase}"
            raise HubError(f"The Hub answered {status} for {self.id}") from None
        except (httpx2.HTTPError, errors.LocalEntryNotFoundError) as error:
            raise HubError(f"The Hub cannot be reached ({error.__cause__ or error})") from None
        except (OSError, ValueError, RuntimeError, errors.XetDownloadError) as error:
            # The disk is full or read-only, a proxy sent a page in place of JSON, or the Xet transfer library failed.
            raise HubError(f"{self.id} cannot be downloaded ({error})") from None


@dataclass(frozen=True)
class Download:
    """A download whose metadata has arrived, and whose weights are still to be fetched."""

    repository: Repository
    commit: str
    checkpoint: Checkpoint
    # The paths of the model's files in the commit.
    files: Collection[str]
    # The size in bytes of each weights file that is not in the cache.
    missing_weights: Mapping[str, int]
    # The files of the commit's other GGUF models that are in the cache, perhaps from an earlier commit.
    other_cached_files: Collection[str]

    @property
    def missing_bytes(self) -> int:
        return sum(self.missing_weights.values())

    def fetch_companions(self) -> None:
        """Fetches the files that `quantize` copies, such as the licence. Serving needs only some of them."""
        for name in filter(is_companion, self.files):
            self.repository.fetch(name, self.commit)

    def finish(self) -> None:
        """Fetches the weights."""
        sizes = self.checkpoint.weights
        if self.missing_weights:
            logger.info("Downloading {} to {}", decimal(self.missing_bytes), self.repository.cache)
        for number, (name, size) in enumerate(sizes.items(), start=1):
            if name in self.missing_weights:
                logger.info("Downloading file {} of {}: {}, {}", number, len(sizes), name, decimal(size))
            # A file that an earlier commit brought is only linked into this commit's snapshot.
            self.repository.fetch(name, self.commit, show_progress=True)
        # These are only linked too. An offline start sees just the ref's snapshot, and would lose the other tags.
        for name in self.other_cached_files:
            with suppress(HubError):
                self.repository.fetch(name, self.commit)
        # This comes last, so that an update which fails half way leaves the earlier commit in use.
        self.repository.update_ref(self.commit)
        logger.info("Commit {} is in the cache at {}", self.commit, self.repository.cache)


def _find_snapshot(repo_id: str, revision: str, cache: Path) -> Path | None:
    """Returns the cache's folder for a revision, which is named for its commit."""
    # `snapshot_download` can resolve a revision too, but not from a hand-written ref that ends in a line break.
    try:
        resolved = HfApi().resolve_revision(repo_id, revision=revision, cache_dir=cache, local_files_only=True)
    except (errors.RevisionResolutionError, OSError):
        # A cache that was built by hand may have no refs, and a folder named for the revision.
        resolved = ResolvedRevision(resolved=revision)
    if not resolved.resolved:
        return None
    try:
        # Ignoring every file turns off the library's check for completeness, which expects all of the repository.
        path = snapshot_download(
            repo_id, revision=resolved, cache_dir=cache, local_files_only=True, ignore_patterns="*"
        )
    except errors.LocalEntryNotFoundError:
        return None
    return Path(path) if os.access(path, os.R_OK) else None


def _token() -> str | Literal[False]:
    """Returns the Hub token. False means that there is none, and stops the library from looking again."""
    # HF_API_TOKEN is TGI's own, and wins there too. The library knows the other two variables and `hf auth login`.
    try:
        token = os.environ.get("HF_API_TOKEN", "").strip() or get_token()
    except PermissionError:
        # The home folder belongs to another user.
        return False
    if token and not (token.isascii() and token.isprintable()):
        # The HTTP client would refuse this token too, but its error would quote it.
        raise HubError("The Hub token holds characters that no token has")
    return token or False
