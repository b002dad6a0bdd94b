"""Plans a conversion: decides what becomes of every tensor. It uses the headers, so refusals come before any work."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from text_generation_server.checkpoint.config import stored_dtype
from text_generation_server.checkpoint.gguf.types import BLOCK_SIZES
from text_generation_server.checkpoint.safetensors_headers import FLOATS, SAFETENSORS_FLOATS
from text_generation_server.commands.quantize.jobs import CopyJob, DequantizeJob, Job, QuantizeJob
from text_generation_server.commands.quantize.layer_encoding import encoding_for
from text_generation_server.commands.quantize.options import LayerPattern, Scheme, Target
from text_generation_server.commands.quantize.safetensors_writer import TensorSpec
from text_generation_server.commands.quantize.up_projection import join_up_projections
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.dry_run import MatrixInfo, dry_run_model
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.gptq import zero_biases

_LM_HEAD = "lm_head"
# A tensor of one of these dtypes, or of GGUF's blocks, has the shape of its matrix.
_UNPACKED_DTYPES = (*FLOATS, "F8_E4M3", "F8_E5M2", *(name for name, block in BLOCK_SIZES.items() if block.weights > 1))
# vLLM and SGLang fuse some projections into one matrix. This maps each of them to the first of its set.
_FUSED_WITH = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "kv_a_proj_with_mqa": "q_a_proj",
    "kv_proj": "q_a_proj",
    "wkv": "wq_a",
    "w3": "w1",
}


class SkipReason(Enum):
    """The reason why a matrix is left unquantised. The values are phrases for the summary."""

    SENSITIVE = "as embeddings, routers and heads always are"
    IGNORED = "by --ignore"
    INDIVISIBLE_WIDTH = "because the scheme's group size does not divide their input width"
    UNQUANTIZED_IN_SOURCE = "as in the FP8 source"


@dataclass(frozen=True)
class ConversionPlan:
    """The jobs of a conversion, in the order in which they are written, and what the summary says about them."""

    jobs: list[Job]
    quantized: list[MatrixInfo]
    # The layers that are left unquantised, by name.
    unquantized: dict[str, SkipReason]
    # The names of the formats of the source's quantised layers.
    source_formats: list[str]


def make_plan(source: ModelSource, target: Target, ignore: Sequence[LayerPattern]) -> ConversionPlan:
    dry_run = dry_run_model(source, Ranks())
    served = dry_run.distinct_matrices
    stored = [*served, *_unserved_matrices(source, served)]
    matrices = join_up_projections(stored)

    _check_patterns_match(ignore, matrices)
    unquantized = _choose_unquantized(matrices, target, ignore)
    quantized = [matrix for matrix in matrices if matrix.prefix not in unquantized]
    if not quantized:
        reasons = " or ".join(reason.value for reason in SkipReason if reason in unquantized.values())
        raise StartupError(f"--scheme {target.scheme} would quantise nothing: every matrix is left alone, {reasons}")

    jobs = _layer_jobs(source, matrices, quantized, target)
    # Tensors that belong to no matrix, such as norms and biases, are copied. The exception is AutoGPTQ's all-zero
    # biases, which readers skip only beside GPTQ's codes.
    not_copied = {name for matrix in matrices for name in matrix.format.tensors}
    not_copied.update(zero_biases(source.open_tensors(), dry_run.skipped))
    jobs |= {name: _copy_job(source, name) for name in source.headers if name not in not_copied}

    return ConversionPlan(
        jobs=[jobs[name] for name in sorted(jobs, key=_natural_sort_key)],
        quantized=quantized,
        unquantized=unquantized,
        source_formats=sorted({matrix.format.name for matrix in stored if _is_quantized(matrix)}),
    )


def _layer_jobs(
    source: ModelSource, matrices: Sequence[MatrixInfo], quantized: Sequence[MatrixInfo], target: Target
) -> dict[str, Job]:
    """Returns a job for each matrix, by its layer's name."""
    fused_sets: defaultdict[str, list[MatrixInfo]] = defaultdict(list)
    for matrix in quantized:
        fused_sets[_fused_set_name(matrix)].append(matrix)
    encoding = encoding_for(target)
    jobs: dict[str, Job] = {}
    for matrix in quantized:
        jobs[matrix.prefix] = QuantizeJob(matrix, encoding, tuple(fused_sets[_fused_set_name(matrix)]))

    float_dtype = SAFETENSORS_FLOATS.get(stored_dtype(source.config.values), "BF16")
    for matrix in matrices:
        if matrix.prefix in jobs:
            continue
        if _is_quantized(matrix):
            jobs[matrix.prefix] = DequantizeJob(matrix, float_dtype)
        elif f"{matrix.prefix}.weight" not in source.headers:
            # A matrix that is joined from two tensors cannot be copied, but it keeps their dtype.
            jobs[matrix.prefix] = DequantizeJob(matrix, matrix.format.name)
        else:
            # Only the weight is copied. Any scales beside it belong to the source's quantisation config.
            jobs[matrix.prefix] = _copy_job(source, f"{matrix.prefix}.weight")
    return jobs


