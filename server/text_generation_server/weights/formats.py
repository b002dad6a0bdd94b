"""Detects each layer's stored format from its tensors, and hands the layer to that format's loader."""

from text_generation_kernels.layouts import Layout, Shape
from text_generation_server.checkpoint.quant_config import QuantizationConfig
from text_generation_server.checkpoint.safetensors_headers import Header
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.awq import AwqLoader
from text_generation_server.weights.declared.methods import parse_schemes
from text_generation_server.weights.exl2 import Exl2Loader
from text_generation_server.weights.fp4 import GLOBAL_SCALES, NIBBLES, Fp4Loader
from text_generation_server.weights.fp8 import FP8_ENCODINGS, Fp8Loader
from text_generation_server.weights.gptq import GptqLoader
from text_generation_server.weights.integer import SIGNED_DTYPES, PackedIntegerLoader, PlainIntegerLoader
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.scales import SCALE_SUFFIXES
from text_generation_server.weights.tensors import Tensors
from text_generation_server.weights.unquantized import UnquantizedLoader

_WEIGHT_SUFFIXES = ("weight", "weight_packed", "qweight", "q_weight")
# Each of these tensors changes what the weights mean, so it is an error if the layer's format does not use it.
_DEQUANTIZATION_SUFFIXES = (
    *SCALE_SUFFIXES,
    *GLOBAL_SCALES,
    "weight_zero_point",
    "weight_g_idx",
    "scales",
    "qzeros",
    "g_idx",
)
# These tensors calibrate the quantisation of activations and of the KV cache. That is optional, so they are skipped.
_ACTIVATION_SCALES = (
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "output_zero_point",
)
_ATTENTION_SCALES = (
    *(f"{operand}_{kind}" for operand in ("q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")),
    "prob_output_scale",
)
# ModelOpt's affine KV cache has offsets. They are not the projections' biases, which are named `bias`.
_KV_CACHE_OFFSETS = ("k_bias", "v_bias")
# Tools file the attention scales under these children of an attention module, even if the module has no such child:
# ModelOpt writes `k_proj.k_scale` for latent attention too.
_ATTENTION_SCALE_OWNERS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "attn", "mla_attn")
_ATTENTION_OUTPUT_PROJECTIONS = ("o_proj", "o_b_proj", "wo_b")
# The unsupported formats, by the suffix of a tensor that gives each away, whatever the config says.
_UNSUPPORTED_FORMATS = {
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
    """The `WeightsLoader` for a whole checkpoint, which dispatches each layer to the loader of its format.

    It goes by the layer's tensors, because checkpoints mix formats and their configs' lists of exceptions are
    unreliable.
    """

    def __init__(self, quantization: QuantizationConfig | None) -> None:
        self._method = quantization.method if quantization else None
        self._scheme_of = parse_schemes(quantization)

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        for suffix, format_name in _UNSUPPORTED_FORMATS.items():
            if f"{prefix}.{suffix}" in tensors:
                raise StartupError(f"Tensor {prefix}.{suffix} belongs to {format_name}, which is not supported")
        stored = self._select_loader(tensors, prefix, shape).describe(tensors, prefix, shape)
        is_quantized = bool(stored.aliases)

        unused = [name for name in tensors.present(prefix, _DEQUANTIZATION_SUFFIXES) if name not in stored.tensors]
        # compressed-tensors' "dense" format saves scales beside weights that it has not quantised.
        may_have_unused = not is_quantized and self._scheme_of(prefix).uncompressed
        if unused and not may_have_unused:
            raise StartupError(f"Tensor {unused[0]} has no meaning beside weights stored as {stored.name}")

        # `--quantize compressed-tensors` names every format that the library writes, FP8 and FP4 among them.
        aliases = stored.aliases
        if is_quantized and self._method == "compressed-tensors" and self._method not in aliases:
            aliases += (self._method,)
        return LayerFormat(stored.name, aliases, (*stored.tensors, *unused, *_calibration_tensors(tensors, prefix)))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Layout:
        return self._select_loader(tensors, prefix, shape).read(tensors, prefix, shape, rows, columns)

    def _select_loader(self, tensors: Tensors, prefix: str, shape: Shape) -> WeightsLoader:
        scheme = self._scheme_of(prefix)
        if f"{prefix}.q_weight" in tensors:
            return Exl2Loader()
        if qweight := tensors.headers.get(f"{prefix}.qweight"):
            return AwqLoader(scheme) if self._is_awq(qweight, shape) else GptqLoader(scheme)
        if packed := tensors.headers.get(f"{prefix}.weight_packed"):
            return Fp4Loader(scheme, "weight_packed") if packed.dtype == "U8" else PackedIntegerLoader(scheme)

        weight = tensors.headers.get(f"{prefix}.weight")
        if weight is None:
            raise StartupError(f"The checkpoint has no tensor {prefix}.weight, nor weight_packed, qweight or q_weight")
        if weight.dtype in FP8_ENCODINGS:
            return Fp8Loader(scheme)
        if _holds_fp4_pairs(weight, shape):
            return Fp4Loader(scheme, "weight")
        if weight.dtype in SIGNED_DTYPES:
            return PlainIntegerLoader(scheme)
        return UnquantizedLoader()

    def _is_awq(self, qweight: Header, shape: Shape) -> bool:
        """Tells AWQ from GPTQ, whose tensors have the same names. If neither's shape fits, the config decides."""
        out_features, in_features = shape
        # AWQ packs the outputs, as [inputs, words]. GPTQ packs the inputs, as [words, outputs].
        fits_awq = qweight.shape[:1] == (in_features,)
        fits_gptq = qweight.shape[1:] == (out_features,)
        return fits_awq or (self._method == "awq" and not fits_gptq)


def _holds_fp4_pairs(weight: Header, shape: Shape) -> bool:
    out_features, in_features = shape
    # DeepSeek-V4 labels its pairs of FP4 codes as I8, so only the halved width tells them from int8 codes.
    is_half_width = weight.shape == (out_features, NIBBLES.num_words(in_features))
    return weight.dtype == "U8" or (weight.dtype == "I8" and is_half_width)


def _calibration_tensors(tensors: Tensors, prefix: str) -> tuple[str, ...]:
    """Returns the names of the activation and KV cache scales that count as this layer's."""
    names = _module_scales(tensors, prefix)
    parent, _, layer = prefix.rpartition(".")
    # The scales of an attention module as a whole are counted with its output projection.
    if layer in _ATTENTION_OUTPUT_PROJECTIONS:
        names += tensors.present(parent, _ATTENTION_SCALES)
        for owner in _ATTENTION_SCALE_OWNERS:
            # A child that has weights is a layer, and counts its own scales.
            if not tensors.present(f"{parent}.{owner}", _WEIGHT_SUFFIXES):
                names += _module_scales(tensors, f"{parent}.{owner}")
    return names


def _module_scales(tensors: Tensors, prefix: str) -> tuple[str, ...]:
    return tensors.present(prefix, _ACTIVATION_SCALES + _ATTENTION_SCALES + _KV_CACHE_OFFSETS)
