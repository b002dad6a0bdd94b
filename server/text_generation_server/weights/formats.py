"""Choosing a loader for each layer, and accounting for the layer's other tensors."""

from pathlib import Path

from text_generation_kernels.layouts import Layout, Shape
from text_generation_server.checkpoint.config import Config
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.awq import AwqLoader
from text_generation_server.weights.declared.methods import read_declared
from text_generation_server.weights.exl2 import Exl2Loader
from text_generation_server.weights.fp4 import GLOBAL_SCALES, NIBBLES, Fp4Loader
from text_generation_server.weights.fp8 import FP8_ENCODINGS, Fp8Loader
from text_generation_server.weights.gptq import GptqLoader
from text_generation_server.weights.integer import SIGNED, PackedIntegerLoader, PlainIntegerLoader
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.scales import SCALE_SUFFIXES
from text_generation_server.weights.tensors import Tensors
from text_generation_server.weights.unquantized import UnquantizedLoader

# Each changes what the weights mean, so a format that has no use for it must not pass over it.
_QUALIFIERS = (*SCALE_SUFFIXES, *GLOBAL_SCALES, "weight_zero_point", "weight_g_idx", "scales", "qzeros", "g_idx")
# Calibration for rounding activations and the KV cache, which a checkpoint permits but does not need.
_ACTIVATION_SCALES = (
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "output_zero_point",
)
_CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point")
_ATTENTION_SCALES = (*_CACHE_SCALES, "q_scale", "q_zero_point", "prob_scale")
# A tensor by which each is known, whatever the config says.
_UNSUPPORTED = {
    "pre_quant_scale": "activation smoothing (ModelOpt's AWQ and SmoothQuant)",
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "B": "Marlin's layout",
    "scale_packed": "Marlin's 2:4 layout",
    "bitmask": "sparse storage",
    "trellis": "exl3",
    "W_q": "HQQ",
    "codebooks": "AQLM",
}


class StoredFormatLoader(WeightsLoader):
    """Goes by each layer's tensors, since checkpoints mix formats and their lists of exceptions are unreliable."""

    def __init__(self, config: Config, folder: Path | None) -> None:
        """`folder` may hold settings in side files."""
        self._method, self._schemes = read_declared(config, folder)

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        for suffix, scheme in _UNSUPPORTED.items():
            if f"{prefix}.{suffix}" in tensors:
                raise StartupError(f"Tensor {prefix}.{suffix} belongs to {scheme}, which is not supported")
        stored = self._loader(tensors, prefix, shape).describe(tensors, prefix, shape)
        strays = [name for name in tensors.present(prefix, _QUALIFIERS) if name not in stored.tensors]
        if strays and (stored.aliases or not self._schemes(prefix).uncompressed):
            raise StartupError(f"Tensor {strays[0]} has no meaning beside weights stored as {stored.name}")
        aliases = stored.aliases
        if aliases and self._method == "compressed-tensors" and self._method not in aliases:
            aliases += (self._method,)
        return Format(stored.name, aliases, (*stored.tensors, *strays, *_calibration(tensors, prefix)))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Layout:
        return self._loader(tensors, prefix, shape).read(tensors, prefix, shape, rows, columns)

    def _loader(self, tensors: Tensors, prefix: str, shape: Shape) -> WeightsLoader:
        scheme = self._schemes(prefix)
        if f"{prefix}.q_weight" in tensors:
            return Exl2Loader()
        if codes := tensors.headers.get(f"{prefix}.qweight"):
            # The two share their names. AWQ has a row for each input, and GPTQ a column for each output.
            is_awq = codes.shape[:1] == shape[1:] or (self._method == "awq" and codes.shape[1:] != shape[:1])
            return AwqLoader(scheme) if is_awq else GptqLoader(scheme)
        if codes := tensors.headers.get(f"{prefix}.weight_packed"):
            return Fp4Loader(scheme, "weight_packed") if codes.dtype == "U8" else PackedIntegerLoader(scheme)
        if not (codes := tensors.headers.get(f"{prefix}.weight")):
            raise StartupError(f"The checkpoint has no tensor {prefix}.weight, nor weight_packed, qweight or q_weight")
        if codes.dtype in FP8_ENCODINGS:
            return Fp8Loader(scheme)
        # DeepSeek-V4 labels its pairs of FP4 codes as I8.
        if codes.dtype == "U8" or (codes.dtype == "I8" and codes.shape == (shape[0], NIBBLES.words(shape[1]))):
            return Fp4Loader(scheme, "weight")
        return PlainIntegerLoader(scheme) if codes.dtype in SIGNED else UnquantizedLoader()


def _calibration(tensors: Tensors, prefix: str) -> tuple[str, ...]:
    own = tensors.present(prefix, _ACTIVATION_SCALES + _CACHE_SCALES)
    block, _, layer = prefix.rpartition(".")
    # Those of an attention block as a whole are counted with its last projection.
    return own + tensors.present(block, _ATTENTION_SCALES) if layer in ("o_proj", "o_b_proj", "wo_b") else own
