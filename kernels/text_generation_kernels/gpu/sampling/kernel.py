"""Sampling on the device: one transfer of questions, one launch, and one transfer of answers."""

import math
import struct
from array import array
from collections.abc import Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.device import jit, launch
from text_generation_kernels.gpu.sampling.scores import (
    INFINITY,
    MAX_SCORE,
    STEP,
    keep_nearest,
    next_best,
    race,
    read,
    weigh,
)
from text_generation_kernels.sampling import Penalties, RandomSampling, SampleRequest, SampleResult

# A question's words, in the order that `_encode` writes and `_sample` reads them. Its lists follow all the questions.
_WORDS = struct.Struct("<11i9f")
_FIELDS = tl.constexpr(_WORDS.size // 4)
_RAW, _PROCESSED = tl.constexpr(1), tl.constexpr(2)

_NO_PENALTIES = Penalties(array("i"), 0, 0, 0, 0, 0)
_NO_DRAW = RandomSampling(0, 0, 0, 0, 0, b"")


@jit()
def _clip(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, -MAX_SCORE), MAX_SCORE)


@jit()
def _count(counts: tl.tensor, size: tl.tensor, tokens: tl.tensor, length: tl.tensor, prompt_length: tl.tensor) -> None:
    """A count's low half is of the whole sequence, and its high half of the output."""
    for first in range(0, size, STEP):
        ids = first + tl.arange(0, STEP)
        tl.store(counts + ids, 0, ids < size)
    tl.debug_barrier()
    for first in range(0, length, STEP):
        at = first + tl.arange(0, STEP)
        ones = ((at >= prompt_length).to(tl.int64) << 32) + 1
        tl.atomic_add(counts + tl.load(tokens + at, at < length, other=0), ones, at < length, sem="relaxed")
    tl.debug_barrier()


