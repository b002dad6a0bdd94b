"""Reads a checkpoint's JSON files, and gives typed access to their settings with errors that name the setting."""

import json
import math
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from text_generation_server.system.errors import StartupError

CONFIG_FILE = "config.json"
# The router has the same limit. The largest published configs have about 2 MB.
MAX_CONFIG_BYTES = 16_000_000
MAX_POSITIONS = 1 << 24

# These settings decide how much memory and time a model takes before any tensor's shape can contradict them, and some
# have no tensor at all. Each limit is well above the largest published value.
_MAX_INTEGERS = {
    "num_hidden_layers": 1024,
    "num_nextn_predict_layers": 64,
    "hidden_size": 1 << 17,
    "vocab_size": 1 << 22,
    "num_attention_heads": 2048,
    "num_key_value_heads": 2048,
    "index_n_heads": 2048,
    "o_groups": 2048,
    "head_dim": 8192,
    "qk_rope_head_dim": 8192,
    "qk_nope_head_dim": 8192,
    "v_head_dim": 8192,
    "index_head_dim": 8192,
    "n_routed_experts": 8192,
    "num_experts": 8192,
    "num_local_experts": 8192,
    "num_experts_per_tok": 256,
    "n_shared_experts": 256,
    "index_topk": 1 << 16,
    "hc_mult": 32,
    "hc_sinkhorn_iters": 1000,
    "max_position_embeddings": MAX_POSITIONS,
    "original_max_position_embeddings": MAX_POSITIONS,
    # A window only narrows attention, and "no window" may be written as a huge one.
    "sliding_window": math.inf,
}
_DEFAULT_MAX_INTEGER = 1 << 20
# A number in this range is not zero in float32, and its square is finite.
_MIN_NUMBER = 1e-30
_MAX_NUMBER = 1e15
_MAX_QUOTED_CHARS = 100


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """Returns the JSON object in a file. Any failure is a `StartupError` that names the file."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise StartupError(f"{path} is over {max_bytes // 10**6} MB, the limit for such a file")
        # Given bytes, `json` decodes UTF-8 and UTF-16, with or without a byte-order mark.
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


def read_config(folder: Path) -> dict[str, Any]:
    """Returns the contents of a checkpoint folder's config.json."""
    return read_json(folder / CONFIG_FILE)


def stored_dtype(config: Mapping[str, Any]) -> str:
    """Returns the dtype that the config declares for the weights, such as "bfloat16", or "" if it declares none."""
    # transformers 5 writes `dtype`, and earlier releases write `torch_dtype`.
    return str(config.get("dtype") or config.get("torch_dtype") or "")


class Config:
    """One JSON object of a config file, with accessors that check each setting's type and range.

    A null counts as a missing setting, and a setting that is read with no default is required.
    """

    def __init__(self, values: Mapping[str, Any], file_name: str = CONFIG_FILE, key_prefix: str = "") -> None:
        """`file_name` and `key_prefix`, such as "rope_scaling.", locate the object in error messages."""
        self.values = {name: value for name, value in values.items() if value is not None}
        self._file_name = file_name
        self._key_prefix = key_prefix

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def integer(self, name: str, default: int | None = None, minimum: int = 1, maximum: int | None = None) -> int:
        value = self._get(name, default)
        if not _is_number(value) or value != int(value) or value < minimum:
            raise self.refusal(name, f"must be an integer of at least {minimum}")
        limit = maximum or _MAX_INTEGERS.get(name, _DEFAULT_MAX_INTEGER)
        if value > limit:
            raise self.refusal(name, f"must be at most {limit}")
        return int(value)

    def integers(self, name: str, count: int | None, default: list[int] | None = None, minimum: int = 1) -> list[int]:
        """Reads a list of `count` integers, or of any length if `count` is None."""
        items = self._list_items(name, count, default)
        return [items.integer(index, minimum=minimum) for index in items.values]

    def number(self, name: str, default: float | None = None, allow_zero: bool = False) -> float:
        value = self._get(name, default)
        if not _is_number(value) or value < 0 or (value == 0 and not allow_zero):
            bound = "of at least 0" if allow_zero else "above 0"
            raise self.refusal(name, f"must be a number {bound}")
        if value != 0 and not _MIN_NUMBER <= value <= _MAX_NUMBER:
            raise self.refusal(name, f"must be between {_MIN_NUMBER:g} and {_MAX_NUMBER:g}")
        return float(value)

    def numbers(self, name: str, count: int) -> list[float]:
        items = self._list_items(name, count)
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

    def choice_ignoring_case(self, name: str, options: Collection[str], default: str | None = None) -> str:
        """Reads one of the lower-case `options`, which the file may spell in any case."""
        value = self.values.get(name)
        if isinstance(value, str) and value.lower() in options:
            return value.lower()
        return self.choice(name, options, default)

    def choices(self, name: str, count: int, options: Collection[str]) -> list[str]:
        items = self._list_items(name, count)
        return [items.choice(index, options) for index in items.values]

    def section(self, name: str) -> Self:
        """Reads a nested object. A missing one is empty."""
        value = self._get(name, {})
        if not isinstance(value, Mapping):
            raise self.refusal(name, "must be an object")
        return self._child(name, value)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Returns a copy in which `defaults` fill the missing settings."""
        return type(self)({**defaults, **self.values}, self._file_name, self._key_prefix)

    def refusal(self, name: str, reason: str) -> StartupError:
        """Returns the error to raise for a bad setting. It gives the file, the key and the start of the value."""
        setting = f"{self._key_prefix}{name}"
        if name in self:
            setting += f" ({repr(self.values[name])[:_MAX_QUOTED_CHARS]})"
        return StartupError(f"{self._file_name}: {setting} {reason}")

    def _get(self, name: str, default: object) -> Any:
        if name not in self and default is None:
            raise self.refusal(name, "is missing")
        return self.values.get(name, default)

    def _list_items(self, name: str, count: int | None, default: list[int] | None = None) -> Self:
        """Reads a list as an object keyed by index, so that the scalar accessors can check and name each item."""
        items = self._get(name, default)
        if not isinstance(items, list) or (count is not None and len(items) != count) or None in items:
            raise self.refusal(name, f"must be a list of {count} items" if count else "must be a list")
        return self._child(name, {str(index): item for index, item in enumerate(items)})

    def _child(self, name: str, values: Mapping[str, Any]) -> Self:
        return type(self)(values, self._file_name, f"{self._key_prefix}{name}.")


def _is_number(value: object) -> bool:
    # JSON's integers can be too large for a float.
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
