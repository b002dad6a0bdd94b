"""The summary that `quantize` prints when it has finished."""

import math
from collections.abc import Iterator, Sequence

from rich.filesize import decimal

from text_generation_server.commands.quantize.jobs import ErrorStats
from text_generation_server.commands.quantize.layer_encoding import encoding_for
from text_generation_server.commands.quantize.options import Target
from text_generation_server.commands.quantize.plan import ConversionPlan, SkipReason
from text_generation_server.commands.quantize.safetensors_writer import total_bytes

_MAX_WORST_LAYERS = 5
_MAX_LISTED_NAMES = 3


def format_summary(
    plan: ConversionPlan, target: Target, errors: Sequence[ErrorStats], source_bytes: int, written_bytes: int
) -> str:
    ratio = written_bytes / source_bytes
    size_line = f"Size: {decimal(source_bytes)} before, {decimal(written_bytes)} after ({ratio:.0%})"
    return "\n".join([size_line, *_layer_lines(plan, target), *_error_lines(plan, errors)])


def _layer_lines(plan: ConversionPlan, target: Target) -> Iterator[str]:
    encoding = encoding_for(target)
    num_weights = sum(math.prod(matrix.shape) for matrix in plan.quantized)
    num_bytes = sum(total_bytes(encoding.specs(matrix.shape).values()) for matrix in plan.quantized)
    yield f"Quantised: {len(plan.quantized)} layers, at {8 * num_bytes / num_weights:.2f} bits per weight"

    for reason in SkipReason:
        if names := [name for name, layer_reason in plan.unquantized.items() if layer_reason is reason]:
            yield f"Left unquantised, {reason.value}: {_abbreviate(names)}"

    block_rows, block_columns = encoding.quantizer.block
    if block_rows > 1 and (names := [matrix.prefix for matrix in plan.quantized if matrix.shape[1] % block_columns]):
        cause = f"{block_columns} does not divide their input width"
        yield f"Ending in a short block, because {cause}: {_abbreviate(names)}"


def _error_lines(plan: ConversionPlan, errors: Sequence[ErrorStats]) -> Iterator[str]:
    lossy = [error for error in errors if error.sum_squared_errors]
    if not lossy:
        yield "Lossless: every weight is exactly the source's, so the error is 0"
        return
    if plan.source_formats:
        formats = "; ".join(plan.source_formats)
        yield f"Lossy: the source was quantised already ({formats}), and the errors below add to its own"
    # A layer that was only dequantised, such as a GGUF file's embedding, would dilute the scheme's error.
    quantized = [error for error in errors if error.layer not in plan.unquantized]
    overall = ErrorStats(
        layer="overall",
        sum_squared_errors=sum(error.sum_squared_errors for error in quantized),
        sum_squared_weights=sum(error.sum_squared_weights for error in quantized),
    )
    yield f"Relative RMS error: {overall.relative_rms:.2%} overall. The worst layers:"
    lossy.sort(key=lambda error: error.relative_rms, reverse=True)
    for error in lossy[:_MAX_WORST_LAYERS]:
        yield f"  {error.relative_rms:7.2%}  {error.layer}"


def _abbreviate(names: Sequence[str]) -> str:
    """Lists the first few names, and counts the rest."""
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    num_omitted = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {num_omitted} more" if num_omitted > 0 else listed
