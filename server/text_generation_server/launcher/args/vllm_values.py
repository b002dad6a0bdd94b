"""Parsers for flag values in the forms that vLLM takes."""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import TypeVar

import typer

from text_generation_server.checkpoint.quant_config import METHOD_FAMILIES, METHOD_SYNONYMS, Quantize
from text_generation_server.launcher.args.declare import MAX_INT32
from text_generation_server.launcher.args.tgi_compat import parse_quantize
from text_generation_server.shard.settings import MAX_DRAFT_TOKENS, Dtype, KVCacheDtype

_Value = TypeVar("_Value")

_TOKEN_COUNT = re.compile(r"(?P<number>\d{1,10}(?:\.\d{1,10})?)(?P<unit>[kKmM]?)", re.ASCII)
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_DTYPES = {"auto": None, **{dtype.value: dtype for dtype in Dtype}, "half": Dtype.FLOAT16, "float": Dtype.FLOAT32}
_KV_CACHE_DTYPES = {
    "auto": None,
    **{dtype.value: dtype for dtype in KVCacheDtype},
    "fp8": KVCacheDtype.FP8_E4M3FN,
    "fp8_e4m3": KVCacheDtype.FP8_E4M3FN,
}
# These are vLLM's kernels for checkpoints that declare another method.
_KERNELS = ("moe_wna16", "inc", "deepseek_v4_fp8")


def parse_dtype(text: str) -> Dtype | None:
    return _look_up(text, _DTYPES)


def parse_kv_cache_dtype(text: str) -> KVCacheDtype | None:
    return _look_up(text, _KV_CACHE_DTYPES)


def parse_token_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = _TOKEN_COUNT.fullmatch(text.strip())
    count = Decimal(match["number"]) * _UNITS[match["unit"]] if match else 0
    if count != int(count) or not 2 <= count <= MAX_INT32:
        raise typer.BadParameter(f"{text!r} is not a whole number from 2 to {MAX_INT32}, such as 8192, 32k or 32K.")
    return int(count)


def parse_max_model_len(text: str) -> int | None:
    """`auto` and -1 ask for the longest context that fits, which is the default."""
    return None if text in ("auto", "-1") else parse_token_count(text)


def parse_quantization(text: str) -> Quantize | None:
    """Returns None for a name that implies no one format. A checkpoint that it describes needs no flag."""
    method = METHOD_SYNONYMS.get(text, text)
    if method not in tuple(Quantize) and method in (*METHOD_FAMILIES, *_KERNELS):
        return None
    return parse_quantize(method)


def parse_speculative_config(text: str) -> int:
    """Returns the number of draft tokens, if the config asks for a proposer that Benthic has."""
    try:
        config = json.loads(text)
    except ValueError as error:
        raise typer.BadParameter(f"it is not JSON: {error}.") from None
    match config:
        # With no method, vLLM takes the checkpoint's MTP layer.
        case {"num_speculative_tokens": int(count)} if (
            _has_proposer(config.get("method", "mtp")) and "model" not in config and 0 <= count <= MAX_DRAFT_TOKENS
        ):
            return int(count)
    raise typer.BadParameter(
        f"it needs the method mtp or ngram, no model, and a num_speculative_tokens of at most {MAX_DRAFT_TOKENS}. "
        "--speculate N drafts with the checkpoint's MTP layer or by n-gram look-up."
    )


def only(*accepted: str, otherwise: str) -> Callable[[str], str]:
    """Returns a parser that takes the values which ask for what Benthic does anyway, and advises on the others."""

    def parse(text: str) -> str:
        if text not in accepted:
            raise typer.BadParameter(f"{text!r} is not supported, only {', '.join(accepted)}. {otherwise}")
        return text

    return parse


def _has_proposer(method: object) -> bool:
    return method == "ngram" or str(method).endswith("mtp")


def _look_up(text: str, values: Mapping[str, _Value]) -> _Value:
    if text not in values:
        raise typer.BadParameter(f"{text!r} is not one of {', '.join(values)}.")
    return values[text]
