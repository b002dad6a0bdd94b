"""The options of `quantize`. This module imports no torch, so that --help and a wrong flag get an answer at once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Self

from text_generation_server.system.errors import StartupError


class Scheme(StrEnum):
    """A value of `--scheme`: the type of the weights' codes, and the layout of their scales."""

    FP8_BLOCK = "fp8-block"
    FP8_DYNAMIC = "fp8-dynamic"
    INT8 = "int8"
    INT4 = "int4"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"


class Dialect(StrEnum):
    """A value of `--format`: whose tensor names and config to write. "native" means DeepSeek's own."""

    NATIVE = "native"
    COMPRESSED_TENSORS = "compressed-tensors"


class Activations(StrEnum):
    """A value of `--activations`: how the written config lets an engine quantise activations at run time."""

    TOKEN = "token"
    GROUP = "group"
    NONE = "none"


# The supported combinations, with the defaults first. Every other one needs calibration data (NVFP4's activations),
# cannot be expressed in the dialect, or has no kernel in the engines that read it.
_SUPPORTED_TARGETS = {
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
    """The format to write, as a supported combination of `--scheme`, `--format` and `--activations`."""

    scheme: Scheme
    dialect: Dialect
    activations: Activations

    @classmethod
    def choose(cls, scheme: Scheme, dialect: Dialect | None = None, activations: Activations | None = None) -> Self:
        """Fills in the defaults, and refuses a combination that is not supported."""
        supported = _SUPPORTED_TARGETS[scheme]
        dialect = dialect or next(iter(supported))
        if dialect not in supported:
            raise StartupError(f"--scheme {scheme} has no --format {dialect}: use --format {' or '.join(supported)}")
        activations = activations or supported[dialect][0]
        if activations not in supported[dialect]:
            remedies = [f"--format {other}" for other in supported if activations in supported[other]]
            remedies.append(f"--activations {' or '.join(supported[dialect])}")
            raise StartupError(
                f"--scheme {scheme} with --format {dialect} cannot have --activations {activations}: "
                f"use {', or '.join(remedies)}"
            )
        return cls(scheme, dialect, activations)

    def __str__(self) -> str:
        return f"{self.scheme} (format {self.dialect}, activations {self.activations})"


@dataclass(frozen=True)
class LayerPattern:
    """A value of `--ignore`, which selects layers by name.

    It is either a glob that matches one or more whole parts of a dotted name, or `re:` and a regular expression that
    matches from the name's start.
    """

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
        # The added dots let the first and last parts match as the inner ones do.
        return fnmatchcase(f".{layer}.", f"*.{self.text}.*")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of the `quantize` command."""

    # The checkpoint to convert, as for `--model-id`.
    source: str
    out: str
    target: Target
    revision: str | None = None
    ignore: Sequence[LayerPattern] = ()
    overwrite: bool = False
