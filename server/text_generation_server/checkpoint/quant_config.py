"""What a checkpoint's config says of its quantisation. Only the shard sees the tensors, which have the last word."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

from text_generation_server.checkpoint.files import QUANTIZATION_FILES
from text_generation_server.system.errors import StartupError


class Quantize(StrEnum):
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

    @property
    def works_at_load(self) -> bool:
        """The others only name the format of a checkpoint that is quantised already."""
        return self in (Quantize.FP8, Quantize.INT8, Quantize.INT4)


_FLOATS = {Quantize.FP8, Quantize.MXFP8, Quantize.MXFP4, Quantize.NVFP4}
_INTEGERS = {Quantize.INT8, Quantize.INT4}
# Every value that could name some layer of a checkpoint with this `quant_method`. Nothing is assumed of other methods.
_POSSIBLE = {
    "fp8": _FLOATS,
    "fbgemm_fp8": _FLOATS,
    "modelopt": _FLOATS,
    "gptq": {Quantize.GPTQ, Quantize.MARLIN, *_INTEGERS},
    "awq": {Quantize.AWQ, Quantize.MARLIN, Quantize.INT4},
    "exl2": {Quantize.EXL2},
    "compressed-tensors": {Quantize.COMPRESSED_TENSORS, Quantize.MARLIN, *_FLOATS, *_INTEGERS},
}


def declared_method(config: Mapping[str, Any], folder: Path) -> str | None:
    """None if nothing says that the checkpoint is quantised."""
    # Where there are both, the first is the newer.
    if section := config.get("compression_config") or config.get("quantization_config"):
        method = section.get("quant_method") if isinstance(section, Mapping) else None
        return str(method or "an unnamed method").lower()
    return next((method for file, method in QUANTIZATION_FILES.items() if (folder / file).is_file()), None)


def refuse_contradiction(name: str, method: str | None, quantize: Quantize | None) -> None:
    if quantize is None:
        return
    # exllamav2's early releases left config.json as it was.
    if method is None and not quantize.works_at_load and quantize is not Quantize.EXL2:
        offered = ", ".join(value for value in Quantize if value.works_at_load)
        raise StartupError(
            f"--quantize {quantize} contradicts {name}, which is not quantised. Only {offered} are made while loading"
        )
    if method in _POSSIBLE and quantize not in _POSSIBLE[method]:
        raise StartupError(f"--quantize {quantize} contradicts {name}, which is quantised as {method}: drop the flag")
