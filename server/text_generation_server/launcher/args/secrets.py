"""Keeps secrets off the launcher's command line, which any user can read, and out of its children's environment."""

import os
import sys
from collections.abc import Sequence

# This repeats the flags that are declared with `secret=True`, so that hiding them need not wait for typer's import.
SECRET_FLAGS = {"--api-key": "API_KEY", "--master-secret": "MASTER_SECRET", "--ngrok-authtoken": "NGROK_AUTHTOKEN"}


def hide_from_command_line() -> None:
    """If a flag holds a secret, executes the program again in this process, with the secret in that flag's variable."""
    script, *given_arguments = sys.argv
    arguments, variables = split_secrets(given_arguments)
    if not variables:
        return
    environment = os.environ | variables
    interpreter_and_script = sys.orig_argv[: -len(given_arguments)]
    # A script that is executed directly gives the process its name, by which `pkill` finds it.
    if interpreter_and_script[1:] == [script] and os.access(script, os.X_OK):
        os.execve(script, [script, *arguments], environment)
    os.execve(sys.executable, [*interpreter_and_script, *arguments], environment)


def split_secrets(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the arguments that are not secret, and the secrets by the names of their variables."""
    public_arguments = []
    variables = {}
    words = iter(arguments)
    for word in words:
        name, equals_sign, attached_value = word.partition("=")
        if variable := SECRET_FLAGS.get(name.replace("_", "-")):
            # A missing value becomes an empty one, which is refused.
            variables[variable] = attached_value if equals_sign else next(words, "")
        else:
            public_arguments.append(word)
    return public_arguments, variables


def drop_secret_variables() -> None:
    """Unsets the secrets' variables, once the flags are parsed. A child that needs a secret is given it explicitly."""
    for name in SECRET_FLAGS.values():
        os.environ.pop(name, None)
