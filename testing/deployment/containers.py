"""Runs an image as a container runtime would: as process 1, as a given user, on a read-only root."""

import contextlib

import psutil

from deployment.programs import daemon


@contextlib.contextmanager
def container(image, host, command, *, env, mounts, user=0, port=None):
    sandbox = ["--unshare-pid", "--as-pid-1", *image.sandbox(mounts)]
    unprivileged = [f"--reuid={user}", f"--regid={user}", "--clear-groups", "--bounding-set=-all", "--no-new-privs"]
    arguments = [*sandbox, "--remount-ro", "/", *(["setpriv", *unprivileged] if user else []), *command]
    with contextlib.ExitStack() as stack:
        with host.entered():
            # As a runtime does for a user that the image does not know.
            home = {"HOME": "/"} if user else {}
            server = stack.enter_context(daemon("bwrap", *arguments, env=image.env | home | env))
        server.address, server.port = host.address, port
        yield server


def process_one(server):
    [first] = psutil.Process(server.process.pid).children()
    return first
