"""As much of the Hugging Face Hub as a download needs, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTES = {
    "info": re.compile(r"/api/models/(?P<repo>.+)/revision/(?P<revision>[^/]+)"),
    "tree": re.compile(r"/api/models/(?P<repo>.+)/tree/(?P<revision>[^/]+)"),
    "file": re.compile(r"/(?P<repo>.+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)"),
}


@contextlib.contextmanager
def fake_hub():
    with FakeHub(("127.0.0.1", 0), Handler) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


def write_cache(cache, repo, files):
    """The standard layout, as people build it by hand: no blobs, and a line end in the ref."""
    commit = "1" * 40
    storage = cache / f"models--{repo.replace('/', '--')}"
    (storage / "refs").mkdir(parents=True)
    (storage / "refs/main").write_text(f"{commit}\n")
    (storage / "snapshots" / commit).mkdir(parents=True)
    for name, content in files.items():
        (storage / "snapshots" / commit / name).write_bytes(content)


class FakeHub(ThreadingHTTPServer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        # What tests may set.
        self.gate_token = None
        self.outage_status = None
        self.listed_sizes = {}
        self.stalled_file = None
        # What tests may read.
        self.requests = []
        self.downloads = []
        self.closing = threading.Event()

    def publish(self, repo, files, revision="main"):
        """Returns the commit that holds `files`, a dict of names and bytes."""
        commit = digest(repr(sorted((name, digest(content)) for name, content in files.items())).encode())
        self.repos.setdefault(repo, {}).update({revision: (commit, files), commit: (commit, files)})
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.outage_status:
            return self.reply(hub.outage_status)
        for route, pattern in ROUTES.items():
            if match := pattern.fullmatch(urlsplit(self.path).path):
                return self.answer(route, **{key: unquote(value) for key, value in match.groupdict().items()})
        return self.reply(404)

    do_HEAD = do_GET

    def answer(self, route, repo, revision, name=None):
        hub = self.server
        if repo not in hub.repos:
            # As the real one does, so as not to reveal private repositories.
            return self.reply(401)
        if revision not in hub.repos[repo]:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.repos[repo][revision]
        if route == "info":
            return self.reply(200, body=json.dumps({"id": repo, "sha": commit}).encode())
        if route == "tree":
            listing = [
                {"type": "file", "path": name, "oid": digest(content), "size": hub.listed_sizes.get(name, len(content))}
                for name, content in files.items()
                if "/" not in name
            ]
            return self.reply(200, body=json.dumps(listing).encode())
        if hub.gate_token and self.headers["Authorization"] != f"Bearer {hub.gate_token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(files[name])}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.reply(206, headers, files[name][int(part[1]) : int(part[2]) + 1])
        if self.command == "GET":
            hub.downloads.append(name)
        return self.reply(200, headers, files[name], stall=name == hub.stalled_file)

    def reply(self, status, headers=None, body=b"", stall=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and stall:
            self.wfile.write(body[: len(body) // 2])
            self.server.closing.wait()
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()
