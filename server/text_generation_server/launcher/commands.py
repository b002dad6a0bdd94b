"""The command lines of the router and the shards. Secrets go in variables, since anyone can read a command line."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher.args.declare import flag_name
from text_generation_server.launcher.args.flags import Hardware, Requests
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.variables import prefix_caching
from text_generation_server.system.errors import StartupError

_ROUTER = "text-generation-router"
# Left alone, glibc keeps each thread's peak in an arena of its own, and keeps freed bodies and grammars in its heap.
# The router's memory then grows to the sum of those peaks, which is far above what admission lets it use at once.
_ROUTER_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(2**20)}


def shard_command(settings: Settings, checkpoint: Checkpoint, socket: Path, tcp_address: str | None) -> list[str]:
    flags = _flags(
        uds_path=socket,
        tcp_address=tcp_address,
        expert_parallel=settings.expert_parallel,
        quantize=settings.quantize,
        speculate=settings.speculate,
        **_section(settings, Hardware),
        max_total_tokens=settings.max_total_tokens,
        max_batch_prefill_tokens=settings.max_batch_prefill_tokens,
        max_batch_total_tokens=settings.max_batch_total_tokens,
        max_concurrent_requests=settings.max_concurrent_requests,
        json_output=settings.json_output,
    )
    # -P keeps the working directory off sys.path: it may be a model folder, whose code must never run.
    return [sys.executable, "-P", "-m", "text_generation_server", "serve", str(checkpoint.folder), *flags]


def router_command(settings: Settings, checkpoint: Checkpoint, shards: Sequence[str]) -> list[str]:
    """`shards` has each rank's address."""
    flags = _flags(
        model_id=checkpoint.name,
        model_path=checkpoint.folder,
        model_sha=checkpoint.commit,
        served_model_name=settings.served_model_name or None,
        tokenizer_config_path=settings.tokenizer_config_path,
        hostname=settings.host,
        port=settings.port,
        max_input_tokens=settings.longest_prompt,
        max_total_tokens=settings.max_total_tokens,
        max_batch_size=settings.max_batch_size,
        max_batch_prefill_tokens=settings.max_batch_prefill_tokens,
        max_concurrent_requests=settings.max_concurrent_requests,
        speculate=settings.speculate,
        no_prefix_caching=not prefix_caching(),
        **_section(settings, Requests),
        **_credential_files(settings),
        allowed_host=settings.allowed_hosts,
        cors_allow_origin=settings.origins,
        json_output=settings.json_output,
        otlp_endpoint=settings.otlp_endpoint,
        otlp_service_name=settings.otlp_service_name,
        graceful_termination_timeout=settings.graceful_termination_timeout,
        step_timeout=settings.step_timeout,
        shard_address=list(shards),
    )
    return [_router(), *flags]


def router_variables(settings: Settings) -> dict[str, str]:
    malloc = {name: os.environ.get(name, value) for name, value in _ROUTER_MALLOC.items()}
    return malloc | ({"API_KEY": settings.key} if settings.key else {})


def tokenizer_check_command(settings: Settings, checkpoint: Checkpoint) -> list[str]:
    flags = _flags(
        model_path=checkpoint.folder,
        tokenizer_config_path=settings.tokenizer_config_path,
        override_generation_config=settings.override_generation_config,
        **_credential_files(settings),
    )
    return [_router(), "--check", *flags]


def _credential_files(settings: Settings) -> dict[str, object]:
    return {"api_key_file": settings.api_key_file, "tls_cert": settings.tls_cert, "tls_key": settings.tls_key}


def _section(settings: Settings, section: type) -> dict[str, object]:
    return {field.name: getattr(settings, field.name) for field in fields(section)}


def _flags(**values: object) -> list[str]:
    """None and False give no flag, True a switch, and a list a flag for each of its items."""
    return [
        # Joined by "=", so that a value which starts with a dash is not taken for a flag.
        flag_name(name) + ("" if item is True else f"={item}")
        for name, value in values.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None and item is not False
    ]


def _router() -> str:
    """The router that was installed with this launcher. PATH comes last: it may lack ours, or hold TGI's."""
    for folder in (Path(sys.argv[0]).resolve().parent, sysconfig.get_path("scripts"), None):
        if router := shutil.which(_ROUTER, path=folder):
            return router
    raise StartupError(f"{_ROUTER} is not installed: install the benthic package again")
