"""Finds and runs the external programs of the deployment tests, which need root on Linux."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from serving import TIMEOUT, Server

ROOT = Path(__file__).parents[2]


def program(name):
    """Returns a program's path. A missing program fails the test, because a skip would hide that nothing ran."""
    found = shutil.which(name, path=os.pathsep.join([str(ROOT / "target/deploy-tools/bin"), os.environ["PATH"]]))
    assert found, f"{name} is not installed: CONTRIBUTING.md lists what each test tier needs"
    return found


def run(name, *arguments, timeout=TIMEOUT, **options):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def daemon(name, *arguments, port=None, env=None):
    """Runs a program in the background. Given a `port`, it first waits until the program listens there."""
    with tempfile.TemporaryDirectory() as scratch:
        server = Server([program(name), *arguments], env, port, Path(scratch), cwd=scratch)
        try:
            if port:
                server.wait_until_ready()
            yield server
        finally:
            server.stop()
            print(f"{name}:", *server.log.splitlines()[-40:], sep="\n")
