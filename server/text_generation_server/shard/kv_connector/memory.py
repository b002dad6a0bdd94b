"""Copying whole blocks between the KV cache's tensors and the host's memory, whatever their shapes and device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from text_generation_server.layers.kv_cache_spec import KVCacheSpec
from text_generation_server.shard.step import KeyedBlock


class BlockMemory:
    """The KV cache as blocks of bytes. A block's bytes are its part of each of its pool's tensors, end to end.

    Any thread may copy a block that no running step writes to.
    """

    def __init__(self, specs: Sequence[KVCacheSpec], tensors: Sequence[Tensor]) -> None:
        self._device = tensors[0].device
        # Each tensor is viewed as [blocks, bytes]. The key is true for the sliding-window pool.
        self._pools: dict[bool, list[Tensor]] = {False: [], True: []}
        for spec, tensor in zip(specs, tensors, strict=True):
            self._pools[bool(spec.sliding_window)].append(tensor.view(torch.uint8).view(len(tensor), -1))
        self._widths = {pool: [rows.shape[1] for rows in views] for pool, views in self._pools.items()}
        # On a stream of their own, the copies overlap the steps' kernels.
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def block_bytes(self, is_sliding_window: bool) -> int:
        return sum(self._widths[is_sliding_window])

    def order_after_steps(self) -> None:
        """Makes later copies wait for the kernels that this thread has launched so far. It does not wait itself."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def read(self, block: KeyedBlock) -> Tensor:
        """Returns a copy of the block's bytes, on the host."""
        parts = [rows[block.block_id] for rows in self._pools[block.is_sliding_window]]
        # If every layer has a sliding window, the full-attention pool has no tensors.
        if not parts:
            return torch.empty(0, dtype=torch.uint8)
        with self._on_stream():
            return torch.cat(parts).cpu()

    def write(self, block: KeyedBlock, data: Tensor) -> None:
        """Fills the block, and returns once a step can read it."""
        with self._on_stream():
            parts = data.to(self._device).split_with_sizes(self._widths[block.is_sliding_window])
            for rows, part in zip(self._pools[block.is_sliding_window], parts, strict=True):
                rows[block.block_id].copy_(part)
        if self._stream is not None:
            self._stream.synchronize()

    def _on_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
