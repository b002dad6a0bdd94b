"""The start-up banner: where the server listens, who may call it, and a request to try."""

import json
import shlex

from loguru import logger

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher.addresses import authority, client_address
from text_generation_server.launcher.args.settings import Settings


def log_banner(settings: Settings, checkpoint: Checkpoint) -> None:
    access = "Requests need an API key" if settings.requires_api_key else "Requests need no API key"
    if settings.bind_address.is_loopback:
        logger.info("Listening on loopback, for this machine alone: --hostname 0.0.0.0 lets others call. {}", access)
    else:
        level = "INFO" if settings.requires_api_key else "WARNING"
        logger.log(level, "Listening on {}. {}", settings.bind_address, access)
    example = _curl_command(settings, checkpoint)
    logger.info("Serving {} at {}. Try it:\n\n{}\n", checkpoint.name, _base_url(settings), example)


def _base_url(settings: Settings) -> str:
    """Returns the server's URL for a client on this machine."""
    scheme = "https" if settings.tls_cert else "http"
    # A certificate is most likely made out to the name, and not to its address.
    if settings.dns_name:
        return f"{scheme}://{settings.dns_name}:{settings.port}"
    return f"{scheme}://{authority(client_address(settings.bind_address), settings.port)}"


def _curl_command(settings: Settings, checkpoint: Checkpoint) -> str:
    body: dict[str, object]
    if settings.chat_template or checkpoint.can_chat():
        route = "/v1/chat/completions"
        body = {"messages": [{"role": "user", "content": "Why is the sea salty?"}], "max_tokens": 64}
    else:
        route = "/v1/completions"
        body = {"prompt": "The sea is salty because", "max_tokens": 64}
    words = ["curl", _base_url(settings) + route, "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    # A certificate rarely names loopback, where nobody can come between the two ends.
    if settings.tls_cert and client_address(settings.bind_address).is_loopback:
        words.append("--insecure")
    command = shlex.join(words)
    if settings.requires_api_key:
        # The header is in double quotes, so that the user's shell expands the variable.
        command += ' -H "Authorization: Bearer $API_KEY"'
    return command
