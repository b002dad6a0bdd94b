"""What the dialects of quantisation configs are reduced to."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from text_generation_kernels.layouts import Shape
from text_generation_server.checkpoint.config import Config


@dataclass(frozen=True)
class Scheme:
    """How the config says that a layer is stored. A loader believes it only where the tensors leave a choice."""

    bits: int | None = None
    # The weights that share a scale. A group of g inputs is (1, g).
    block: Shape | None = None
    # Suffixes that the format can do without but this scheme cannot: the layer would load, and be wrong.
    promised: tuple[str, ...] = ()
    # GPTQ's first convention, which holds unless the config names the second.
    zeros_less_one: bool = True
    # Early compressed-tensors releases never let a code straddle two words.
    codes_straddle: bool = True
    # Scales were calibrated and saved, but the weights beside them were left as floats.
    uncompressed: bool = False

    @property
    def group_size(self) -> int | None:
        return self.block[1] if self.block and self.block[0] == 1 else None


# From a layer's name in the checkpoint.
Schemes = Callable[[str], Scheme]


def group_block(config: Config, name: str = "group_size") -> Shape | None:
    """-1 means a single group, which the scales' shape shows anyway."""
    size = config.integer(name, -1, minimum=-1)
    return (1, size) if size > 0 else None


def word(config: Config, name: str, options: Collection[str], default: str | None = None) -> str:
    """`Config.choice`, in either case of letters."""
    value = config.values.get(name)
    if isinstance(value, str) and value.lower() in options:
        return value.lower()
    return config.choice(name, options, default)


def pattern(config: Config, name: str, source: str) -> re.Pattern[str]:
    try:
        return re.compile(source)
    except re.error as error:
        raise config.refusal(name, f"has a faulty regular expression, {source!r}: {error}") from None
