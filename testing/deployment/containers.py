"""Runs an image as a container runtime would: as process 1, as a given user, on a read-only root."""

import contextlib

import psutil

from deployment.programs import daemon


@contextlib.contextmanager
def container(image, host, command, *, env, mounts, user=0, port=None):
    """Starts `command` in the image, on the network of `host`, and stops it when the block ends."""
    sandbox = ["--unshare-pid", "--as-pid-1", *image.bwrap_arguments(mounts)]
    unprivileged = [f"--reuid={user}", f"--regid={user}", "--clear-groups", "--bounding-set=-all", "--no-new-privs"]
    arguments = [*sandbox, "--remount-ro", "/", *(["setpriv", *unprivileged] if user else []), *command]
    with contextlib.ExitStack() as stack:
        with host.entered():
            # A container runtime sets HOME to / for a user that the image does not know.
            home = {"HOME": "/"} if user else {}
            server = stack.enter_context(daemon("bwrap", *arguments, env=image.env | home | env))
        server.address, server.port = host.address, port
        yield server


def process_one(server):
    """Returns the container's PID 1, to which a runtime sends its signals."""
    [first] = psutil.Process(server.process.pid).children()
    return first
