"""The error that users are meant to read."""


class StartupError(Exception):
    """Why the server cannot start. The commands print the message, with no traceback."""