@jit()
def _adjust(
    scores: tl.tensor, counts: tl.tensor, size: tl.tensor, words: tl.tensor, question: tl.tensor, reals: tl.tensor
) -> None:
    """Applies the bias, the penalties and the mask."""
    bias, biased, allowed = words + tl.load(question + 4), tl.load(question + 5), tl.load(question + 6)
    for first in range(0, biased, STEP):
        at = first + tl.arange(0, STEP)
        places = scores + tl.load(bias + at, at < biased, other=0)
        added = tl.load(bias + biased + at, at < biased, other=0).to(tl.float32, bitcast=True)
        tl.store(places, tl.load(places, at < biased) + added, at < biased)
    tl.debug_barrier()
    length, repetition = tl.load(question + 8), tl.load(reals)
    if length > 0:
        _count(counts, size, words + tl.load(question + 7), length, tl.load(question + 9))
    for first in range(0, size, STEP):
        ids = first + tl.arange(0, STEP)
        values = read(scores, ids, size)
        if length > 0:
            both = tl.load(counts + ids, ids < size, other=0, cache_modifier=".cg")
            everywhere, in_output = both.to(tl.int32), (both >> 32).to(tl.int32)
            penalized = _clip(tl.where(values > 0, values / repetition, values * repetition))
            penalized = _clip(penalized - tl.load(reals + 1) * everywhere)
            penalized -= tl.load(reals + 2) * in_output + tl.where(in_output > 0, tl.load(reals + 3), 0.0)
            values = tl.where(everywhere > 0, _clip(penalized), values)
        if allowed > 0:
            bits = tl.load(words + allowed + ids // 32, ids < size, other=0) >> (ids % 32)
            values = tl.where((bits & 1) == 1, tl.maximum(values, -MAX_SCORE), -INFINITY)
        tl.store(scores + ids, values, ids < size)
    tl.debug_barrier()


@jit()
def _draw(
    scores: tl.tensor, size: tl.tensor, peak: tl.tensor, reals: tl.tensor, clocks: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The token, and the best of the scores that are left."""
    temperature = tl.load(reals + 4)
    for first in range(0, size, STEP):
        ids = first + tl.arange(0, STEP)
        values = read(scores, ids, size) - peak
        tl.store(scores + ids, tl.where(values == 0, 0.0, values / temperature), ids < size)
    tl.debug_barrier()
    peak = tl.full([], 0, tl.float32)
    # top_k, top_p and typical_p.
    for stage in range(3):
        wanted, centre = tl.load(reals + 5 + stage), tl.full([], 0, tl.float32)
        if wanted > 0:
            if stage > 0:
                total, mean = weigh(scores, size, 0.0)
                wanted, centre = wanted * total, tl.where(stage == 2, mean, 0.0)
            keep_nearest(scores, size, centre, wanted, 1 - stage)
            if stage == 2:
                peak = next_best(scores, size, INFINITY, -1)[0]
    return race(scores, size, peak, tl.load(reals + 8), clocks), peak


@jit()
def _report(
    scores: tl.tensor, size: tl.tensor, peak: tl.tensor, token: tl.tensor, top: tl.tensor, answer: tl.tensor
) -> None:
    log_total = tl.log(weigh(scores, size, peak)[0])
    score, last, last_id = tl.load(scores + token).to(tl.float32), tl.full([], INFINITY, tl.float32), token * 0 - 1
    for place in range(top + 1):
        if place > 0:
            last, last_id = next_best(scores, size, last, last_id)
            score = last
            tl.store(answer + 2 * place, tl.where(last > -INFINITY, last_id, -1))
        tl.store(answer + 2 * place + 1, tl.maximum(score - peak - log_total, -MAX_SCORE).to(tl.int32, bitcast=True))


@jit("answer_words")
def _sample(
    logits: tl.tensor,
    words: tl.tensor,
    scores: tl.tensor,
    counts: tl.tensor,
    answers: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    answer_words: tl.tensor,
) -> None:
    """An answer is pairs of an id and a log-probability: the token, then the likeliest. An id of -1 is none."""
    index = tl.program_id(0).to(tl.int64)
    question, answer = words + index * _FIELDS, answers + index * answer_words
    reals = (question + 11).to(tl.pointer_type(tl.float32), bitcast=True)
    logits, scores = logits + tl.load(question).to(tl.int64) * stride, scores + index * size
    token, report, top, clocks = (
        tl.load(question + 1),
        tl.load(question + 2),
        tl.load(question + 3),
        tl.load(question + 10),
    )
    raw_peak, best = next_best(logits, size, INFINITY, -1)
    if tl.abs(raw_peak) == INFINITY:
        tl.store(answer, -1)
        return

    peak, is_adjusted = raw_peak, tl.load(question + 5) + tl.load(question + 6) + tl.load(question + 8) > 0
    if is_adjusted | (clocks > 0) | (report == _PROCESSED):
        for first in range(0, size, STEP):
            ids = first + tl.arange(0, STEP)
            tl.store(scores + ids, read(logits, ids, size), ids < size)
        tl.debug_barrier()
    if is_adjusted:
        _adjust(scores, counts + index * size, size, words, question, reals)
        peak, best = next_best(scores, size, INFINITY, -1)
    if clocks > 0:
        best, peak = _draw(scores, size, peak, reals, (words + clocks).to(tl.pointer_type(tl.float32), bitcast=True))
    token = tl.where(token < 0, best, token)
    tl.store(answer, token)
    if report == _RAW:
        _report(logits, size, raw_peak, token, top, answer)
    elif report == _PROCESSED:
        _report(scores, size, peak, token, top, answer)


def sample(
    logits: Tensor, questions: Sequence[SampleRequest], upload: Callable[["array[int]", torch.dtype], Tensor]
) -> Callable[[], list[SampleResult | None]]:
    count, size = len(questions), logits.shape[1]
    tops = [min(question.num_top_logprobs, size) * question.return_logprobs for question in questions]
    scores = logits.new_empty(count, size, dtype=torch.float32)
    is_counting = any(question.penalties for question in questions)
    counts = logits.new_empty(count * size if is_counting else 1, dtype=torch.int64)
    answers = logits.new_empty(count, 2 + 2 * max(tops), dtype=torch.int32)
    tensors = logits, upload(_encode(questions, tops, size), torch.int32), scores, counts, answers
    launch(_sample, (count,), *tensors, logits.stride(0), size, answers.shape[1], warps=16)

    def wait() -> list[SampleResult | None]:
        words = answers.cpu()
        ids, logprobs = words[:, ::2].tolist(), words.view(torch.float32)[:, 1::2].tolist()
        return list(map(_decode, questions, tops, ids, logprobs))

    return wait


def _encode(questions: Sequence[SampleRequest], tops: Sequence[int], size: int) -> "array[int]":
    words = array("i", bytes(len(questions) * _WORDS.size))

    def append(values: bytes) -> int:
        first = len(words)
        words.frombytes(values + bytes(-len(values) % 4))
        return first if values else 0

    for index, (question, top) in enumerate(zip(questions, tops, strict=True)):
        penalties, draw = question.penalties or _NO_PENALTIES, question.random or _NO_DRAW
        fields = (
            *(question.row, -1 if question.token is None else question.token),
            *(question.return_logprobs * (_PROCESSED if question.processed_logprobs else _RAW).value, top),
            *(append(question.bias), len(question.bias) // 8, append(question.allowed_bits)),
            *(
                append(penalties.tokens.tobytes()),
                len(penalties.tokens),
                penalties.prompt_length,
                append(draw.exponential_noise),
            ),
            *(penalties.repetition or 1, penalties.frequency, penalties.output_frequency, penalties.presence),
            *(draw.temperature, draw.top_k if draw.top_k < size else 0),
            # A share too small for every GPU to tell from zero still keeps one token.
            *(max(share, 1e-30) if 0 < share < 1 else 0 for share in (draw.top_p, draw.typical_p)),
            math.log(draw.min_p) if draw.min_p else -math.inf,
        )
        _WORDS.pack_into(words, index * _WORDS.size, *fields)
    return words


def _decode(question: SampleRequest, top: int, ids: list[int], logprobs: list[float]) -> SampleResult | None:
    if ids[0] < 0:
        return None
    likeliest = [pair for pair in zip(ids[1 : top + 1], logprobs[1 : top + 1], strict=True) if pair[0] >= 0]
    return SampleResult(ids[0], logprobs[0] if question.return_logprobs else 0, likeliest)
