"""Refusing a model that cannot fit, before time is spent on downloading or loading it."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from text_generation_server.checkpoint.config import stored_dtype
from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.system.errors import StartupError
from text_generation_server.system.resources import available_memory

# Python, torch, activations and a small cache.
_OVERHEAD_PER_SHARD = 10**9
# Codes and their scales, in the order in which they are offered. Under each, the output head is int8.
_BITS_AT_LOAD = {Quantize.FP8: 8, Quantize.INT8: 8.5, Quantize.INT4: 4.5}


@dataclass(frozen=True)
class Footprint:
    """Bytes that a model's weights take."""

    download: int
    # In memory as stored, whatever --dtype says.
    stored: int
    # In memory under each --quantize that changes them. None does, if they are quantised already.
    quantized: Mapping[Quantize, int] = field(default_factory=dict)

    @classmethod
    def of_unquantized(cls, config: Mapping[str, Any], stored: int, download: int) -> "Footprint":
        """Needs only the sizes of the files, so that it is the same before a download and after."""
        width = 4 if stored_dtype(config) == "float32" else 2
        match config:
            case {"vocab_size": int(rows), "hidden_size": int(columns)}:
                embedding = min(rows * columns, stored // width)
            case _:
                embedding = 0
        linear = max(stored // width - embedding * (1 if config.get("tie_word_embeddings") else 2), 0)
        # The embedding stays as stored. A head that is tied to it gets a quantised copy.
        vocabulary = embedding * (width + _BITS_AT_LOAD[Quantize.INT8] / 8)
        sizes = {quantize: round(vocabulary + linear * bits / 8) for quantize, bits in _BITS_AT_LOAD.items()}
        return cls(download, stored, sizes)

    def memory(self, quantize: Quantize | None) -> int:
        return self.quantized.get(quantize, self.stored) if quantize else self.stored


def _published(size: int, **config: int) -> Footprint:
    return Footprint.of_unquantized(config, stored=size, download=size)


# What to offer instead, best first.
_SMALLER_MODELS = {
    "deepseek-v2-lite": _published(31_420_000_000, vocab_size=102_400, hidden_size=2048),
    "HuggingFaceTB/SmolLM2-135M-Instruct": _published(
        270_000_000, vocab_size=49_152, hidden_size=576, tie_word_embeddings=True
    ),
}


def free_disk(folder: Path) -> float:
    disk = shutil.disk_usage(folder)
    # Some network and object-store mounts report no size at all.
    return disk.free if disk.total else math.inf


@dataclass(frozen=True)
class Capacity:
    """Bytes that the machine has free."""

    disk: float
    memory: float
    # On this host, which holds one of `hosts` equal shares of the weights.
    shards: int
    hosts: int = 1

    @classmethod
    def measure(cls, settings: Settings, folder: Path) -> "Capacity":
        memory = available_memory() if settings.runs_on_cpu else math.inf
        return cls(free_disk(folder), memory, len(settings.local_ranks), settings.nnodes)

    def check(self, name: str, model: Footprint, quantize: Quantize | None) -> None:
        if shortages := self._shortages(model, quantize):
            raise StartupError(f"{name} is too big: it needs {'; and '.join(shortages)}. {self._advice(model)}")

    def _shortages(self, model: Footprint, quantize: Quantize | None) -> list[str]:
        memory = model.memory(quantize) // self.hosts + self.shards * _OVERHEAD_PER_SHARD
        needs = [("more disk space", model.download, self.disk), ("of memory", memory, self.memory)]
        return [f"{decimal(need)} {what}, with {decimal(int(free))} free" for what, need, free in needs if need > free]

    def _advice(self, model: Footprint) -> str:
        if fitting := [quantize for quantize in model.quantized if not self._shortages(model, quantize)]:
            flags = (f"--quantize {quantize} ({decimal(model.memory(quantize))} of weights)" for quantize in fitting)
            return f"It would fit with {' or '.join(flags)}."
        options = [f"{option} would fit." for option in self._smaller_models()[:1]]
        if model.download > self.disk:
            options.append("HF_HUB_CACHE puts downloads on another disk.")
        return " ".join(options) or f"No model would fit: each shard needs {decimal(_OVERHEAD_PER_SHARD)} for itself."

    def _smaller_models(self) -> list[str]:
        return [
            f"--model-id {name}" + (f" --quantize {quantize}" if quantize else "")
            for name, model in _SMALLER_MODELS.items()
            for quantize in (None, *model.quantized)
            if not self._shortages(model, quantize)
        ]
