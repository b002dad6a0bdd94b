"""What the launcher says once the server is ready: where it is, who may call it, and a request to try."""

import json
import shlex

from loguru import logger

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher.addresses import authority, client_address
from text_generation_server.launcher.args.settings import Settings


def log_welcome(settings: Settings, checkpoint: Checkpoint) -> None:
    key = "Requests need an API key" if settings.needs_key else "Requests need no API key"
    if settings.host.is_loopback:
        logger.info("Listening on loopback, for this machine alone: --hostname 0.0.0.0 lets others call. {}", key)
    else:
        logger.log("INFO" if settings.needs_key else "WARNING", "Listening on {}. {}", settings.host, key)
    logger.info(
        "Serving {} at {}. Try it:\n\n{}\n", checkpoint.name, base_url(settings), _curl_line(settings, checkpoint)
    )


def base_url(settings: Settings) -> str:
    """For a client on this machine. A name is kept, since a certificate is most likely made out to it."""
    scheme = "https" if settings.tls_cert else "http"
    if settings.host_name:
        return f"{scheme}://{settings.host_name}:{settings.port}"
    return f"{scheme}://{authority(client_address(settings.host), settings.port)}"


def _curl_line(settings: Settings, checkpoint: Checkpoint) -> str:
    body: dict[str, object]
    if checkpoint.can_chat():
        route, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Why is the sea salty?"}]}
    else:
        route, body = "/v1/completions", {"prompt": "The sea is salty because"}
    request = json.dumps(body | {"max_tokens": 64})
    words = ["curl", base_url(settings) + route, "-H", "Content-Type: application/json", "-d", request]
    # A certificate rarely names loopback, where nobody can come between the two ends.
    if settings.tls_cert and client_address(settings.host).is_loopback:
        words.append("--insecure")
    return shlex.join(words) + (' -H "Authorization: Bearer $API_KEY"' if settings.needs_key else "")
