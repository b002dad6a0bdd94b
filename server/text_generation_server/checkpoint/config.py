"""Typed access to config.json, with errors that name the setting."""

import json
import math
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from text_generation_server.system.errors import StartupError

# Memory and time are spent by these settings before any tensor's shape can contradict them, and some have no tensor.
# Each limit is well above the largest published value.
_MOST = {
    "num_hidden_layers": 1024,
    "num_nextn_predict_layers": 64,
    "hidden_size": 1 << 17,
    "vocab_size": 1 << 22,
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "index_n_heads", "o_groups"], 2048),
    **dict.fromkeys(["head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "index_head_dim"], 8192),
    **dict.fromkeys(["n_routed_experts", "num_experts", "num_local_experts"], 8192),
    **dict.fromkeys(["num_experts_per_tok", "n_shared_experts"], 256),
    "index_topk": 1 << 16,
    "hc_mult": 32,
    "hc_sinkhorn_iters": 1000,
    **dict.fromkeys(["max_position_embeddings", "original_max_position_embeddings"], 1 << 24),
    # It only narrows attention, and "no window" may be written as a huge one.
    "sliding_window": math.inf,
}
_MOST_OF_ANY_OTHER = 1 << 20
# Within these, a number is not zero in float32, and its square is finite.
_SMALLEST_NUMBER, _LARGEST_NUMBER = 1e-30, 1e15
_LONGEST_QUOTE = 100


class Config:
    """A null is the same as a missing setting, and a setting with no default is required."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self._path = path

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def integer(self, name: str, default: int | None = None, minimum: int = 1, maximum: int | None = None) -> int:
        value = self._get(name, default)
        if not _is_number(value) or value != int(value) or value < minimum:
            raise self.refusal(name, f"must be an integer of at least {minimum}")
        if value > (most := maximum or _MOST.get(name, _MOST_OF_ANY_OTHER)):
            raise self.refusal(name, f"must be at most {most}")
        return int(value)

    def integers(self, name: str, count: int | None, default: list[int] | None = None, minimum: int = 1) -> list[int]:
        items = self._list(name, count, default)
        return [items.integer(index, minimum=minimum) for index in items.values]

    def number(self, name: str, default: float | None = None, allow_zero: bool = False) -> float:
        value = self._get(name, default)
        if not _is_number(value) or value < 0 or (value == 0 and not allow_zero):
            raise self.refusal(name, f"must be a number {'of at least' if allow_zero else 'above'} 0")
        if value and not _SMALLEST_NUMBER <= value <= _LARGEST_NUMBER:
            raise self.refusal(name, f"must be between {_SMALLEST_NUMBER:g} and {_LARGEST_NUMBER:g}")
        return float(value)

    def numbers(self, name: str, count: int) -> list[float]:
        items = self._list(name, count, None)
        return [items.number(index) for index in items.values]

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get(name, default)
        if value not in (True, False):
            raise self.refusal(name, "must be true or false")
        return bool(value)

    def choice(self, name: str, options: Collection[str], default: str | None = None) -> str:
        value = self._get(name, default)
        if not isinstance(value, str) or value not in options:
            raise self.refusal(name, f"is not supported. Supported: {', '.join(options)}")
        return value

    def choices(self, name: str, count: int, options: Collection[str]) -> list[str]:
        items = self._list(name, count, None)
        return [items.choice(index, options) for index in items.values]

    def section(self, name: str) -> Self:
        value = self._get(name, {})
        if not isinstance(value, Mapping):
            raise self.refusal(name, "must be an object")
        return type(self)(value, f"{self._path}{name}.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        return type(self)({**defaults, **self.values}, self._path)

    def refusal(self, name: str, reason: str) -> StartupError:
        value = f" ({self.values[name]!r:.{_LONGEST_QUOTE}})" if name in self else ""
        return StartupError(f"config.json: {self._path}{name}{value} {reason}")

    def _get(self, name: str, default: object) -> Any:
        if name not in self and default is None:
            raise self.refusal(name, "is missing")
        return self.values.get(name, default)

    def _list(self, name: str, count: int | None, default: list[int] | None) -> Self:
        value = self._get(name, default)
        if not isinstance(value, list) or count not in (None, len(value)) or None in value:
            raise self.refusal(name, f"must be a list of {count} items" if count else "must be a list")
        return type(self)({str(index): item for index, item in enumerate(value)}, f"{self._path}{name}.")


def _is_number(value: object) -> bool:
    # JSON's integers can be too large for a float.
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


# The router has the same limit. The largest published configs have about 2 MB.
MOST_CONFIG_BYTES = 16_000_000


def read_json(path: Path, most_bytes: int = MOST_CONFIG_BYTES) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise StartupError(f"{path} is over {most_bytes // 10**6} MB, the limit for such a file")
        # Given bytes, `json` detects UTF-8, UTF-16 and byte-order marks by itself.
        content = json.loads(data)
    except FileNotFoundError:
        raise StartupError(f"{path} is missing") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def stored_dtype(config: Mapping[str, Any]) -> str:
    """transformers 5 renamed the setting. Empty if the config does not say."""
    return str(config.get("dtype") or config.get("torch_dtype") or "")
