"""The types in which a GGUF file stores its tensors."""

from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


class BlockSize(NamedTuple):
    """The size of a type's block. A row of a tensor is a whole number of blocks."""

    weights: int
    bytes: int


# The `gguf` package does not list these ids: they are newer than it, or llama.cpp has dropped them.
_UNLISTED_TYPE_NAMES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
    42: "Q2_0",
    43: "F8_E4M3",
}
TYPE_NAMES = _UNLISTED_TYPE_NAMES | {member.value: member.name for member in GGMLQuantizationType}

UNQUANTIZED_TYPES = ("F32", "F16", "BF16", "I32")
_BLOCK_TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
    *("MXFP4", "NVFP4"),
)
# These are the supported types.
BLOCK_SIZES = {
    name: BlockSize(*GGML_QUANT_SIZES[GGMLQuantizationType[name]]) for name in (*UNQUANTIZED_TYPES, *_BLOCK_TYPES)
} | {"F8_E4M3": BlockSize(weights=1, bytes=1)}
