"""A checkpoint's quantisation config, and the `--quantize` values that agree with it.

The config declares a *method* (`quant_method`), which names the tool that wrote the checkpoint. Each layer is stored in
a *format*, which only its tensors show. A format's *aliases* are the `--quantize` values that name it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from pathlib import Path

from text_generation_server.checkpoint.config import Config, read_json
from text_generation_server.checkpoint.files import QUANTIZATION_FILES
from text_generation_server.system.errors import StartupError


class Quantize(StrEnum):
    """A value of `--quantize`."""

    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"
    GPTQ = "gptq"
    AWQ = "awq"
    EXL2 = "exl2"
    MARLIN = "marlin"
    COMPRESSED_TENSORS = "compressed-tensors"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    GGUF = "gguf"

    @property
    def works_at_load(self) -> bool:
        """True if the value quantises an unquantised checkpoint as it loads. The others only name a stored format."""
        return self in (Quantize.FP8, Quantize.INT8, Quantize.INT4)


LOAD_TIME_VALUES = tuple(value for value in Quantize if value.works_at_load)


class FormatFamily(Enum):
    """A family of stored formats, whose members differ only in their code width and group size."""

    FP8 = auto()
    MXFP8 = auto()
    MXFP4 = auto()
    NVFP4 = auto()
    GPTQ = auto()
    AWQ = auto()
    EXL2 = auto()
    # The packed and plain integers of compressed-tensors.
    INTEGER = auto()
    # The block types of a GGUF file, which has no config and so declares no method.
    GGUF = auto()

    def aliases(self, bits: int | None = None) -> tuple[str, ...]:
        """Returns the `--quantize` values that name a layer of this family, the most specific first.

        `bits` is the width of the layer's integer codes. With None, the values for every width are included.
        """
        aliases = [alias for alias in _FAMILY_ALIASES[self] if bits is None or _ALIAS_BITS.get(alias, bits) == bits]
        return tuple(alias.value for alias in aliases)


_FAMILY_ALIASES = {
    FormatFamily.FP8: (Quantize.FP8,),
    FormatFamily.MXFP8: (Quantize.MXFP8, Quantize.FP8),
    FormatFamily.MXFP4: (Quantize.MXFP4,),
    FormatFamily.NVFP4: (Quantize.NVFP4,),
    FormatFamily.GPTQ: (Quantize.GPTQ, Quantize.MARLIN, Quantize.INT8, Quantize.INT4),
    FormatFamily.AWQ: (Quantize.AWQ, Quantize.MARLIN, Quantize.INT4),
    FormatFamily.EXL2: (Quantize.EXL2,),
    FormatFamily.INTEGER: (Quantize.INT8, Quantize.INT4, Quantize.COMPRESSED_TENSORS),
    FormatFamily.GGUF: (Quantize.GGUF,),
}
# These aliases apply only to codes of one width.
_ALIAS_BITS = {Quantize.INT8: 8, Quantize.INT4: 4}

_FLOAT_FAMILIES = (FormatFamily.FP8, FormatFamily.MXFP8, FormatFamily.MXFP4, FormatFamily.NVFP4)
# The supported methods, each with the formats that its checkpoints may hold. DeepSeek-V4, for one, declares "fp8" and
# has MXFP4 experts.
METHOD_FAMILIES = {
    "fp8": _FLOAT_FAMILIES,
    "fbgemm_fp8": _FLOAT_FAMILIES,
    "mxfp8": _FLOAT_FAMILIES,
    "mxfp4": _FLOAT_FAMILIES,
    "gptq": (FormatFamily.GPTQ,),
    "awq": (FormatFamily.AWQ,),
    "auto-round": (FormatFamily.GPTQ, FormatFamily.AWQ),
    "exl2": (FormatFamily.EXL2,),
    "compressed-tensors": (FormatFamily.INTEGER, *_FLOAT_FAMILIES),
    "modelopt": _FLOAT_FAMILIES,
}
# Other names for those methods. Most name the kernel that an engine should use, and say nothing about the tensors.
METHOD_SYNONYMS = {
    "gptq_marlin": "gptq",
    "gptq_bitblas": "gptq",
    "auto_gptq": "gptq",
    "awq_marlin": "awq",
    "auto_awq": "awq",
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "modelopt_mxfp8": "modelopt",
    "modelopt_mixed": "modelopt",
}


@dataclass(frozen=True)
class QuantizationConfig:
    """A checkpoint's quantisation config, from config.json or from a side file."""

    # A key of `METHOD_FAMILIES`.
    method: str
    settings: Config


def read_quantization_config(config: Config, folder: Path | None) -> QuantizationConfig | None:
    """Finds the quantisation config, if there is one, and refuses a method that is not supported.

    `folder` is searched for side files.
    """
    side_files = _find_side_files(folder) if folder else {}
    # If both keys are present, `quantization_config` was inherited from the model that the quantiser started from.
    keys = [key for key in ("compression_config", "quantization_config") if config.values.get(key)]
    if keys:
        settings = config.section(keys[0])
        if "quant_algo" in settings:
            settings = settings.with_defaults({"quant_method": "modelopt"})
    elif side_files:
        implied_method, side_file = next(iter(side_files.items()))
        settings = _read_side_file(side_file).with_defaults({"quant_method": implied_method})
    else:
        return None

    declared = settings.choice_ignoring_case("quant_method", [*METHOD_FAMILIES, *METHOD_SYNONYMS])
    method = METHOD_SYNONYMS.get(declared, declared)
    if method == "gptq" and method in side_files:
        # A tool that rewrites config.json may drop the zero points' convention, which the tensors do not show.
        settings = settings.with_defaults(_read_side_file(side_files[method]).values)
    return QuantizationConfig(method, settings)


def _find_side_files(folder: Path) -> dict[str, Path]:
    """Returns the side files that exist, by the method that each implies."""
    return {method: folder / name for name, method in QUANTIZATION_FILES.items() if (folder / name).is_file()}


def _read_side_file(file: Path) -> Config:
    settings = Config(read_json(file), file.name)
    # ModelOpt nests its settings.
    return settings.section("quantization") if "quantization" in settings else settings


def check_quantize_flag(
    quantize: str, aliases: Collection[str], name: str = "the checkpoint", stored_as: str | None = None
) -> None:
    """Refuses a `--quantize` value that neither names a checkpoint's formats nor can quantise it while loading.

    `aliases` are those of the checkpoint's formats, and are empty if it is unquantised. The error lists them, unless
    `stored_as` describes the checkpoint instead.
    """
    if aliases and quantize not in aliases:
        stored_as = stored_as or ", ".join(aliases)
        raise StartupError(
            f"--quantize {quantize} contradicts {name}, which is quantised as {stored_as}: drop the flag"
        )
    if not aliases and quantize not in LOAD_TIME_VALUES:
        raise StartupError(
            f"--quantize {quantize} contradicts {name}, which is not quantised. "
            f"Only {', '.join(LOAD_TIME_VALUES)} are made while loading"
        )


def check_quantize_flag_against_method(quantize: Quantize, method: str | None, name: str) -> None:
    """Runs `check_quantize_flag` before the tensors are at hand, with every alias that the method's layers can have."""
    if method is None and quantize is Quantize.EXL2:
        # exllamav2's early releases left config.json as it was, so their checkpoints declare no method.
        return
    families = METHOD_FAMILIES[method] if method else ()
    aliases = {alias for family in families for alias in family.aliases()}
    check_quantize_flag(quantize, aliases, name, stored_as=method)
