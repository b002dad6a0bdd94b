"""Finding the quantisation config, and reading the dialect that its `quant_method` names."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from text_generation_server.checkpoint.config import Config, read_json
from text_generation_server.checkpoint.files import QUANTIZATION_FILES
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.compressed_tensors import CompressedTensors
from text_generation_server.weights.declared.scheme import Scheme, Schemes, group_block, pattern, word

_MODELOPT_ALGORITHMS = (
    "fp8",
    "fp8_per_channel_per_token",
    "fp8_pb_wo",
    "mxfp8",
    "nvfp4",
    "w4a16_nvfp4",
    "mixed_precision",
)


class Declared(NamedTuple):
    method: str | None
    schemes: Schemes


def read_declared(config: Config, folder: Path | None) -> Declared:
    """Refuses the schemes whose tensors would pass for those of a supported one."""
    # Where there are both, the second was inherited from the model that the first's writer started from.
    own = next(
        (config.section(key) for key in ("compression_config", "quantization_config") if config.values.get(key)), None
    )
    files = {method: folder / name for name, method in QUANTIZATION_FILES.items()} if folder else {}
    sides = {method: file for method, file in files.items() if file.is_file()}
    if own is None:
        if not sides:
            return Declared(None, lambda _: Scheme())
        implied, file = next(iter(sides.items()))
        own = _read_side_file(file).with_defaults({"quant_method": implied})
    elif "quant_algo" in own:
        own = own.with_defaults({"quant_method": "modelopt"})
    method = word(own, "quant_method", _DIALECTS)
    if method == "gptq" and method in sides:
        # A tool that rewrites config.json may drop the zero points' convention, which nothing else tells.
        own = own.with_defaults(_read_side_file(sides[method]).values)
    return Declared(method, _DIALECTS[method](own))


class _SideFile(Config):
    def refusal(self, name: str, reason: str) -> StartupError:
        return StartupError(str(super().refusal(name, reason)).removeprefix("config.json: "))


def _read_side_file(file: Path) -> Config:
    settings = _SideFile(read_json(file), f"{file.name}: ")
    return settings.section("quantization") if "quantization" in settings else settings


def _fp8(config: Config) -> Schemes:
    scheme = Scheme()
    if "weight_block_size" in config:
        rows, columns = config.integers("weight_block_size", 2)
        scheme = Scheme(block=(rows, columns))
    return lambda _: scheme


def _gptq(config: Config) -> Schemes:
    formats = [word(config, name, ["gptq", "gptq_v2"]) for name in ("checkpoint_format", "format") if name in config]
    word(config, "pack_dtype", ["int32"], "int32")
    for name in ("is_marlin_format", "rotation", "adapter"):
        if config.values.get(name):
            raise config.refusal(name, "is not supported")

    def scheme(settings: Config) -> Scheme:
        bits = settings.integer("bits", 4)
        if bits not in (2, 3, 4, 8):
            raise settings.refusal("bits", "is not supported. Supported: 2, 3, 4, 8")
        return Scheme(
            bits,
            group_block(settings),
            promised=("g_idx",) if settings.flag("desc_act") else (),
            zeros_less_one=formats[:1] != ["gptq_v2"],
        )

    usual, dynamic = scheme(config), config.section("dynamic")
    # A layer that "-:" excludes has plain weights, and needs no scheme.
    overrides = [
        (pattern(config, "dynamic", key.removeprefix("+:")), scheme(dynamic.section(key).with_defaults(config.values)))
        for key in dynamic.values
        if not key.startswith("-:")
    ]
    return lambda layer: next((override for names, override in overrides if names.match(layer)), usual)


def _awq(config: Config) -> Schemes:
    for name in ("version", "format"):
        word(config, name, ["gemm"], "gemm")
    for name in ("bits", "w_bit"):
        if config.integer(name, 4) != 4:
            raise config.refusal(name, "is not supported. Supported: 4")
    scheme = Scheme(4, group_block(config) or group_block(config, "q_group_size"))
    return lambda _: scheme


def _modelopt(config: Config) -> Schemes:
    def scheme(settings: Config) -> Scheme:
        # With no algorithm, only the KV cache was quantised.
        word(settings, "quant_algo", _MODELOPT_ALGORITHMS, "fp8")
        return Scheme(block=group_block(settings))

    usual, layers = scheme(config), config.section("quantized_layers")
    schemes = {layer: scheme(layers.section(layer)) for layer in layers.values}
    return lambda layer: schemes.get(layer, usual)


_DIALECTS: dict[str, Callable[[Config], Schemes]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    # Its tensors tell everything.
    "exl2": lambda _: lambda _: Scheme(),
    "compressed-tensors": CompressedTensors,
    "modelopt": _modelopt,
}
