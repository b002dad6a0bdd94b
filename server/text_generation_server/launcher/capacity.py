"""Refuses a model that the host's disk or memory cannot hold, before time is spent on downloading or loading it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from rich.filesize import decimal

from text_generation_server.checkpoint.memory import (
    MIN_SHARD_HEADROOM_BYTES,
    MIN_SHARD_HEADROOM_ON_DISK_BYTES,
    WeightGroup,
    groups_from_file_size,
    min_host_bytes,
    weight_bytes,
)
from text_generation_server.checkpoint.quant_config import LOAD_TIME_VALUES, Quantize
from text_generation_server.system.errors import StartupError


@dataclass(frozen=True)
class Footprint:
    """The disk space and memory that a model's weights need."""

    download_bytes: int
    stored_bytes: int
    # The memory under each `--quantize` that shrinks the weights. It is empty if they are quantised already.
    quantized_bytes: Mapping[Quantize, int] = field(default_factory=dict)
    # If true, the memory is that of the weights without the routed experts.
    has_experts_on_disk: bool = False

    @classmethod
    def of_unquantized(cls, download_bytes: int, groups: Sequence[WeightGroup]) -> Self:
        quantized_bytes = {quantize: weight_bytes(groups, quantize) for quantize in LOAD_TIME_VALUES}
        return cls(download_bytes, weight_bytes(groups), quantized_bytes)

    def memory_bytes(self, quantize: Quantize | None) -> int:
        if quantize is None:
            return self.stored_bytes
        return self.quantized_bytes.get(quantize, self.stored_bytes)


def _published_footprint(file_bytes: int, *, vocab_size: int, hidden_size: int, is_tied: bool) -> Footprint:
    groups = groups_from_file_size(
        file_bytes, "bfloat16", vocab_size=vocab_size, hidden_size=hidden_size, tie_word_embeddings=is_tied
    )
    return Footprint.of_unquantized(file_bytes, groups)


# The error for a model that is too big suggests the first of these that fits.
_SMALLER_MODELS = {
    "deepseek-v2-lite": _published_footprint(31_420_000_000, vocab_size=102_400, hidden_size=2048, is_tied=False),
    "HuggingFaceTB/SmolLM2-135M-Instruct": _published_footprint(
        270_000_000, vocab_size=49_152, hidden_size=576, is_tied=True
    ),
}


@dataclass(frozen=True)
class Capacity:
    """The free disk space and memory of this host. An amount that is not to be checked is infinite."""

    disk_bytes: float
    memory_bytes: float
    num_local_shards: int
    num_hosts: int = 1

    def check(self, name: str, model: Footprint, quantize: Quantize | None) -> None:
        """Refuses a model that does not fit, with an error that says what would."""
        if shortages := self._shortages(model, quantize):
            raise StartupError(f"{name} is too big: it needs {'; and '.join(shortages)}. {self._advice(model)}")

    def has_memory_for(self, model: Footprint, quantize: Quantize | None) -> bool:
        return self._needed_bytes(model, quantize) <= self.memory_bytes

    def _shortages(self, model: Footprint, quantize: Quantize | None) -> list[str]:
        shortages = []
        if model.download_bytes > self.disk_bytes:
            free = decimal(int(self.disk_bytes))
            shortages.append(f"{decimal(model.download_bytes)} more disk space, with {free} free")
        if not self.has_memory_for(model, quantize):
            needed, free = decimal(self._needed_bytes(model, quantize)), decimal(int(self.memory_bytes))
            condition = " even with its routed experts on disk" if model.has_experts_on_disk else ""
            shortages.append(f"{needed} of memory{condition}, with {free} free")
        return shortages

    def _needed_bytes(self, model: Footprint, quantize: Quantize | None) -> int:
        headroom = MIN_SHARD_HEADROOM_ON_DISK_BYTES if model.has_experts_on_disk else MIN_SHARD_HEADROOM_BYTES
        return min_host_bytes(model.memory_bytes(quantize), self.num_local_shards, self.num_hosts, headroom)

    def _fits(self, model: Footprint, quantize: Quantize | None) -> bool:
        return not self._shortages(model, quantize)

    def _advice(self, model: Footprint) -> str:
        fitting_flags = [
            f"--quantize {quantize} ({decimal(size)} of weights)"
            for quantize, size in model.quantized_bytes.items()
            if self._fits(model, quantize)
        ]
        if fitting_flags:
            return f"It would fit with {' or '.join(fitting_flags)}."
        advice = []
        if flags := self._smaller_model_flags():
            advice.append(f"{flags} would fit.")
        if model.download_bytes > self.disk_bytes:
            advice.append("HF_HUB_CACHE puts downloads on another disk.")
        if not advice:
            return f"No model would fit: each shard needs {decimal(MIN_SHARD_HEADROOM_BYTES)} for itself."
        return " ".join(advice)

    def _smaller_model_flags(self) -> str | None:
        for name, model in _SMALLER_MODELS.items():
            if self._fits(model, None):
                return f"--model-id {name}"
            for quantize in model.quantized_bytes:
                if self._fits(model, quantize):
                    return f"--model-id {name} --quantize {quantize}"
        return None
