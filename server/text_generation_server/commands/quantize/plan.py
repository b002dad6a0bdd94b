"""Deciding from the headers what becomes of every tensor, so that whatever is refused is refused at once."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from text_generation_server.checkpoint.config import stored_dtype
from text_generation_server.commands.quantize.jobs import Copy, Decode, Job, Quantize
from text_generation_server.commands.quantize.layer_encoding import recipe_for
from text_generation_server.commands.quantize.options import LayerPattern, Scheme, Target
from text_generation_server.commands.quantize.safetensors_writer import Spec
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.dry_run import Matrix, survey
from text_generation_server.model_loader.source import Source
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.gptq import zero_biases
from text_generation_server.weights.tensors import FLOATS, SAFETENSORS_FLOATS, Tensors

_HEAD = "lm_head"
# Projections that vLLM and SGLang join into one matrix, each with the first of its set.
_FUSED_WITH = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "kv_a_proj_with_mqa": "q_a_proj",
    "kv_proj": "q_a_proj",
    "wkv": "wq_a",
    "w3": "w1",
}


class Reason(Enum):
    """Why a matrix is not quantised."""

    SENSITIVE = "as embeddings, routers and heads always are"
    IGNORED = "by --ignore"
    RAGGED = "because the scheme's group size does not divide their input width"
    PLAIN_IN_SOURCE = "as in the FP8 source"


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    quantized: list[Matrix]
    left_alone: dict[str, Reason]
    # The formats of the source's quantised layers.
    source_formats: list[str]


def make_plan(source: Source, target: Target, ignore: Sequence[LayerPattern]) -> Plan:
    surveyed = survey(source, Ranks())
    matrices = {matrix.prefix: matrix for matrix in surveyed.matrices}
    matrices |= {matrix.prefix: matrix for matrix in _unserved_matrices(source, matrices.values())}
    left_alone = _left_alone(matrices.values(), target, ignore)
    quantized = [matrix for prefix, matrix in matrices.items() if prefix not in left_alone]
    if not quantized:
        reasons = " or ".join(reason.value for reason in Reason if reason in left_alone.values())
        raise StartupError(f"--scheme {target.scheme} would quantise nothing: every matrix is left alone, {reasons}")

    fused = defaultdict[str, list[Matrix]](list)
    for matrix in quantized:
        fused[_fused_name(matrix)].append(matrix)
    recipe, dtype = recipe_for(target), stored_dtype(source.config.values)
    jobs: dict[str, Job] = {
        name: Copy(name, Spec(header.dtype, header.shape)) for name, header in source.headers.items()
    }
    for prefix, matrix in matrices.items():
        # Even of a plain layer only the weights are kept: scales beside them belong to the source's config.
        copies = {name: jobs.pop(name) for name in matrix.format.tensors}
        if prefix not in left_alone:
            jobs[prefix] = Quantize(matrix, recipe, tuple(fused[_fused_name(matrix)]))
        elif matrix.format.aliases:
            jobs[prefix] = Decode(matrix, SAFETENSORS_FLOATS.get(dtype, "BF16"))
        else:
            jobs[prefix] = copies[f"{prefix}.weight"]
    # Readers pass over these only beside GPTQ's codes.
    for name in zero_biases(Tensors(source.headers), surveyed.model.build.stored.tensors.skipped):
        del jobs[name]
    formats = sorted({matrix.format.name for matrix in matrices.values() if matrix.format.aliases})
    return Plan([jobs[name] for name in sorted(jobs, key=_natural_order)], quantized, left_alone, formats)


def _left_alone(matrices: Collection[Matrix], target: Target, ignore: Sequence[LayerPattern]) -> dict[str, Reason]:
    # A tied head has no tensor, but other engines still build the layer and must be told to leave it.
    names = {matrix.prefix for matrix in matrices} | {_HEAD}
    for pattern in ignore:
        if not any(map(pattern.matches, names)):
            example = next(matrix.prefix for matrix in matrices if matrix.role == "linear")
            raise StartupError(f"--ignore {pattern.text!r} matches no layer. Layers have names such as {example}")
    group = recipe_for(target).group
    # FP8 to MXFP8 is a change of layout that should lose nothing, so it must not round what the source did not.
    relayout = target.scheme is Scheme.MXFP8 and any("fp8" in matrix.format.aliases for matrix in matrices)
    reasons = {_HEAD: Reason.SENSITIVE}
    for matrix in matrices:
        if matrix.role != "linear":
            reasons[matrix.prefix] = Reason.SENSITIVE
        elif any(pattern.matches(matrix.prefix) for pattern in ignore):
            reasons[matrix.prefix] = Reason.IGNORED
        elif group and matrix.shape[1] % group:
            reasons[matrix.prefix] = Reason.RAGGED
        elif relayout and not matrix.format.aliases:
            reasons[matrix.prefix] = Reason.PLAIN_IN_SOURCE
    return {name: reasons[name] for name in sorted(reasons, key=_natural_order)}


def _unserved_matrices(source: Source, served: Collection[Matrix]) -> Iterator[Matrix]:
    """Those of layers that the model skips, such as multi-token prediction's. Other engines run them."""
    twins = {_within_layer(matrix.prefix): matrix for matrix in served}
    tensors = Tensors(source.headers)
    for prefix in sorted({name.rpartition(".")[0] for name in source.headers} - {matrix.prefix for matrix in served}):
        twin, weight = twins.get(_within_layer(prefix)), source.headers.get(f"{prefix}.weight")
        if weight and len(weight.shape) == 2 and weight.dtype in (*FLOATS, "F8_E4M3", "F8_E5M2"):
            shape = weight.shape[0], weight.shape[1]
        elif twin:
            # Packed codes do not tell their shape, but the same projection of a served layer does.
            shape = twin.shape
        else:
            continue
        stored = source.loader.describe(tensors, prefix, shape)
        size = sum(source.headers[name].nbytes for name in stored.tensors)
        yield Matrix(prefix, twin.role if twin else "stored", shape, stored, size, held=0)


def _within_layer(prefix: str) -> str:
    return re.sub(r"^(model\.)?(layers|mtp)\.\d+\.", "", prefix)


def _fused_name(matrix: Matrix) -> str:
    parent, _, name = matrix.prefix.rpartition(".")
    return f"{parent}.{_FUSED_WITH.get(name, name)}"


def _natural_order(name: str) -> str:
    """Puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
