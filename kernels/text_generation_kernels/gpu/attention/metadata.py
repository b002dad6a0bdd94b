"""The triton back end's attention metadata: a step's chunks, and their split-KV plans on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from text_generation_kernels.backend import Chunk
from text_generation_kernels.gpu.attention.split_kv import PlanConfig, PlanSizes, make_plan
from text_generation_kernels.gpu.transfer import pinned_copy, upload

_PADDING_CHUNK = Chunk(start=0, length=1, block_table=())


class TritonAttentionMetadata:
    """The attention metadata of one forward pass. A plan is made for the first layer that needs it, and then reused."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self.chunks = chunks
        # Each value of `is_decode` that needs a launch: False for chunks of several tokens, and True for those of one.
        self.launch_kinds = sorted({chunk.length == 1 for chunk in chunks})
        self.has_consecutive_blocks = all(
            isinstance(chunk.block_table, range) and chunk.block_table.step == 1 for chunk in chunks
        )
        self._device = device
        self._plans: dict[PlanConfig, tuple[Tensor, PlanSizes]] = {}

    def plan(self, config: PlanConfig) -> tuple[Tensor, PlanSizes]:
        if config not in self._plans:
            self._plans[config] = self._create_plan(config)
        return self._plans[config]

    def _create_plan(self, config: PlanConfig) -> tuple[Tensor, PlanSizes]:
        values, sizes = make_plan(self.chunks, config)
        return upload(values, torch.int32, self._device), sizes


class GraphAttentionMetadata(TritonAttentionMetadata):
    """The attention metadata of a CUDA graph. Its plans keep their size and address, and are refilled for a replay."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        super().__init__(chunks, device)
        # A replay may bring any block tables.
        self.has_consecutive_blocks = False

    def refill(self, chunks: Sequence[Chunk]) -> None:
        """Rewrites every plan for `chunks`, which are padded to the number that was captured."""
        padding = [_PADDING_CHUNK] * (len(self.chunks) - len(chunks))
        padded_chunks = [*chunks, *padding]
        for config, (plan, sizes) in self._plans.items():
            self._fill(plan, padded_chunks, config, sizes)

    def _create_plan(self, config: PlanConfig) -> tuple[Tensor, PlanSizes]:
        sizes = PlanSizes.for_graph(self.chunks, config)
        plan = torch.empty(sizes.block_tables_offset + sizes.num_block_ids, dtype=torch.int32, device=self._device)
        self._fill(plan, self.chunks, config, sizes)
        return plan, sizes

    def _fill(self, plan: Tensor, chunks: Sequence[Chunk], config: PlanConfig, sizes: PlanSizes) -> None:
        values, _ = make_plan(chunks, config, sizes)
        plan[: len(values)].copy_(pinned_copy(values, torch.int32, self._device), non_blocking=True)
