"""Environment variables that a TGI deployment may set, and that no flag of ours can take."""

import os

from loguru import logger

from text_generation_server.errors import StartupError

# Serving without these would be unsafe, or would give another model's answers.
_REFUSED = ("API_KEY", "LORA_ADAPTERS", "ROPE_FACTOR", "ROPE_SCALING")
_WITHOUT_EFFECT = (
    "CORS_ALLOW_ORIGIN",
    "CUDA_GRAPHS",
    "CUDA_MEMORY_FRACTION",
    "DISABLE_CUSTOM_KERNELS",
    "DISABLE_GRAMMAR_SUPPORT",
    "GRACEFUL_TERMINATION_TIMEOUT",
    "JSON_OUTPUT",
    "KV_CACHE_DTYPE",
    "MAX_BATCH_SIZE",
    "MAX_BEST_OF",
    "MAX_CLIENT_BATCH_SIZE",
    "MAX_INPUT_LENGTH",
    "MAX_STOP_SEQUENCES",
    "MAX_TOP_N_TOKENS",
    "MAX_WAITING_TOKENS",
    "NGROK",
    "OTLP_ENDPOINT",
    "PAYLOAD_LIMIT",
    "PREFIX_CACHING",
    "PROMETHEUS_PORT",
    "SHARDED",
    "TOKENIZER_CONFIG_PATH",
    "TRUST_REMOTE_CODE",
    "VALIDATION_WORKERS",
    "WAITING_SERVED_RATIO",
    "WEIGHTS_CACHE_OVERRIDE",
)


def drop_service_links() -> None:
    """Kubernetes sets NAME_PORT=tcp://… for every Service called NAME in the namespace."""
    for name in ("PORT", "MASTER_PORT"):
        if "://" in os.environ.get(name, ""):
            logger.warning("Ignoring {}={}: it is a service link, not a port", name, os.environ.pop(name))


def check_unread_variables() -> None:
    if refused := _those_set(_REFUSED):
        raise StartupError(f"This version does not support {refused}: unset to serve without")
    if without_effect := _those_set(_WITHOUT_EFFECT):
        logger.warning("Set, but without effect in this version: {}", without_effect)


def _those_set(names: tuple[str, ...]) -> str:
    return ", ".join(name for name in names if os.environ.get(name))
