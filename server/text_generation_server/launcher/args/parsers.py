"""Parsers for the flag values that typer has no type for."""

import re
from decimal import Decimal
from pathlib import Path

import typer

# A collector's host is a name, an IPv4 address, or an IPv6 address in brackets.
_OTLP_ENDPOINT = re.compile(
    r"(?:http://|grpc://)?(?P<authority>(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?)/?",
    re.ASCII,
)
_MAX_BATCH_SIZE_DIGITS = 6
_SIZE = re.compile(
    r"(?P<number>\d{1,18}(?:\.\d{1,9})?) ?(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?", re.ASCII | re.IGNORECASE
)


def parse_path(text: str) -> Path:
    # Path("") is the working directory, which would give a misleading error later.
    if not text.strip():
        raise typer.BadParameter("it is empty.")
    return Path(text)


def parse_folder_to_create(text: str) -> Path:
    """A shell leaves the tilde of --flag=~/folder as it is, and a folder named "~" is dangerous to remove."""
    try:
        return parse_path(text).expanduser()
    except RuntimeError:
        raise typer.BadParameter(f"the home folder of {text!r} is unknown.") from None


def parse_batch_sizes(text: str) -> tuple[int, ...]:
    """Returns the sizes in a comma-separated list, sorted and without repeats. As in TGI, 0 stands for none."""
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) <= _MAX_BATCH_SIZE_DIGITS for word in words):
        raise typer.BadParameter(f"{text!r} is not a list of batch sizes, such as 1,2,4,8, or 0 for none.")
    return tuple(sorted({int(word) for word in words} - {0}))


def format_batch_sizes(sizes: tuple[int, ...]) -> str:
    """Spells the sizes as a flag's value, which reverses `parse_batch_sizes`."""
    return ",".join(map(str, sizes)) or "0"


def parse_fraction(text: str) -> float:
    fraction = float(text)
    # The test is negated so that NaN fails too.
    if not 0 < fraction <= 1:
        raise typer.BadParameter(f"{text} is not above 0 and at most 1.")
    return fraction


def parse_size(text: str) -> int:
    """Returns the bytes in a size such as 300MB or 40GiB. As in Kubernetes, 1G is 10^9 bytes and 1Gi is 2^30."""
    match = _SIZE.fullmatch(str(text).strip())
    if match is None:
        raise typer.BadParameter(f"{text!r} is not a size, such as 300MB or 40GiB.")
    exponent = " kmgt".index((match["prefix"] or " ").lower())
    return int(Decimal(match["number"]) * (1024 if match["binary"] else 1000) ** exponent)


def parse_otlp_endpoint(url: str) -> str:
    match = _OTLP_ENDPOINT.fullmatch(url)
    if match is None:
        # The message does not quote the value, which may hold a password.
        raise typer.BadParameter(
            "give http://HOST:PORT. TLS is not built, and a key goes in OTEL_EXPORTER_OTLP_HEADERS."
        )
    return f"http://{match['authority']}"
