"""The values that flags choose from, and the parsers of those that need one."""

import re
from enum import StrEnum

import typer

from text_generation_server.checkpoint.quant_config import Quantize

_TGI_QUANTIZERS = ("bitsandbytes", "bitsandbytes-fp4", "bitsandbytes-nf4")


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class CacheDtype(StrEnum):
    FP8_E4M3FN = "fp8_e4m3fn"
    FP8_E5M2 = "fp8_e5m2"


class Backend(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    TRITON = "triton"
    REFERENCE = "reference"


class Truth(StrEnum):
    """For a flag that is not a switch, but takes `true` or `false`."""

    TRUE = "true"
    FALSE = "false"


def parse_quantize(value: str) -> Quantize:
    """Tells a feature which we lack from a typing error."""
    try:
        return Quantize.INT8 if value == "eetq" else Quantize(value)
    except ValueError:
        problem = "is not built into this version" if value in _TGI_QUANTIZERS else "is unknown"
        raise typer.BadParameter(f"{value!r} {problem}. Supported: {', '.join(Quantize)}.") from None


def batch_sizes(text: str) -> tuple[int, ...]:
    """The sizes in a comma list, in order. As in TGI, 0 stands for none."""
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 7 for word in words):
        raise typer.BadParameter(f"{text!r} is not a list of batch sizes, such as 1,2,4,8, or 0 for none.")
    return tuple(sorted({int(word) for word in words} - {0}))


def parse_batch_sizes(text: str) -> str:
    return ",".join(map(str, batch_sizes(text))) or "0"


def parse_fraction(text: str) -> float:
    # Written so that NaN fails too.
    if not 0 < (fraction := float(text)) <= 1:
        raise typer.BadParameter(f"{text} is not above 0 and at most 1.")
    return fraction


def parse_collector(url: str) -> str:
    # The value is not quoted, since it may hold a password.
    if not (match := re.fullmatch(r"(?:http://|grpc://)?((?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?)/?", url, re.ASCII)):
        raise typer.BadParameter(
            "give http://HOST:PORT. TLS is not built, and a key goes in OTEL_EXPORTER_OTLP_HEADERS."
        )
    return f"http://{match[1]}"
