"""The command lines of the router and the shards."""

import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from text_generation_server.checkpoint import Checkpoint
from text_generation_server.errors import StartupError
from text_generation_server.launcher.settings import Settings

_ROUTER = "text-generation-router"


def shard_command(settings: Settings, checkpoint: Checkpoint, socket: Path) -> list[str]:
    flags = _flags(
        uds_path=socket,
        quantize=settings.quantize,
        dtype=settings.dtype,
        backend=settings.backend,
        device=settings.device,
        max_total_tokens=settings.max_total_tokens,
        max_batch_prefill_tokens=settings.max_batch_prefill_tokens,
        max_batch_total_tokens=settings.max_batch_total_tokens,
        max_concurrent_requests=settings.max_concurrent_requests,
    )
    # -P keeps the working directory off sys.path: it may be a model folder, whose code must never run.
    return [sys.executable, "-P", "-m", "text_generation_server", "serve", str(checkpoint.folder), *flags]


def router_command(settings: Settings, checkpoint: Checkpoint, sockets: Sequence[Path]) -> list[str]:
    flags = _flags(
        model_id=checkpoint.name,
        model_path=checkpoint.folder,
        model_sha=checkpoint.commit,
        hostname=settings.host,
        port=settings.port,
        max_input_tokens=settings.max_input_tokens,
        max_total_tokens=settings.max_total_tokens,
        max_batch_prefill_tokens=settings.max_batch_prefill_tokens,
        max_concurrent_requests=settings.max_concurrent_requests,
        speculate=settings.speculate,
    )
    return [_router(), *flags, *(f"--shard-address=unix:{socket}" for socket in sockets)]


def tokenizer_check_command(checkpoint: Checkpoint) -> list[str]:
    return [_router(), "--check", *_flags(model_path=checkpoint.folder)]


def _flags(**values: object) -> list[str]:
    # Joined by "=", so that a value which starts with a dash is not taken for a flag.
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def _router() -> str:
    """The router that was installed with this launcher. PATH comes last: it may lack ours, or hold TGI's."""
    for folder in (Path(sys.argv[0]).resolve().parent, sysconfig.get_path("scripts"), None):
        if router := shutil.which(_ROUTER, path=folder):
            return router
    raise StartupError(f"{_ROUTER} is not installed: install the benthic package again")
