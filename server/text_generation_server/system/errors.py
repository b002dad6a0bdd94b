"""The error type for failures that a user can mend."""


class StartupError(Exception):
    """An error whose message tells the user why a command cannot go on. The commands print it with no traceback."""


class CheckpointChangedError(StartupError):
    """A weights file was changed, cut or lost while it was in use. The message names the file."""
