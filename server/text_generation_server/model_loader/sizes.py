"""The memory that a rank's weights will take, from a dry run."""

import math

from text_generation_server.checkpoint.memory import WeightGroup
from text_generation_server.checkpoint.placement import ShardWeights
from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.model_loader.dry_run import DryRunResult, MatrixInfo
from text_generation_server.weights.read_buffers import buffer_bytes

# Packing pads the matrices, and holds some scales in more bits than their format does, above all GGUF's.
_UNQUANTIZED_OVERHEAD, _QUANTIZED_OVERHEAD, _GGUF_OVERHEAD = 1.01, 1.04, 1.06
# A byte for each code, and room for the scales.
_UNPACKED_BYTES_PER_WEIGHT = 1.25
# Packing holds scales in float32 for a moment, and a format may have one for each 16 weights.
_WEIGHTS_PER_SCALE_BYTE = 4


def shard_weights(dry_run: DryRunResult, quantize: Quantize | None = None, is_unpacked: bool = False) -> ShardWeights:
    """`quantize` is what will be applied while loading, and `is_unpacked` says that each code will take a byte."""

    def memory_bytes(matrix: MatrixInfo) -> int:
        quantized_as = None if matrix.role == "stored" else matrix.role
        group = WeightGroup(math.prod(matrix.shape), matrix.stored_bytes, quantized_as)
        packed_bytes = group.shard(matrix.num_local_weights).memory_bytes(quantize)
        if Quantize.GGUF in matrix.format.aliases:
            packed_bytes *= _GGUF_OVERHEAD
        else:
            is_quantized = matrix.format.aliases or (quantize and quantized_as)
            packed_bytes *= _QUANTIZED_OVERHEAD if is_quantized else _UNQUANTIZED_OVERHEAD
        return math.ceil(max(packed_bytes, is_unpacked * _UNPACKED_BYTES_PER_WEIGHT * matrix.num_local_weights))

    def read_bytes(matrix: MatrixInfo) -> int:
        # A shard of the inputs is copied out of whole rows, and quantising makes a byte for each weight.
        is_cut = matrix.local_shape[1] < matrix.shape[1]
        copied_bytes = matrix.stored_bytes * matrix.num_local_weights // math.prod(matrix.shape) if is_cut else 0
        code_bytes = matrix.num_local_weights if quantize and matrix.role != "stored" else 0
        return (
            buffer_bytes(_stored_row_bytes(matrix))
            + copied_bytes
            + code_bytes
            + matrix.num_local_weights // _WEIGHTS_PER_SCALE_BYTE
        )

    # A tied head shares the embedding's memory, unless it is quantised.
    matrices = dry_run.matrices if quantize else dry_run.distinct_matrices
    routed = [matrix for expert in dry_run.routed_experts for matrix in expert]
    expert_bytes = [sum(map(memory_bytes, expert)) for expert in dry_run.routed_experts]
    routed_prefixes = {matrix.prefix for matrix in routed}
    loaded_bytes = peak_load_bytes = 0
    for matrix in matrices:
        if matrix.prefix not in routed_prefixes:
            loaded_bytes += memory_bytes(matrix)
            peak_load_bytes = max(peak_load_bytes, loaded_bytes + read_bytes(matrix))
    return ShardWeights(
        resident_bytes=loaded_bytes + dry_run.other_bytes,
        expert_bytes=sum(expert_bytes),
        stored_expert_bytes=sum(map(_stored_row_bytes, routed)),
        largest_expert_bytes=max(expert_bytes, default=0),
        read_bytes=max(map(read_bytes, routed), default=0),
        peak_load_bytes=peak_load_bytes,
    )


def _stored_row_bytes(matrix: MatrixInfo) -> int:
    """Returns the stored size of the rows that a rank has some of."""
    return matrix.stored_bytes * matrix.local_shape[0] // matrix.shape[0]
