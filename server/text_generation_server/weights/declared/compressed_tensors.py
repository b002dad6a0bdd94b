"""Parses the quantisation config of compressed-tensors, as llm-compressor and LightCompress write it."""

import re

from text_generation_kernels.layouts import Shape
from text_generation_server.checkpoint.config import Config
from text_generation_server.weights.declared.scheme import LayerScheme, compile_pattern, read_group_block

_COMPRESSION_FORMATS = (
    "dense",
    "float-quantized",
    "naive-quantized",
    "int-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
# Up to this release, the library padded each word rather than let a packed code span two of them.
_LAST_RELEASE_WITHOUT_STRADDLING = (0, 13)


class CompressedTensorsSchemes:
    """The `SchemeLookup` of a compressed-tensors config.

    A layer gets the scheme of the target that matches it best: its own name, else a pattern, else its module's class.
    """

    def __init__(self, config: Config) -> None:
        _check_supported(config)
        default_format = config.choice_ignoring_case("format", _COMPRESSION_FORMATS, "mixed-precision")
        codes_straddle = _codes_straddle(config)

        self._schemes_by_name: dict[str, LayerScheme] = {}
        schemes_by_pattern: dict[re.Pattern[str], LayerScheme] = {}
        groups = config.section("config_groups")
        for group_name in groups.values:
            group = groups.section(group_name)
            weights = group.section("weights")
            compression_format = group.choice_ignoring_case("format", _COMPRESSION_FORMATS, default_format)
            scheme = _parse_scheme(weights, compression_format, codes_straddle)
            for name in _read_names(group, "targets"):
                self._schemes_by_name[name] = scheme
            for pattern in _read_patterns(group, "targets"):
                schemes_by_pattern.setdefault(pattern, scheme)
        # Patterns are tried in alphabetical order, so that the order of the groups does not matter.
        patterns = sorted(schemes_by_pattern, key=lambda regex: regex.pattern)
        self._schemes_by_pattern = {pattern: schemes_by_pattern[pattern] for pattern in patterns}

        self._ignored_names = set(_read_names(config, "ignore"))
        self._ignored_patterns = _read_patterns(config, "ignore")

    def __call__(self, layer: str) -> LayerScheme:
        module_class = "Embedding" if layer.endswith("embed_tokens") else "Linear"
        if layer in self._ignored_names or module_class in self._ignored_names:
            return LayerScheme()
        if any(pattern.match(layer) for pattern in self._ignored_patterns):
            return LayerScheme()
        if layer in self._schemes_by_name:
            return self._schemes_by_name[layer]
        for pattern, scheme in self._schemes_by_pattern.items():
            if pattern.match(layer):
                return scheme
        return self._schemes_by_name.get(module_class, LayerScheme())


def _check_supported(config: Config) -> None:
    if config.values.get("transform_config"):
        raise config.refusal("transform_config", "is set, and rotations are not supported")
    # A sparsity config of the format "dense" only notes how many weights are zero. They are stored like any others.
    if config.values.get("sparsity_config") and config.section("sparsity_config").values.get("format") != "dense":
        raise config.refusal("sparsity_config", "is set, and sparse storage is not supported")


def _codes_straddle(config: Config) -> bool:
    """Tells from the library's version whether a packed code may span two words. No version counts as a recent one."""
    numbers = re.findall(r"\d+", str(config.values.get("version", "")))
    release = tuple(int(number) for number in numbers[:2])
    return not release or release > _LAST_RELEASE_WITHOUT_STRADDLING


def _parse_scheme(weights: Config, compression_format: str, codes_straddle: bool) -> LayerScheme:
    is_integer = weights.choice_ignoring_case("type", ["int", "float"], "int") == "int"
    bits = weights.integer("num_bits", 8)
    supported_bits = range(2, 9) if is_integer else (4, 8)
    if bits not in supported_bits:
        raise weights.refusal("num_bits", "is not supported. Supported: 2 to 8 for int, 4 and 8 for float")
    strategy = weights.choice_ignoring_case("strategy", _STRATEGIES, "group")

    required_suffixes = []
    if not weights.flag("symmetric", True):
        required_suffixes.append("weight_zero_point")
    if weights.values.get("actorder") in ("group", "dynamic", True):
        required_suffixes.append("weight_g_idx")
    return LayerScheme(
        bits=bits if is_integer else None,
        block=_read_block_structure(weights) if strategy == "block" else read_group_block(weights),
        required_suffixes=tuple(required_suffixes),
        codes_straddle=codes_straddle,
        uncompressed=compression_format == "dense",
    )


def _read_block_structure(weights: Config) -> Shape:
    """Reads a block shape that is written as "128x128" or as [128, 128]."""
    text = str(weights.values.get("block_structure"))
    if match := re.fullmatch(r"(?P<rows>[1-9]\d*)x(?P<columns>[1-9]\d*)", text):
        return int(match["rows"]), int(match["columns"])
    rows, columns = weights.integers("block_structure", 2, default=[128, 128])
    return rows, columns


def _read_names(config: Config, key: str) -> list[str]:
    names = config.values.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise config.refusal(key, "must be a list of names")
    return names


def _read_patterns(config: Config, key: str) -> list[re.Pattern[str]]:
    """Reads the items of a list of names that are regular expressions, which start with "re:"."""
    patterns = [name.removeprefix("re:") for name in _read_names(config, key) if name.startswith("re:")]
    return [compile_pattern(config, key, pattern) for pattern in patterns]
