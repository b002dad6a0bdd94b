"""What the `quantize` command is asked for, checked before anything slow is imported."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Self

from text_generation_server.system.errors import StartupError


class Scheme(StrEnum):
    FP8_BLOCK = "fp8-block"
    FP8_DYNAMIC = "fp8-dynamic"
    INT8 = "int8"
    INT4 = "int4"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"


class Dialect(StrEnum):
    NATIVE = "native"
    COMPRESSED_TENSORS = "compressed-tensors"


class Activations(StrEnum):
    TOKEN = "token"
    GROUP = "group"
    NONE = "none"


# What each scheme can be written as, the defaults first. The rest either needs calibration data (NVFP4's
# activations), cannot be said in the dialect, or has no kernel in the engines that read it.
_OFFERED = {
    Scheme.FP8_BLOCK: {
        Dialect.NATIVE: [Activations.GROUP],
        Dialect.COMPRESSED_TENSORS: [Activations.GROUP, Activations.TOKEN, Activations.NONE],
    },
    Scheme.FP8_DYNAMIC: {Dialect.COMPRESSED_TENSORS: [Activations.TOKEN, Activations.NONE]},
    Scheme.INT8: {Dialect.COMPRESSED_TENSORS: [Activations.NONE, Activations.TOKEN]},
    Scheme.INT4: {Dialect.COMPRESSED_TENSORS: [Activations.NONE]},
    Scheme.MXFP8: {Dialect.COMPRESSED_TENSORS: [Activations.GROUP, Activations.NONE]},
    Scheme.MXFP4: {Dialect.COMPRESSED_TENSORS: [Activations.NONE, Activations.GROUP]},
    Scheme.NVFP4: {Dialect.COMPRESSED_TENSORS: [Activations.NONE]},
}


@dataclass(frozen=True)
class Target:
    scheme: Scheme
    dialect: Dialect
    activations: Activations

    @classmethod
    def choose(cls, scheme: Scheme, dialect: Dialect | None = None, activations: Activations | None = None) -> Self:
        offered = _OFFERED[scheme]
        dialect = dialect or next(iter(offered))
        if dialect not in offered:
            raise StartupError(f"--scheme {scheme} has no --format {dialect}: use --format {' or '.join(offered)}")
        activations = activations or offered[dialect][0]
        if activations not in offered[dialect]:
            remedies = [f"--format {other}" for other in offered if activations in offered[other]]
            remedies.append(f"--activations {' or '.join(offered[dialect])}")
            raise StartupError(
                f"--scheme {scheme} with --format {dialect} cannot have --activations {activations}: "
                f"use {', or '.join(remedies)}"
            )
        return cls(scheme, dialect, activations)

    def __str__(self) -> str:
        return f"{self.scheme} (format {self.dialect}, activations {self.activations})"


@dataclass(frozen=True)
class LayerPattern:
    """A glob for one or more whole parts of a dotted name, or `re:` and a regular expression for its start."""

    text: str

    def __post_init__(self) -> None:
        if self.text.startswith("re:"):
            try:
                re.compile(self.text.removeprefix("re:"))
            except re.error as error:
                raise StartupError(f"--ignore {self.text!r} is not a regular expression: {error}") from None

    def matches(self, layer: str) -> bool:
        if self.text.startswith("re:"):
            return re.match(self.text.removeprefix("re:"), layer) is not None
        return fnmatchcase(f".{layer}.", f"*.{self.text}.*")


@dataclass(frozen=True, kw_only=True)
class Options:
    source: str
    out: str
    target: Target
    revision: str | None = None
    ignore: Sequence[LayerPattern] = ()
    overwrite: bool = False
