"""Compatibility with TGI: the flags, values and variables that exist only because a TGI deployment may set them."""

import os
from dataclasses import dataclass

import typer
from loguru import logger

from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.launcher.args.declare import Section, flag_name, given_in
from text_generation_server.launcher.args.parsers import parse_fraction
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.system.errors import StartupError

DEFAULT_MASTER_PORT = 29500
WIGGLE_ROOM_VARIABLE = "TGI_WIGGLE_ROOM"

_UNSUPPORTED_QUANTIZERS = ("bitsandbytes", "bitsandbytes-fp4", "bitsandbytes-nf4")

# Each of these is a flag's help, and also the reason that its warning or refusal gives.
_ALWAYS_CHUNKED = "Prompts always run in chunks, beside decoding."
_NO_WATERMARK = "Requests for a watermark are refused."
_NO_TUNNEL = "There is no built-in tunnel."
_NO_ROPE_OVERRIDE = "A model runs with the rope scaling in its config.json: add it there, as `rope_scaling`."
_USE_BACKEND = "--backend chooses the kernels."

_IGNORED_VARIABLES = {
    "PREFILL_CHUNKING": _ALWAYS_CHUNKED,
    "ATTENTION": _USE_BACKEND,
    "USE_FLASH_ATTENTION": _USE_BACKEND,
    "EXLLAMA_VERSION": _USE_BACKEND,
    "DISABLE_EXLLAMA": _USE_BACKEND,
}

_IGNORED = Section("TGI's options that have no effect")
_REFUSED = Section("TGI's options that are refused")


@dataclass(frozen=True, kw_only=True)
class TgiFlags:
    """The flags of TGI's launcher that Benthic ignores or refuses."""

    trust_remote_code: bool = _IGNORED.flag(False, "A model's own code is never needed or run.")
    waiting_served_ratio: str | None = _IGNORED.flag(None, _ALWAYS_CHUNKED)
    max_waiting_tokens: str | None = _IGNORED.flag(None, _ALWAYS_CHUNKED)
    prometheus_port: str | None = _IGNORED.flag(None, "Metrics are at /metrics on the HTTP port.")
    disable_custom_kernels: bool = _IGNORED.flag(False, _USE_BACKEND)
    watermark_gamma: str | None = _IGNORED.flag(None, _NO_WATERMARK)
    watermark_delta: str | None = _IGNORED.flag(None, _NO_WATERMARK)
    ngrok_authtoken: str | None = _IGNORED.flag(None, _NO_TUNNEL, secret=True)
    ngrok_edge: str | None = _IGNORED.flag(None, _NO_TUNNEL)
    usage_stats: str | None = _IGNORED.flag(None, "No usage statistics are ever sent.")

    # A server that ignored these would give another model's answers, or be out of its clients' reach.
    lora_adapters: str | None = _REFUSED.flag(None, "Merge an adapter into its model's weights, and serve those.")
    rope_scaling: str | None = _REFUSED.flag(None, _NO_ROPE_OVERRIDE)
    rope_factor: str | None = _REFUSED.flag(None, _NO_ROPE_OVERRIDE)
    ngrok: bool = _REFUSED.flag(False, _NO_TUNNEL)

    def refuse_unsupported(self) -> None:
        if given := self._given_in(_REFUSED):
            raise StartupError(" ".join(f"{name} is not supported. {reason}" for name, reason in given.items()))

    def warn_about_ignored(self) -> None:
        variables = {name: reason for name, reason in _IGNORED_VARIABLES.items() if os.environ.get(name)}
        for name, reason in (self._given_in(_IGNORED) | variables).items():
            logger.warning("{} has no effect. {}", name, reason)

    def _given_in(self, section: Section) -> dict[str, str]:
        """Maps "--flag (VARIABLE)" to its help, for each flag that was given. It omits values, which may be tokens."""
        return {f"{flag_name(name)} ({name.upper()})": help for name, help in given_in(self, section).items()}


def parse_quantize(value: str) -> Quantize:
    """Accepts TGI's `eetq` for int8, and tells a TGI quantiser that Benthic lacks from a typing error."""
    if value == "eetq":
        return Quantize.INT8
    try:
        return Quantize(value)
    except ValueError:
        problem = "is not built into this version" if value in _UNSUPPORTED_QUANTIZERS else "is unknown"
        raise typer.BadParameter(f"{value!r} {problem}. Supported: {', '.join(Quantize)}.") from None


def is_prefix_caching_enabled() -> bool:
    """Reads PREFIX_CACHING as TGI does: any value but 1 or true turns prefix caching off."""
    return os.environ.get("PREFIX_CACHING", "").strip().lower() in ("", "1", "true")


def read_wiggle_room() -> float:
    """Returns TGI_WIGGLE_ROOM, the factor by which the shards scale --cuda-memory-fraction."""
    text = os.environ.get(WIGGLE_ROOM_VARIABLE)
    if not text:
        return ShardConfig.wiggle_room
    try:
        return parse_fraction(text)
    except (ValueError, typer.BadParameter):
        raise StartupError(f"{WIGGLE_ROOM_VARIABLE} must be above 0 and at most 1, not {text!r}") from None


def check_download_options(*, extension: str, merge_lora: bool, auto_convert: bool, trust_remote_code: bool) -> None:
    """Refuses or warns about the options of TGI's `download-weights`, which its init containers pass."""
    if extension != ".safetensors" or merge_lora:
        raise StartupError(
            "--extension and --merge-lora are not supported. Only .safetensors and GGUF weights are read, and "
            "owner/repo:TAG chooses a GGUF model"
        )
    if auto_convert:
        logger.warning("--auto-convert has no effect")
    if trust_remote_code:
        logger.warning("--trust-remote-code has no effect")
