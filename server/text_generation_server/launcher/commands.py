"""The command lines of the router and the shards. Secrets go in variables, since anyone can read a command line."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from text_generation_server.checkpoint.files import TOKENIZER_FILE, Checkpoint
from text_generation_server.launcher.args.declare import flag_name, flag_specs
from text_generation_server.launcher.args.flags import Flags
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.system.errors import StartupError

_ROUTER = "text-generation-router"
# By default, glibc keeps each thread's peak in an arena of its own, and keeps freed bodies and grammars in its heap.
# The router's memory then grows to the sum of those peaks, which is far above what admission lets it use at once.
_ROUTER_MALLOC_DEFAULTS = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(2**20)}


def shard_command(
    settings: Settings,
    checkpoint: Checkpoint,
    uds_path: Path,
    tcp_address: str | None,
    checkpoint_digest: str | None = None,
) -> list[str]:
    arguments = _as_arguments(
        uds_path=uds_path,
        tcp_address=tcp_address,
        tokenizer_folder=checkpoint.converted_folder,
        checkpoint_digest=checkpoint_digest,
        json_output=settings.json_output,
        config=settings.shard_config.to_json(),
    )
    # -P keeps the working directory off sys.path: it may be a model folder, whose code must never run.
    return [sys.executable, "-P", "-m", "text_generation_server", "serve", str(checkpoint.path), *arguments]


def router_command(settings: Settings, checkpoint: Checkpoint, shard_addresses: Sequence[str]) -> list[str]:
    """Returns the router's command line. `shard_addresses` is in the order of the ranks."""
    forwarded = {name: getattr(settings, name) for name, spec in flag_specs(Flags).items() if spec.to_router}
    # Only the values that the launcher works out are named here.
    arguments = _as_arguments(
        # A path may have bytes that are not UTF-8, and the name in the API may not.
        model_id=checkpoint.name.encode(errors="replace").decode(),
        model_path=checkpoint.metadata_folder,
        model_sha=checkpoint.commit,
        served_model_name=settings.served_model_name or None,
        hostname=settings.bind_address,
        allowed_host=settings.allowed_hosts,
        cors_allow_origin=settings.cors_origins,
        max_input_tokens=settings.max_prompt_tokens,
        no_prefix_caching=not settings.caches_prefixes,
        **forwarded,
        shard_address=list(shard_addresses),
    )
    return [_find_router(), *arguments]


def router_env(settings: Settings) -> dict[str, str]:
    """Returns the variables that the router gets on top of the launcher's own."""
    env = {name: os.environ.get(name, default) for name, default in _ROUTER_MALLOC_DEFAULTS.items()}
    if settings.trimmed_api_key:
        env["API_KEY"] = settings.trimmed_api_key
    return env


def tokenizer_check_command(settings: Settings, checkpoint: Checkpoint) -> list[str]:
    """Returns a command that only loads the tokenizer, the chat template, the API keys and the certificate."""
    forwarded = {name: getattr(settings, name) for name, spec in flag_specs(Flags).items() if spec.to_router_check}
    # The router converts a tiktoken.model. A GGUF model's tokenizer has been written already.
    folder = None if checkpoint.gguf else checkpoint.converted_folder
    arguments = _as_arguments(
        check=True,
        model_path=checkpoint.metadata_folder,
        save_tokenizer=folder / TOKENIZER_FILE if folder else None,
        **forwarded,
    )
    return [_find_router(), *arguments]


def _as_arguments(**values: object) -> list[str]:
    """Spells values as flags. None and False give no flag, True gives a switch, and a list repeats its flag."""
    arguments = []
    for name, value in values.items():
        if value is None or value is False:
            continue
        if value is True:
            arguments.append(flag_name(name))
            continue
        items = value if isinstance(value, list) else [value]
        # With "=", a value that starts with a dash is not taken for a flag.
        arguments += [f"{flag_name(name)}={item}" for item in items]
    return arguments


def _find_router() -> str:
    """Returns the router that was installed with this launcher. PATH comes last: it may lack ours, or hold TGI's."""
    for search_path in (Path(sys.argv[0]).resolve().parent, sysconfig.get_path("scripts"), os.environ.get("PATH")):
        if router := shutil.which(_ROUTER, path=search_path):
            return router
    raise StartupError(f"{_ROUTER} is not installed: install the benthic package again")
