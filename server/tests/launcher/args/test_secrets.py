"""Secrets are kept off the launcher's command line."""

from dataclasses import fields

from text_generation_server.launcher.args.declare import flag_name
from text_generation_server.launcher.args.flags import Flags
from text_generation_server.launcher.args.secrets import SECRET_FLAGS, split_secrets
from text_generation_server.launcher.args.tgi_compat import TgiFlags


def test_secrets_are_moved_from_the_command_line_to_variables():
    arguments = ["--api-key", "a=b", "--port", "80", "--master_secret=c", "--api-key-file", "keys"]
    others, variables = split_secrets(arguments)
    assert (others, variables) == (["--port", "80", "--api-key-file", "keys"], {"API_KEY": "a=b", "MASTER_SECRET": "c"})


def test_every_flag_that_is_declared_secret_is_hidden():
    declared = [field.name for field in (*fields(Flags), *fields(TgiFlags)) if not field.repr]
    assert {flag_name(name): name.upper() for name in declared} == SECRET_FLAGS
