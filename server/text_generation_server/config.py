"""Typed access to config.json, with errors that name the setting."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Self

from text_generation_server.errors import StartupError


class Config:
    """A null is the same as a missing setting, and a setting with no default is required."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self._path = path

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def integer(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = self._get(name, default)
        if not _is_number(value) or value != int(value) or value < minimum:
            raise self.refusal(name, f"must be an integer of at least {minimum}")
        return int(value)

    def integers(self, name: str, count: int | None, default: list[int] | None = None, minimum: int = 1) -> list[int]:
        items = self._list(name, count, default)
        return [items.integer(index, minimum=minimum) for index in items.values]

    def number(self, name: str, default: float | None = None, allow_zero: bool = False) -> float:
        value = self._get(name, default)
        if not _is_number(value) or value < 0 or (value == 0 and not allow_zero):
            raise self.refusal(name, f"must be a number {'of at least' if allow_zero else 'above'} 0")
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
        value = f" ({self.values[name]!r})" if name in self else ""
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
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
