"""What a TGI deployment may set, and we have no use for."""

import os
from dataclasses import dataclass, fields

from loguru import logger

from text_generation_server.launcher.args.declare import flag, flag_name
from text_generation_server.system.errors import StartupError

_CHUNKED = "Prompts always run in chunks, beside decoding."
_NO_WATERMARK = "Requests for a watermark are refused."
_NO_TUNNEL = "There is no built-in tunnel."
_OWN_SCALING = "A model runs with the rope scaling in its config.json."
_KERNELS = "--backend chooses the kernels."

_IGNORED_VARIABLES = {
    "PREFILL_CHUNKING": _CHUNKED,
    **dict.fromkeys(("ATTENTION", "USE_FLASH_ATTENTION", "EXLLAMA_VERSION", "DISABLE_EXLLAMA"), _KERNELS),
}


@dataclass(frozen=True, kw_only=True)
class Ignored:
    """TGI's options that have no effect."""

    trust_remote_code: bool = flag(False, "A model's own code is never needed or run.")
    waiting_served_ratio: str | None = flag(None, _CHUNKED)
    max_waiting_tokens: str | None = flag(None, _CHUNKED)
    prometheus_port: str | None = flag(None, "Metrics are at /metrics on the HTTP port.")
    disable_custom_kernels: bool = flag(False, _KERNELS)
    watermark_gamma: str | None = flag(None, _NO_WATERMARK)
    watermark_delta: str | None = flag(None, _NO_WATERMARK)
    ngrok_authtoken: str | None = flag(None, _NO_TUNNEL, secret=True)
    ngrok_edge: str | None = flag(None, _NO_TUNNEL)
    usage_stats: str | None = flag(None, "No usage statistics are ever sent.")

    def give_notices(self) -> None:
        variables = {name: reason for name, reason in _IGNORED_VARIABLES.items() if os.environ.get(name)}
        for name, reason in (_given(self, Ignored) | variables).items():
            logger.warning("{} has no effect. {}", name, reason)


@dataclass(frozen=True, kw_only=True)
class Refused:
    """TGI's options that are refused."""

    lora_adapters: str | None = flag(None, "Merge an adapter into its model's weights, and serve those.")
    rope_scaling: str | None = flag(None, _OWN_SCALING)
    rope_factor: str | None = flag(None, _OWN_SCALING)
    ngrok: bool = flag(False, _NO_TUNNEL)

    def refuse_any(self) -> None:
        """Serving without these would give another model's answers, or be out of its clients' reach."""
        if given := _given(self, Refused):
            raise StartupError(" ".join(f"{name} is not supported. {reason}" for name, reason in given.items()))


def _given(settings: object, section: type) -> dict[str, str]:
    """The help of each flag that has a value, under both its names. Never the value, which may be a token."""
    return {
        f"{flag_name(field.name)} ({field.name.upper()})": field.metadata["option"]["help"]
        for field in fields(section)
        if getattr(settings, field.name)
    }
