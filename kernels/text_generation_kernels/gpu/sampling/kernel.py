"""Sampling on the device, in one upload of requests, one launch and one download of results.

The requests travel in one buffer of 32-bit words: a fixed-size header for each request, then the arrays that the
headers point to. A result is pairs of an id and a log-probability: the sampled token's, then the top tokens'. An id of
-1 marks a missing pair.
"""

import math
import struct
from array import array
from collections.abc import Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.launch import jit, launch
from text_generation_kernels.gpu.sampling.scores import (
    BLOCK,
    INFINITY,
    MAX_SCORE,
    draw_with_min_p,
    keep_nearest,
    load_scores,
    max_and_argmax,
    next_best,
    softmax_sums,
)
from text_generation_kernels.gpu.transfer import upload
from text_generation_kernels.sampling import Penalties, RandomSampling, SampleRequest, SampleResult

_HEADER = struct.Struct("<11i9f")
_HEADER_WORDS = tl.constexpr(_HEADER.size // 4)
# The index of each int32 field of a header. An offset counts words from the buffer's start, and is 0 for no array.
_ROW = tl.constexpr(0)
_TOKEN = tl.constexpr(1)
_LOGPROBS_MODE = tl.constexpr(2)
_NUM_TOP = tl.constexpr(3)
_BIAS_OFFSET = tl.constexpr(4)
_NUM_BIASES = tl.constexpr(5)
_MASK_OFFSET = tl.constexpr(6)
_TOKENS_OFFSET = tl.constexpr(7)
_NUM_TOKENS = tl.constexpr(8)
_PROMPT_LENGTH = tl.constexpr(9)
_NOISE_OFFSET = tl.constexpr(10)
_FIRST_FLOAT = tl.constexpr(11)
# The index of each float32 field, from `_FIRST_FLOAT`.
_REPETITION_PENALTY = tl.constexpr(0)
_FREQUENCY_PENALTY = tl.constexpr(1)
_OUTPUT_FREQUENCY_PENALTY = tl.constexpr(2)
_PRESENCE_PENALTY = tl.constexpr(3)
_TEMPERATURE = tl.constexpr(4)
# These are top_k, top_p and typical_p.
_FILTERS = tl.constexpr(5)
_LOG_MIN_P = tl.constexpr(8)

# The values of `_LOGPROBS_MODE`.
_NO_LOGPROBS = tl.constexpr(0)
_RAW_LOGPROBS = tl.constexpr(1)
_PROCESSED_LOGPROBS = tl.constexpr(2)

_NO_PENALTIES = Penalties(array("i"), 0, 0, 0, 0, 0)
_GREEDY = RandomSampling(0, 0, 0, 0, 0, b"")


@jit()
def _clip(scores: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(scores, -MAX_SCORE), MAX_SCORE)


@jit()
def _count_tokens(
    counts_ptr: tl.tensor, vocab_size: tl.tensor, tokens_ptr: tl.tensor, num_tokens: tl.tensor, prompt_length: tl.tensor
) -> None:
    """Counts each token's occurrences in an int64: the whole sequence's in its low half, the output's in its high."""
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        tl.store(counts_ptr + ids, 0, ids < vocab_size)
    tl.debug_barrier()
    for start in range(0, num_tokens, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        mask = positions < num_tokens
        increments = ((positions >= prompt_length).to(tl.int64) << 32) + 1
        tl.atomic_add(counts_ptr + tl.load(tokens_ptr + positions, mask, other=0), increments, mask, sem="relaxed")
    tl.debug_barrier()


@jit()
def _process_logits(
    scores_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    vocab_size: tl.tensor,
    buffer_ptr: tl.tensor,
    header_ptr: tl.tensor,
    floats_ptr: tl.tensor,
) -> None:
    """Applies the logit bias, the penalties and the grammar mask to the scores, in place."""
    bias_ptr = buffer_ptr + tl.load(header_ptr + _BIAS_OFFSET)
    num_biases = tl.load(header_ptr + _NUM_BIASES)
    mask_offset = tl.load(header_ptr + _MASK_OFFSET)
    for start in range(0, num_biases, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        mask = indices < num_biases
        biased_ptrs = scores_ptr + tl.load(bias_ptr + indices, mask, other=0)
        biases = tl.load(bias_ptr + num_biases + indices, mask, other=0).to(tl.float32, bitcast=True)
        tl.store(biased_ptrs, tl.load(biased_ptrs, mask) + biases, mask)
    tl.debug_barrier()

    num_tokens = tl.load(header_ptr + _NUM_TOKENS)
    repetition = tl.load(floats_ptr + _REPETITION_PENALTY)
    if num_tokens > 0:
        tokens_ptr = buffer_ptr + tl.load(header_ptr + _TOKENS_OFFSET)
        _count_tokens(counts_ptr, vocab_size, tokens_ptr, num_tokens, tl.load(header_ptr + _PROMPT_LENGTH))
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = load_scores(scores_ptr, ids, vocab_size)
        if num_tokens > 0:
            # ".cg" reads from the L2 cache, where the atomic adds were done.
            counts = tl.load(counts_ptr + ids, ids < vocab_size, other=0, cache_modifier=".cg")
            sequence_counts = counts.to(tl.int32)
            output_counts = (counts >> 32).to(tl.int32)
            penalized = _clip(tl.where(scores > 0, scores / repetition, scores * repetition))
            penalized = _clip(penalized - tl.load(floats_ptr + _FREQUENCY_PENALTY) * sequence_counts)
            output_penalty = tl.load(floats_ptr + _OUTPUT_FREQUENCY_PENALTY) * output_counts
            output_penalty += tl.where(output_counts > 0, tl.load(floats_ptr + _PRESENCE_PENALTY), 0.0)
            scores = tl.where(sequence_counts > 0, _clip(penalized - output_penalty), scores)
        if mask_offset > 0:
            mask_words = tl.load(buffer_ptr + mask_offset + ids // 32, ids < vocab_size, other=0)
            is_allowed = ((mask_words >> (ids % 32)) & 1) == 1
            scores = tl.where(is_allowed, tl.maximum(scores, -MAX_SCORE), -INFINITY)
        tl.store(scores_ptr + ids, scores, ids < vocab_size)
    tl.debug_barrier()


@jit()
def _sample_randomly(
    scores_ptr: tl.tensor, vocab_size: tl.tensor, max_score: tl.tensor, floats_ptr: tl.tensor, noise_ptr: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Applies the temperature and the filters in place, and draws. Returns the token and the highest score left."""
    temperature = tl.load(floats_ptr + _TEMPERATURE)
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = load_scores(scores_ptr, ids, vocab_size) - max_score
        tl.store(scores_ptr + ids, tl.where(scores == 0, 0.0, scores / temperature), ids < vocab_size)
    tl.debug_barrier()
    max_score = tl.full([], 0, tl.float32)
    # Filter 0 is top-k, 1 is top-p and 2 is typical-p. In a loop, they share one compiled copy of `keep_nearest`.
    for index in range(3):
        target_mass = tl.load(floats_ptr + _FILTERS + index)
        center = tl.full([], 0, tl.float32)
        if target_mass > 0:
            if index > 0:
                sum_exp, mean_score = softmax_sums(scores_ptr, vocab_size, 0.0)
                target_mass *= sum_exp
                center = tl.where(index == 2, mean_score, 0.0)
            keep_nearest(scores_ptr, vocab_size, center, target_mass, by_count=1 - index)
            if index == 2:
                # Typical sampling may have removed the best token.
                max_score = max_and_argmax(scores_ptr, vocab_size)[0]
    log_min_p = tl.load(floats_ptr + _LOG_MIN_P)
    return draw_with_min_p(scores_ptr, vocab_size, max_score, log_min_p, noise_ptr), max_score


@jit()
def _store_logprobs(
    scores_ptr: tl.tensor,
    vocab_size: tl.tensor,
    max_score: tl.tensor,
    token: tl.tensor,
    num_top: tl.tensor,
    result_ptr: tl.tensor,
) -> None:
    """Stores the log-probability of `token`, then the ids and log-probabilities of the `num_top` best tokens."""
    sum_exp, _ = softmax_sums(scores_ptr, vocab_size, max_score)
    log_sum_exp = tl.log(sum_exp)
    score = tl.load(scores_ptr + token).to(tl.float32)
    last_score = tl.full([], INFINITY, tl.float32)
    last_id = tl.full([], -1, tl.int32)
    for pair in range(num_top + 1):
        if pair > 0:
            last_score, last_id = next_best(scores_ptr, vocab_size, last_score, last_id)
            score = last_score
            tl.store(result_ptr + 2 * pair, tl.where(last_score > -INFINITY, last_id, -1))
        logprob = tl.maximum(score - max_score - log_sum_exp, -MAX_SCORE)
        tl.store(result_ptr + 2 * pair + 1, logprob.to(tl.int32, bitcast=True))


@jit("results_stride")
def _sample_kernel(
    logits_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    results_ptr: tl.tensor,
    logits_stride: tl.tensor,
    vocab_size: tl.tensor,
    results_stride: tl.tensor,
) -> None:
    """A program takes one request. It leaves the logits as they are, and works on a float32 copy in `scores_ptr`."""
    request = tl.program_id(0).to(tl.int64)
    header_ptr = buffer_ptr + request * _HEADER_WORDS
    floats_ptr = (header_ptr + _FIRST_FLOAT).to(tl.pointer_type(tl.float32), bitcast=True)
    result_ptr = results_ptr + request * results_stride
    logits_ptr += tl.load(header_ptr + _ROW).to(tl.int64) * logits_stride
    scores_ptr += request * vocab_size
    given_token = tl.load(header_ptr + _TOKEN)
    logprobs_mode = tl.load(header_ptr + _LOGPROBS_MODE)
    num_top = tl.load(header_ptr + _NUM_TOP)
    noise_offset = tl.load(header_ptr + _NOISE_OFFSET)

    max_logit, token = max_and_argmax(logits_ptr, vocab_size)
    if tl.abs(max_logit) == INFINITY:
        tl.store(result_ptr, -1)
        return

    max_score = max_logit
    # None of these three is negative, so their sum is positive if any of them is.
    needs_processing = (
        tl.load(header_ptr + _NUM_BIASES) + tl.load(header_ptr + _MASK_OFFSET) + tl.load(header_ptr + _NUM_TOKENS) > 0
    )
    is_random = noise_offset > 0
    if needs_processing | is_random | (logprobs_mode == _PROCESSED_LOGPROBS):
        for start in range(0, vocab_size, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            tl.store(scores_ptr + ids, load_scores(logits_ptr, ids, vocab_size), ids < vocab_size)
        tl.debug_barrier()
    if needs_processing:
        _process_logits(scores_ptr, counts_ptr + request * vocab_size, vocab_size, buffer_ptr, header_ptr, floats_ptr)
        max_score, token = max_and_argmax(scores_ptr, vocab_size)
    if is_random:
        noise_ptr = (buffer_ptr + noise_offset).to(tl.pointer_type(tl.float32), bitcast=True)
        token, max_score = _sample_randomly(scores_ptr, vocab_size, max_score, floats_ptr, noise_ptr)
    token = tl.where(given_token < 0, token, given_token)
    tl.store(result_ptr, token)
    if logprobs_mode == _RAW_LOGPROBS:
        _store_logprobs(logits_ptr, vocab_size, max_logit, token, num_top, result_ptr)
    elif logprobs_mode == _PROCESSED_LOGPROBS:
        _store_logprobs(scores_ptr, vocab_size, max_score, token, num_top, result_ptr)


def sample(logits: Tensor, requests: Sequence[SampleRequest]) -> Callable[[], list[SampleResult | None]]:
    """Starts to sample, and returns a function that waits for the results. A row that is not finite gives None."""
    num_requests = len(requests)
    vocab_size = logits.shape[1]
    nums_top = [min(request.num_top_logprobs, vocab_size) if request.return_logprobs else 0 for request in requests]
    has_penalties = any(request.penalties for request in requests)
    scores = logits.new_empty(num_requests, vocab_size, dtype=torch.float32)
    counts = logits.new_empty(num_requests * vocab_size if has_penalties else 1, dtype=torch.int64)
    results_stride = 2 * (1 + max(nums_top))
    results = logits.new_empty(num_requests, results_stride, dtype=torch.int32)
    buffer = upload(_encode_requests(requests, nums_top, vocab_size), torch.int32, logits.device)
    launch(
        _sample_kernel,
        (num_requests,),
        logits,
        buffer,
        scores,
        counts,
        results,
        logits.stride(0),
        vocab_size,
        results_stride,
        num_warps=16,
    )

    def wait() -> list[SampleResult | None]:
        words = results.cpu()
        ids = words[:, ::2].tolist()
        logprobs = words.view(torch.float32)[:, 1::2].tolist()
        return list(map(_decode_result, requests, nums_top, ids, logprobs))

    return wait


def _encode_requests(requests: Sequence[SampleRequest], nums_top: Sequence[int], vocab_size: int) -> "array[int]":
    buffer = array("i", bytes(len(requests) * _HEADER.size))

    def append(data: bytes) -> int:
        """Appends `data`, padded to whole words, and returns its offset."""
        if not data:
            return 0
        offset = len(buffer)
        buffer.frombytes(data + bytes(-len(data) % 4))
        return offset

    for index, (request, num_top) in enumerate(zip(requests, nums_top, strict=True)):
        penalties = request.penalties or _NO_PENALTIES
        random = request.random or _GREEDY
        logprobs_mode = _NO_LOGPROBS
        if request.return_logprobs:
            logprobs_mode = _PROCESSED_LOGPROBS if request.processed_logprobs else _RAW_LOGPROBS
        _HEADER.pack_into(
            buffer,
            index * _HEADER.size,
            request.row,
            -1 if request.token is None else request.token,
            logprobs_mode.value,
            num_top,
            append(request.bias),
            # A bias is an int32 id and a float32 value.
            len(request.bias) // 8,
            append(request.allowed_bits),
            append(penalties.tokens.tobytes()),
            len(penalties.tokens),
            penalties.prompt_length,
            append(random.exponential_noise),
            penalties.repetition or 1,
            penalties.frequency,
            penalties.output_frequency,
            penalties.presence,
            random.temperature,
            random.top_k if random.top_k < vocab_size else 0,
            _encode_probability(random.top_p),
            _encode_probability(random.typical_p),
            math.log(random.min_p) if random.min_p else -math.inf,
        )
    return buffer


def _encode_probability(p: float) -> float:
    """Returns 0 for a filter that is off. A `p` that a GPU might flush to zero is raised, to still keep one token."""
    return max(p, 1e-30) if 0 < p < 1 else 0


def _decode_result(request: SampleRequest, num_top: int, ids: list[int], logprobs: list[float]) -> SampleResult | None:
    token = ids[0]
    if token < 0:
        return None
    top_pairs = zip(ids[1 : num_top + 1], logprobs[1 : num_top + 1], strict=True)
    top = [(top_id, logprob) for top_id, logprob in top_pairs if top_id >= 0]
    return SampleResult(token, logprobs[0] if request.return_logprobs else 0, top)
