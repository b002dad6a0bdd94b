"""Keeps secrets off the launcher's command line, which any user can read, and out of its children's environment."""

import os
import sys
from collections.abc import Sequence

# Written out, so that hiding them does not wait for the command line's parser to be imported.
SECRET_FLAGS = {"--api-key": "API_KEY", "--master-secret": "MASTER_SECRET", "--ngrok-authtoken": "NGROK_AUTHTOKEN"}


def hide_from_command_line() -> None:
    """If a flag holds a secret, restarts the program in this process, with the secret in that flag's variable."""
    arguments, variables = split_secrets(sys.argv[1:])
    if not variables:
        return
    interpreter_and_script = sys.orig_argv[: -len(sys.argv[1:])]
    # A script that is run directly gives the process its name, by which `pkill` finds it.
    if interpreter_and_script[1:] == sys.argv[:1] and os.access(sys.argv[0], os.X_OK):
        os.execve(sys.argv[0], [sys.argv[0], *arguments], os.environ | variables)
    os.execve(sys.executable, [*interpreter_and_script, *arguments], os.environ | variables)


def split_secrets(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The other arguments, and the secrets by their variables' names."""
    others, variables, words = [], {}, iter(arguments)
    for word in words:
        name, equals, attached = word.partition("=")
        if name in SECRET_FLAGS:
            # A missing value becomes an empty one, which is refused.
            variables[SECRET_FLAGS[name]] = attached if equals else next(words, "")
        else:
            others.append(word)
    return others, variables


def drop_secret_variables() -> None:
    """Once they have been read. A child that needs one is handed it by name."""
    for name in SECRET_FLAGS.values():
        os.environ.pop(name, None)
