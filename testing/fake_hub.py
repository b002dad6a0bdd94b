"""A fake Hugging Face Hub on loopback, with only the routes that a download needs."""

import contextlib
import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

_ROUTES = {
    "info": re.compile(r"/api/models/(?P<repo>.+)/revision/(?P<revision>[^/]+)"),
    "tree": re.compile(r"/api/models/(?P<repo>.+)/tree/(?P<revision>[^/]+)"),
    "file": re.compile(r"/(?P<repo>.+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)"),
}
_SHUTDOWN_POLL_SECONDS = 0.01


class _Commit(NamedTuple):
    sha: str
    files: Mapping[str, bytes]


class FakeHub(ThreadingHTTPServer):
    """The fake Hub's server. Tests publish repositories on it, set faults, and read what was requested."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # Each repository's commits, by branch and by hash.
        self.repos: dict[str, dict[str, _Commit]] = {}
        self.closing = threading.Event()

        # If this is set, files are served only to requests with this token.
        self.gate_token: str | None = None
        # If this is set, every request gets this status.
        self.outage_status: int | None = None
        # Requests whose "METHOD /path" matches a pattern get its statuses in turn. None drops the connection.
        self.faults: dict[str, list[int | None]] = {}
        # The responses to those requests have these headers.
        self.fault_headers: dict[str, str] = {}
        # Listings give these sizes, by file name, in place of the true ones.
        self.listed_sizes: dict[str, int] = {}
        # The transfer of this file stops half way, until the server closes.
        self.stalled_file: str | None = None
        # Some mirrors answer a request for a range with the whole file.
        self.serves_ranges = True

        # The path of every request, and the name of every file whose whole content was requested.
        self.requests: list[str] = []
        self.downloads: list[str] = []

    def publish(self, repo: str, files: Mapping[str, bytes], revision: str = "main") -> str:
        """Points `revision` at a new commit of `files`, and returns the commit's hash."""
        hashes = sorted((name, _sha1(content)) for name, content in files.items())
        commit = _Commit(_sha1(repr(hashes).encode()), files)
        self.repos.setdefault(repo, {}).update({revision: commit, commit.sha: commit})
        return commit.sha


@contextlib.contextmanager
def fake_hub() -> Iterator[FakeHub]:
    """Runs a fake Hub on a thread for the length of the block."""
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[_SHUTDOWN_POLL_SECONDS]).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


def write_cache(cache: Path, repo: str, files: Mapping[str, bytes]) -> None:
    """Writes a model into a Hub cache as people do by hand: with no blobs, and with a line break in the ref."""
    commit = "1" * 40
    repo_folder = cache / f"models--{repo.replace('/', '--')}"
    (repo_folder / "refs").mkdir(parents=True)
    (repo_folder / "refs/main").write_text(f"{commit}\n")
    snapshot = repo_folder / "snapshots" / commit
    snapshot.mkdir(parents=True)
    for name, content in files.items():
        (snapshot / name).write_bytes(content)


class _Handler(BaseHTTPRequestHandler):
    server: FakeHub

    def do_GET(self) -> None:
        self.server.requests.append(self.path)
        if self.server.outage_status:
            return self._reply(self.server.outage_status)
        for request_pattern, statuses in self.server.faults.items():
            if statuses and re.search(request_pattern, f"{self.command} {self.path}"):
                status = statuses.pop(0)
                return self._reply(status, self.server.fault_headers) if status else None
        for route, pattern in _ROUTES.items():
            if match := pattern.fullmatch(urlsplit(self.path).path):
                return self._serve(route, **{key: unquote(value) for key, value in match.groupdict().items()})
        return self._reply(HTTPStatus.NOT_FOUND)

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass

    def _serve(self, route: str, repo: str, revision: str, name: str = "") -> None:
        if repo not in self.server.repos:
            # The real Hub answers 401 too, so as not to reveal which private repositories exist.
            return self._reply(HTTPStatus.UNAUTHORIZED)
        commit = self.server.repos[repo].get(revision)
        if commit is None:
            return self._reply(HTTPStatus.NOT_FOUND, {"X-Error-Code": "RevisionNotFound"})
        if route == "info":
            return self._reply(HTTPStatus.OK, body=json.dumps({"id": repo, "sha": commit.sha}).encode())
        if route == "tree":
            return self._serve_tree(commit)
        return self._serve_file(commit, name)

    def _serve_tree(self, commit: _Commit) -> None:
        query = parse_qs(urlsplit(self.path).query.lower())
        is_recursive = query.get("recursive") == ["true"]
        sizes = {name: len(content) for name, content in commit.files.items()} | self.server.listed_sizes
        listing = [
            {"type": "file", "path": name, "oid": _sha1(content), "size": sizes[name]}
            for name, content in commit.files.items()
            if is_recursive or "/" not in name
        ]
        self._reply(HTTPStatus.OK, body=json.dumps(listing).encode())

    def _serve_file(self, commit: _Commit, name: str) -> None:
        hub = self.server
        if hub.gate_token and self.headers["Authorization"] != f"Bearer {hub.gate_token}":
            return self._reply(HTTPStatus.UNAUTHORIZED, {"X-Error-Code": "GatedRepo"})
        content = commit.files[name]
        headers = {"X-Repo-Commit": commit.sha, "ETag": f'"{_sha1(content)}"'}
        byte_range = re.fullmatch(r"bytes=(?P<first>\d+)-(?P<last>\d+)", self.headers["Range"] or "")
        if byte_range and hub.serves_ranges:
            part = content[int(byte_range["first"]) : int(byte_range["last"]) + 1]
            return self._reply(HTTPStatus.PARTIAL_CONTENT, headers, part)
        if self.command == "GET":
            hub.downloads.append(name)
        return self._reply(HTTPStatus.OK, headers, content, stall=name == hub.stalled_file)

    def _reply(
        self, status: int, headers: Mapping[str, str] | None = None, body: bytes = b"", stall: bool = False
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for key, value in (headers or {}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if stall:
            self.wfile.write(body[: len(body) // 2])
            self.server.closing.wait()
        else:
            # A client that has all that it wants may hang up.
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)


def _sha1(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()
