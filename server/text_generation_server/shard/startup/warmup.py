"""Steps that stand for all that the router may send, for a GPU to run before it serves.

All their positions lie in block 0, so a cache of one block will do. Their results mean nothing.
"""

from array import array
from collections.abc import Iterator, Sequence

from text_generation_kernels.backend import Chunk
from text_generation_kernels.sampling import Penalties, SampleRequest
from text_generation_server.shard.kv_cache import blocks_for
from text_generation_server.shard.model_runner import ModelRunner

# Past this many rows, a product's tile no longer changes. A step of fewer tokens can still expand so long a context.
_LARGEST_TILE_ROWS = 512
# Memory can peak at any length of context, as where latents stop being expanded. This steps close enough to it.
_FIRST_CONTEXT, _CONTEXT_GROWTH = 1024, 1.25
# About the shortest chunk that has its context's latents expanded, so that a step of these expands the most.
_SHORT_CHUNK = 192


def compile_kernels(passes: ModelRunner, most_tokens: int, longest: int) -> None:
    """Meets every kernel that a step of up to `most_tokens` can launch, on sequences of up to `longest`."""
    for tokens in _growing(1, max(most_tokens, _LARGEST_TILE_ROWS), 2):
        _run(passes, [_span(0, tokens)])
        _run(passes, [_span(0, 1)] * tokens)
    # Prompts, short chunks on long prefixes and decoding each take their own way, and another when mixed.
    for spans in [_span(_LARGEST_TILE_ROWS, 2)], [_span(0, 2), _span(longest - 1, 1)]:
        _run(passes, spans)


def reach_peak_memory(passes: ModelRunner, most_tokens: int, longest: int, most_replayed: int) -> None:
    """Runs the fullest steps, at contexts up to the longest."""
    # A replay's logits are sampled all at once.
    _run(passes, [_span(0, 1)] * most_replayed)
    whole, short = min(most_tokens, longest), min(most_tokens, longest, _SHORT_CHUNK)
    chunks = [_span(end - short, short) for end in _growing(_FIRST_CONTEXT, longest, _CONTEXT_GROWTH)]
    for chunk in _span(0, whole), *chunks:
        _run(passes, [chunk] * -(-most_tokens // chunk.length) + [_span(longest - 1, 1)])


def _growing(first: int, last: int, factor: float) -> Iterator[int]:
    while first < last:
        yield first
        first = max(first + 1, int(first * factor))
    yield last


def _span(start: int, length: int) -> Chunk:
    return Chunk(start, length, [0] * blocks_for(start + length))


def _run(passes: ModelRunner, spans: Sequence[Chunk]) -> None:
    """With the logits of as many rows as are ever held at once, and the way of sampling that takes the most memory."""
    tokens = sum(span.length for span in spans)
    states, slices, _ = passes.run(spans, [0] * tokens, range(tokens))
    logits = next(iter(slices))
    if passes.has_predictor:
        # A copy, as a step gathers the states of the rows that stand.
        next(iter(passes.run(spans, [0] * tokens, range(tokens), states.clone()).logits))
    if passes.backend.sample:
        penalties = Penalties(array("i", [0]), 1, 1, 0, 0, 0)
        passes.backend.sample(logits, [SampleRequest(row, penalties=penalties) for row in range(len(logits))])
