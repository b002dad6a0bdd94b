"""A Dockerfile interpreter that needs no Docker engine. Each stage is a folder, which bubblewrap mounts as the root.

This machine's Debian, Python and Rust stand in for the base images, so `apt-get` is only simulated.
"""

import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path, PurePath
from string import Template

from deployment.programs import ROOT, run

_BUILD_TIMEOUT = 1200
_SYSTEM_DIRS = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr", "/sys/bus", "/sys/devices", sys.base_prefix)
# The build inherits these variables, which tell it how to reach the package registries.
_REGISTRY_SETTINGS = re.compile(r"(PIP|UV|SSL|CARGO_HTTP|CARGO_NET)_.*|.*_(CA_BUNDLE|proxy|PROXY)")


@dataclass(frozen=True)
class Image:
    """A built stage: its root folder, and the settings that Docker keeps in an image's config."""

    root: Path
    env: dict
    workdir: str = "/"
    entrypoint: list = field(default_factory=list)
    port: int | None = None
    # These folders of the test machine are mounted read-only at their own paths, in place of the base image.
    host_dirs: tuple = _SYSTEM_DIRS

    def bwrap_arguments(self, mounts=None):
        """`mounts` maps each path inside the image to (source file or folder, is writable)."""
        host_mounts = {folder: (folder, False) for folder in self.host_dirs if Path(folder).exists()}
        arguments = ["--bind", self.root, "/", "--dev", "/dev", "--proc", "/proc"]
        # Sorting mounts outer paths first, so that a checkout in /tmp is not hidden by the volume there.
        for path, (source, writable) in sorted((host_mounts | (mounts or {})).items()):
            # If bubblewrap created a mount's parent folders by itself, only root could enter them.
            for parent in reversed(PurePath(path).parents[:-1]):
                arguments += ["--dir", parent]
            arguments += ["--bind" if writable else "--ro-bind", source, path]
        return [*arguments, "--chdir", self.workdir]

    def path(self, inside):
        """Translates a path inside the image to its place on the test machine."""
        return self.root / PurePath(self.workdir, inside).relative_to("/")


def build(target, folder):
    """Runs every step of a Dockerfile target, and keeps the stages under `folder`."""
    return _Builder(folder, execute=True).stage(target)


def from_checkout(target, folder):
    """Makes an image at once, from the target's settings and entry point and this checkout's own installation."""
    image = _Builder(folder, execute=False).stage(target)
    installation = {sys.prefix, *(path for path in sys.path if Path(path).is_absolute()), str(ROOT)}
    env = image.env | {"PATH": f"{sysconfig.get_path('scripts')}:{image.env['PATH']}"}
    return replace(image, env=env, host_dirs=(*_SYSTEM_DIRS, *sorted(installation)))


class _Builder:
    """Builds stages on demand, with a method for each instruction. Unless `execute` is set, RUN steps are skipped."""

    def __init__(self, folder, execute):
        self._folder = folder
        self._execute = execute
        self._built = {}
        self._stages = {}
        for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
            if match := re.fullmatch(r"FROM (\S+) AS (\S+)", line):
                steps = []
                base, name = match.groups()
                self._stages[name] = base, steps
            elif line and not line.startswith("#"):
                steps.append(line.split(maxsplit=1))

    def stage(self, name):
        if name not in self._built:
            base, steps = self._stages[name]
            root = self._folder / name
            (root / "tmp").mkdir(parents=True)
            image = Image(root, {"PATH": f"{sys.base_prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"})
            if base in self._stages:
                image = replace(self.stage(base), root=root)
                _link_tree(self.stage(base).root, root)
            for instruction, rest in steps:
                # An instruction with no method raises, so that the test cannot silently skip it.
                image = getattr(self, f"_{instruction.lower()}")(image, rest) or image
            self._built[name] = image
        return self._built[name]

    def _env(self, image, rest):
        pairs = dict(word.split("=", 1) for word in shlex.split(Template(rest).substitute(image.env)))
        return replace(image, env=image.env | pairs)

    def _workdir(self, image, rest):
        image.path(rest).mkdir(parents=True, exist_ok=True)
        return replace(image, workdir=rest)

    def _expose(self, image, rest):
        return replace(image, port=int(rest))

    def _entrypoint(self, image, rest):
        return replace(image, entrypoint=json.loads(rest))

    def _copy(self, image, rest):
        *sources, destination = rest.split()
        if sources[0].startswith("--from="):
            stage = sources.pop(0).removeprefix("--from=")
            if self._execute and stage != "rust":
                _link_tree(self.stage(stage).path(*sources), image.path(destination))
            return
        for source in sources:
            files = [file for file in _context() if file.is_relative_to(source)]
            assert files, f"{source} is not in the build's context"
            for file in files:
                into_folder = destination.endswith("/") and file == PurePath(source)
                copy = image.path(destination) / (file.name if into_folder else file.relative_to(source))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / file, copy)

    def _run(self, image, rest):
        if not self._execute:
            return
        if packages := re.match(r"apt-get update && apt-get install ([^&]+)", rest):
            run("apt-get", "install", "--simulate", *packages[1].split())
            return
        caches = re.findall(r"--mount=type=cache,target=(\S+)", rest)
        env = {name: value for name, value in os.environ.items() if _REGISTRY_SETTINGS.fullmatch(name)} | image.env
        mounts = {}
        if "CARGO_HOME" in env:
            # Cargo would compile every dependency again if its folders moved, or if the cache mount were empty.
            for name, default in (("CARGO_HOME", ".cargo"), ("RUSTUP_HOME", ".rustup")):
                folder = os.environ.get(name) or str(Path.home() / default)
                env[name] = folder
                if Path(folder).exists():
                    mounts[folder] = (folder, True)
            env["PATH"] += f":{env['CARGO_HOME']}/bin"
            [target] = [image.path(cache) for cache in caches if cache.endswith("/target")]
            shutil.copytree(ROOT / "target/release", target / "release", symlinks=True)
        command = re.sub(r"--mount=\S+", "", rest)
        run("bwrap", *image.bwrap_arguments(mounts), "sh", "-c", command, env=env, timeout=_BUILD_TIMEOUT)


def _link_tree(source, destination):
    destination.mkdir(parents=True, exist_ok=True)
    run("cp", "--archive", "--link", "--remove-destination", f"{source}/.", destination)


def _context():
    """Lists the build context: the files of a clean clone that .dockerignore lets through."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]

    def is_sent(file):
        matching = [pattern for pattern in patterns if _covers(pattern.removeprefix("!"), file)]
        return not matching or matching[-1].startswith("!")

    return [PurePath(name) for name in listed if (ROOT / name).is_file() and is_sent(PurePath(name))]


def _covers(pattern, file):
    """True if a .dockerignore pattern matches the file or one of its parent folders."""
    if pattern.startswith("**/"):
        return any(fnmatch(part, pattern.removeprefix("**/")) for part in file.parts)
    parts = pattern.split("/")
    return len(parts) <= len(file.parts) and all(map(fnmatch, file.parts, parts))
