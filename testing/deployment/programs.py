"""The programs that the deployment tests need. They run as root, on Linux."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from serving import TIMEOUT, Server

ROOT = Path(__file__).parents[2]


def program(name):
    """A missing one fails the test, which would prove nothing by being skipped."""
    found = shutil.which(name, path=os.pathsep.join([str(ROOT / "target/deploy-tools/bin"), os.environ["PATH"]]))
    assert found, f"{name} is not installed: docs/deploy.md lists what `make test-deploy` needs"
    return found


def run(name, *arguments, timeout=TIMEOUT, **options):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def daemon(name, *arguments, port=None, env=None):
    """If it has a `port`, it is listening there."""
    with tempfile.TemporaryDirectory() as scratch:
        server = Server([program(name), *arguments], env, port, Path(scratch), cwd=scratch)
        try:
            if port:
                server.wait_until_ready()
            yield server
        finally:
            server.stop()
            print(f"{name}:", *server.log.splitlines()[-40:], sep="\n")
