"""The types in which a GGUF file stores its tensors.

A test compares these tables with the `gguf` package's. That package lacks the newest and the withdrawn types, and
importing it would slow every command, `--help` included.
"""

from typing import NamedTuple


class BlockSize(NamedTuple):
    """The size of a type's block. A row of a tensor is a whole number of blocks."""

    weights: int
    bytes: int


_SUPPORTED_TYPES = {
    0: ("F32", BlockSize(1, 4)),
    1: ("F16", BlockSize(1, 2)),
    30: ("BF16", BlockSize(1, 2)),
    26: ("I32", BlockSize(1, 4)),
    43: ("F8_E4M3", BlockSize(1, 1)),
    2: ("Q4_0", BlockSize(32, 18)),
    3: ("Q4_1", BlockSize(32, 20)),
    6: ("Q5_0", BlockSize(32, 22)),
    7: ("Q5_1", BlockSize(32, 24)),
    8: ("Q8_0", BlockSize(32, 34)),
    10: ("Q2_K", BlockSize(256, 84)),
    11: ("Q3_K", BlockSize(256, 110)),
    12: ("Q4_K", BlockSize(256, 144)),
    13: ("Q5_K", BlockSize(256, 176)),
    14: ("Q6_K", BlockSize(256, 210)),
    19: ("IQ1_S", BlockSize(256, 50)),
    29: ("IQ1_M", BlockSize(256, 56)),
    16: ("IQ2_XXS", BlockSize(256, 66)),
    17: ("IQ2_XS", BlockSize(256, 74)),
    22: ("IQ2_S", BlockSize(256, 82)),
    18: ("IQ3_XXS", BlockSize(256, 98)),
    21: ("IQ3_S", BlockSize(256, 110)),
    20: ("IQ4_NL", BlockSize(32, 18)),
    23: ("IQ4_XS", BlockSize(256, 136)),
    39: ("MXFP4", BlockSize(32, 17)),
    40: ("NVFP4", BlockSize(64, 36)),
}
# These are listed so that a refusal can name them.
_UNSUPPORTED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    27: "I64",
    28: "F64",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
    41: "Q1_0",
    42: "Q2_0",
}

# The name of every known type, by its id.
TYPE_NAMES = {type_id: name for type_id, (name, _) in _SUPPORTED_TYPES.items()} | _UNSUPPORTED_TYPES
# The block of every supported type, by its name.
BLOCK_SIZES = dict(_SUPPORTED_TYPES.values())
UNQUANTIZED_TYPES = ("F32", "F16", "BF16", "I32")