def _copy_job(source: ModelSource, name: str) -> CopyJob:
    header = source.headers[name]
    return CopyJob(name, TensorSpec(header.dtype, header.shape))


def _check_patterns_match(ignore: Sequence[LayerPattern], matrices: Collection[MatrixInfo]) -> None:
    layers = {_LM_HEAD, *(matrix.prefix for matrix in matrices)}
    for pattern in ignore:
        if not any(pattern.matches(layer) for layer in layers):
            example = next(matrix.prefix for matrix in matrices if matrix.role == "linear")
            raise StartupError(f"--ignore {pattern.text!r} matches no layer. Layers have names such as {example}")


def _choose_unquantized(
    matrices: Collection[MatrixInfo], target: Target, ignore: Sequence[LayerPattern]
) -> dict[str, SkipReason]:
    group_size = encoding_for(target).group_size
    # Converting FP8 to MXFP8 should lose nothing, so it must not round a layer that the source did not.
    is_fp8_to_mxfp8 = target.scheme is Scheme.MXFP8 and any("fp8" in matrix.format.aliases for matrix in matrices)
    # A tied head has no tensor, but other engines still build the layer and must be told to leave it.
    reasons = {_LM_HEAD: SkipReason.SENSITIVE}
    for matrix in matrices:
        _, in_features = matrix.shape
        if matrix.role != "linear":
            reasons[matrix.prefix] = SkipReason.SENSITIVE
        elif any(pattern.matches(matrix.prefix) for pattern in ignore):
            reasons[matrix.prefix] = SkipReason.IGNORED
        elif group_size and in_features % group_size != 0:
            reasons[matrix.prefix] = SkipReason.INDIVISIBLE_WIDTH
        elif is_fp8_to_mxfp8 and not _is_quantized(matrix):
            reasons[matrix.prefix] = SkipReason.UNQUANTIZED_IN_SOURCE
    return {name: reasons[name] for name in sorted(reasons, key=_natural_sort_key)}


def _unserved_matrices(source: ModelSource, served: Collection[MatrixInfo]) -> Iterator[MatrixInfo]:
    """Yields the matrices of the layers that the model skips, such as MTP's. Other engines run them."""
    served_by_local_name = {_name_within_layer(matrix.prefix): matrix for matrix in served}
    stored_prefixes = {name.rpartition(".")[0] for name in source.headers}
    served_prefixes = {matrix.prefix for matrix in served}
    tensors = source.open_tensors()
    for prefix in sorted(stored_prefixes - served_prefixes):
        counterpart = served_by_local_name.get(_name_within_layer(prefix))
        weight = source.headers.get(f"{prefix}.weight")
        if weight and len(weight.shape) == 2 and weight.dtype in _UNPACKED_DTYPES:
            out_features, in_features = weight.shape
            shape = (out_features, in_features)
        elif counterpart:
            # Packed codes do not show the matrix's shape, but the same projection in a served layer does.
            shape = counterpart.shape
        else:
            continue
        layer_format = source.loader.describe(tensors, prefix, shape)
        stored_bytes = sum(source.headers[name].nbytes for name in layer_format.tensors)
        role = counterpart.role if counterpart else "stored"
        yield MatrixInfo(prefix, role, shape, layer_format, stored_bytes, local_shape=(0, 0))


def _is_quantized(matrix: MatrixInfo) -> bool:
    return bool(matrix.format.aliases)


def _name_within_layer(prefix: str) -> str:
    """Turns "model.layers.3.mlp.up_proj" into "mlp.up_proj"."""
    return re.sub(r"^(model\.)?(layers|mtp)\.\d+\.", "", prefix)


def _fused_set_name(matrix: MatrixInfo) -> str:
    parent, _, name = matrix.prefix.rpartition(".")
    return f"{parent}.{_FUSED_WITH.get(name, name)}"


def _natural_sort_key(name: str) -> str:
    """Pads the numbers in a name, which puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits.group().zfill(8), name)
