"""Retries for the requests that huggingface_hub does not retry itself.

It retries listings and a file's HEAD request, and resumes a transfer after a 429 or a dropped connection. That leaves
the look-up of a revision, the read of a header, and a transfer that gets a 5xx.
"""

from collections.abc import Callable
from http import HTTPStatus

import httpx2
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from loguru import logger
from tenacity import RetryCallState, Retrying, retry_if_exception

_MAX_ATTEMPTS = 6
# A host that cannot be reached at all is more often a mistake than an outage, so its error comes sooner.
_MAX_ATTEMPTS_TO_CONNECT = 3
_FIRST_WAIT_SECONDS = 0.5
# The Hub counts requests in windows of five minutes.
_MAX_WAIT_SECONDS = 300


def is_server_error(error: BaseException) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.is_server_error


def is_transient(error: BaseException) -> bool:
    if isinstance(error, HfHubHTTPError):
        busy = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return is_server_error(error) or error.response.status_code in busy
    return isinstance(error, httpx2.TimeoutException | httpx2.NetworkError | httpx2.RemoteProtocolError)


def retrying(should_retry: Callable[[BaseException], bool]) -> Retrying:
    """Returns a function that calls its argument until it succeeds, and raises the last error if it gives up."""
    return Retrying(retry=retry_if_exception(should_retry), stop=_gives_up, wait=_wait, before_sleep=_log, reraise=True)


def _gives_up(state: RetryCallState) -> bool:
    is_unreachable = isinstance(_error(state), httpx2.ConnectError | httpx2.ConnectTimeout)
    return state.attempt_number >= (_MAX_ATTEMPTS_TO_CONNECT if is_unreachable else _MAX_ATTEMPTS)


def _wait(state: RetryCallState) -> float:
    error = _error(state)
    requested = _requested_wait(error.response.headers) if isinstance(error, HfHubHTTPError) else 0
    backoff = _FIRST_WAIT_SECONDS * 2.0 ** (state.attempt_number - 1)
    return min(max(backoff, requested), _MAX_WAIT_SECONDS)


def _requested_wait(headers: httpx2.Headers) -> int:
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0


def _log(state: RetryCallState) -> None:
    error = _error(state)
    # An HTTP error's text is left out, because it may hold a signed URL.
    cause = f"status {error.response.status_code}" if isinstance(error, HfHubHTTPError) else error
    logger.warning("A request to the Hub failed ({}): trying again in {:g} s", cause, state.upcoming_sleep)


def _error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None
