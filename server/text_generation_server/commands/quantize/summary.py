"""What the command says when it has finished."""

import math
from collections.abc import Iterator, Sequence

from rich.filesize import decimal

from text_generation_server.commands.quantize.jobs import Loss
from text_generation_server.commands.quantize.layer_encoding import recipe_for
from text_generation_server.commands.quantize.options import Target
from text_generation_server.commands.quantize.plan import Plan, Reason
from text_generation_server.commands.quantize.safetensors_writer import total_bytes

_WORST_SHOWN = 5
_NAMES_SHOWN = 3


def report(plan: Plan, target: Target, losses: Sequence[Loss], source_bytes: int, written_bytes: int) -> str:
    size = f"Size: {decimal(source_bytes)} before, {decimal(written_bytes)} after ({written_bytes / source_bytes:.0%})"
    return "\n".join([size, *_layers(plan, target), *_errors(plan, losses)])


def _layers(plan: Plan, target: Target) -> Iterator[str]:
    recipe = recipe_for(target)
    weights = sum(math.prod(matrix.shape) for matrix in plan.quantized)
    size = sum(total_bytes(recipe.specs(matrix.shape).values()) for matrix in plan.quantized)
    yield f"Quantised: {len(plan.quantized)} layers, at {8 * size / weights:.2f} bits per weight"
    for reason in Reason:
        if names := [name for name, own in plan.left_alone.items() if own is reason]:
            yield f"Left unquantised, {reason.value}: {_some(names)}"
    rows, columns = recipe.quantizer.block
    if rows > 1 and (names := [matrix.prefix for matrix in plan.quantized if matrix.shape[1] % columns]):
        yield f"Ending in a short block, because {columns} does not divide their input width: {_some(names)}"


def _errors(plan: Plan, losses: Sequence[Loss]) -> Iterator[str]:
    changed = sorted((loss for loss in losses if loss.squared_error), key=lambda loss: -loss.relative)
    if not changed:
        yield "Lossless: every weight is exactly the source's, so the error is 0"
        return
    if plan.source_formats:
        formats = "; ".join(plan.source_formats)
        yield f"Lossy: the source was quantised already ({formats}), and the errors below add to its own"
    overall = Loss("", sum(loss.squared_error for loss in losses), sum(loss.squared_weights for loss in losses))
    yield f"Relative RMS error: {overall.relative:.2%} overall. The worst layers:"
    for loss in changed[:_WORST_SHOWN]:
        yield f"  {loss.relative:7.2%}  {loss.layer}"


def _some(names: Sequence[str]) -> str:
    others = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + others
