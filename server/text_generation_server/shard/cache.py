"""The paged cache's memory. Which block holds what is the router's business."""

import torch

from text_generation_kernels.backend import Backend
from text_generation_server.layers.step import LayerCache
from text_generation_server.models.decoder import Decoder

BLOCK_SIZE = 32


def allocate(model: Decoder, backend: Backend, blocks: int) -> list[LayerCache]:
    """Left uninitialised, so that on a CPU a block takes no memory until it is used."""
    return [
        [
            torch.empty(blocks, heads, BLOCK_SIZE, width, dtype=backend.cache_dtype, device=backend.device)
            for heads, width in layer
        ]
        for layer in model.cache_shapes
    ]
