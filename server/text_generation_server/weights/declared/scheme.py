"""A layer's quantisation scheme, which is the common form of every method's config, and helpers for parsing one."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from text_generation_kernels.layouts import Shape
from text_generation_server.checkpoint.config import Config


@dataclass(frozen=True)
class LayerScheme:
    """The quantisation scheme that the config declares for one layer.

    Configs can be wrong, so a loader consults the scheme only where the layer's tensors are ambiguous.
    """

    # The width of an integer code.
    bits: int | None = None
    # The shape of the block of weights that share a scale. A group of g inputs is (1, g).
    block: Shape | None = None
    # The suffixes of tensors that are optional in the format, but without which this layer would load and be wrong.
    required_suffixes: tuple[str, ...] = ()
    # GPTQ v1 stores each zero point minus one, and v2 stores it as it is.
    zeros_minus_one: bool = True
    # True if a packed code may span two words, which early compressed-tensors releases never let it do.
    codes_straddle: bool = True
    # True if scales were calibrated and saved, but the weights beside them were left as floats.
    uncompressed: bool = False

    @property
    def group_size(self) -> int | None:
        """The number of inputs that share a scale, or None if the blocks are not groups within one row."""
        if self.block is None:
            return None
        rows, columns = self.block
        return columns if rows == 1 else None


# Returns the scheme of a layer, given the layer's name in the checkpoint.
SchemeLookup = Callable[[str], LayerScheme]


def same_for_all_layers(scheme: LayerScheme) -> SchemeLookup:
    return lambda _layer: scheme


def read_group_block(config: Config, name: str = "group_size") -> Shape | None:
    """Reads a group size as a block shape. A size of -1, a whole row, gives None: the scales' shape shows it anyway."""
    group_size = config.integer(name, -1, minimum=-1)
    return (1, group_size) if group_size > 0 else None


def read_gptq_bits(config: Config) -> int:
    bits = config.integer("bits", 4)
    if bits not in (2, 3, 4, 8):
        raise config.refusal("bits", "is not supported. Supported: 2, 3, 4, 8")
    return bits


def compile_pattern(config: Config, name: str, pattern: str) -> re.Pattern[str]:
    """Compiles a regular expression that was found in the setting `name`."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise config.refusal(name, f"has a faulty regular expression, {pattern!r}: {error}") from None
