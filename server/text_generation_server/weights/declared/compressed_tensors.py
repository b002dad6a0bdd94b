"""The config of compressed-tensors, as llm-compressor and LightCompress write it."""

import re
from collections.abc import Iterator

from text_generation_kernels.layouts import Shape
from text_generation_server.checkpoint.config import Config
from text_generation_server.weights.declared.scheme import Scheme, group_block, pattern, word

_FORMATS = (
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
_LAST_RELEASE_WITHOUT_STRADDLING = (0, 13)


class CompressedTensors:
    """Gives a layer the scheme of its closest target: its name, else a pattern, else its class."""

    def __init__(self, config: Config) -> None:
        if config.values.get("transform_config"):
            raise config.refusal("transform_config", "is set, and rotations are not supported")
        # With the format "dense" it only notes how many weights happen to be zero. They are stored like any others.
        if config.values.get("sparsity_config") and config.section("sparsity_config").values.get("format") != "dense":
            raise config.refusal("sparsity_config", "is set, and sparse storage is not supported")
        stored_as = word(config, "format", _FORMATS, "mixed-precision")
        release = tuple(map(int, re.findall(r"\d+", str(config.values.get("version", "")))[:2]))
        straddle = not release or release > _LAST_RELEASE_WITHOUT_STRADDLING

        self._targets: dict[str, Scheme] = {}
        self._patterns: list[tuple[re.Pattern[str], Scheme]] = []
        groups = config.section("config_groups")
        for group in map(groups.section, groups.values):
            scheme = _scheme(group.section("weights"), word(group, "format", _FORMATS, stored_as), straddle)
            self._targets |= dict.fromkeys(_names(group, "targets"), scheme)
            self._patterns += [(names, scheme) for names in _patterns(group, "targets")]
        self._patterns.sort(key=lambda target: target[0].pattern)
        self._ignored, self._ignored_patterns = set(_names(config, "ignore")), list(_patterns(config, "ignore"))

    def __call__(self, layer: str) -> Scheme:
        kind = "Embedding" if layer.endswith("embed_tokens") else "Linear"
        if {layer, kind} & self._ignored or any(names.match(layer) for names in self._ignored_patterns):
            return Scheme()
        matches = (scheme for names, scheme in self._patterns if names.match(layer))
        return self._targets.get(layer) or next(matches, None) or self._targets.get(kind, Scheme())


def _scheme(weights: Config, stored_as: str, straddle: bool) -> Scheme:
    integer = word(weights, "type", ["int", "float"], "int") == "int"
    bits = weights.integer("num_bits", 8)
    if bits not in (range(2, 9) if integer else (4, 8)):
        raise weights.refusal("num_bits", "is not supported. Supported: 2 to 8 for int, 4 and 8 for float")
    strategy = word(weights, "strategy", _STRATEGIES, "group")
    needs = {
        "weight_zero_point": not weights.flag("symmetric", True),
        "weight_g_idx": weights.values.get("actorder") in ("group", "dynamic", True),
    }
    return Scheme(
        bits if integer else None,
        _block(weights) if strategy == "block" else group_block(weights),
        promised=tuple(suffix for suffix, needed in needs.items() if needed),
        codes_straddle=straddle,
        uncompressed=stored_as == "dense",
    )


def _block(weights: Config) -> Shape:
    if written := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", str(weights.values.get("block_structure"))):
        return int(written[1]), int(written[2])
    rows, columns = weights.integers("block_structure", 2, default=[128, 128])
    return rows, columns


def _names(config: Config, name: str) -> list[str]:
    names = config.values.get(name, [])
    if not isinstance(names, list) or not all(isinstance(item, str) for item in names):
        raise config.refusal(name, "must be a list of names")
    return names


def _patterns(config: Config, name: str) -> Iterator[re.Pattern[str]]:
    return (pattern(config, name, item.removeprefix("re:")) for item in _names(config, name) if item.startswith("re:"))
