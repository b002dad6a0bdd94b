"""Choosing each token's experts."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.device import blocks_of, jit, launch, power_of_two
from text_generation_kernels.moe import Routing, TopK

# Below every real rank, but above the -inf of an expert that may not be chosen.
_LOWEST = tl.constexpr(-1e37)
# The scores that a program takes. Few, since its time goes on one reduction after another.
_SCORES = 512


class _Shape(NamedTuple):
    """`Routing`, as the kernel is compiled for it. Sizes that end in `slots` are padded to a power of two."""

    top_k: int
    top_slots: int
    groups: int
    group_slots: int
    members: int
    member_slots: int
    kept_groups: int
    group_score_terms: int
    scoring: str
    normalize: bool
    tokens: int


@jit()
def _drop_groups(ranks: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """`ranks` is [tokens, groups, members]. Of equal groups, the first are kept."""
    members, groups = tl.arange(0, shape.member_slots), tl.arange(0, shape.group_slots)
    left, totals = ranks, tl.full([shape.tokens, shape.group_slots], 0, tl.float32)
    terms: tl.constexpr = shape.group_score_terms
    for _ in tl.static_range(terms):
        best, member = tl.max(left, 2, return_indices=True)
        totals += best
        left = tl.where(members[None, None, :] == member[:, :, None], -float("inf"), left)
    own, other = totals[:, :, None], totals[:, None, :]
    is_ahead = (other > own) | ((other == own) & (groups[None, None, :] < groups[None, :, None]))
    return tl.where((tl.sum(is_ahead.to(tl.int32), 2) < shape.kept_groups)[:, :, None], ranks, -float("inf"))


@jit()
def _score(logits: tl.tensor, scoring: tl.constexpr) -> tl.tensor:
    if scoring == "sigmoid":
        scores = 1 / (1 + tl.exp(-logits))
    elif scoring == "sqrtsoftplus":
        # The quotient makes up for the digits that a small number loses when added to 1.
        small = tl.exp(-tl.abs(logits))
        kept = (1 + small) - 1
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tl.where(kept == 0, small, tl.log(1 + small) * (small / kept)))
    else:
        scores = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    return scores


@jit()
def _choose(ranks: tl.tensor, exists: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The slots of the best, in order."""
    # NaN fails the comparison, so that its token still gets real experts.
    ranks = tl.where(exists, tl.where(ranks > _LOWEST, ranks, _LOWEST), -float("inf"))
    if shape.kept_groups < shape.groups:
        grouped = _drop_groups(ranks.reshape(shape.tokens, shape.group_slots, shape.member_slots), shape)
        ranks = grouped.reshape(ranks.shape)
    chosen = tl.full([shape.tokens, shape.top_slots], 0, tl.int32)
    top_k: tl.constexpr = shape.top_k
    for place in tl.static_range(top_k):
        slot = tl.argmax(ranks, 1)[:, None]
        chosen = tl.where(tl.arange(0, shape.top_slots)[None, :] == place, slot, chosen)
        ranks = tl.where(tl.arange(0, ranks.shape[1])[None, :] == slot, -float("inf"), ranks)
    return chosen


@jit("tokens")
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    given: tl.tensor,
    choice: TopK,
    stride: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    shape: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * shape.tokens + tl.arange(0, shape.tokens))[:, None]
    slots = tl.arange(0, shape.group_slots * shape.member_slots)[None, :]
    group, member = slots // shape.member_slots, slots % shape.member_slots
    experts, exists = group * shape.members + member, (group < shape.groups) & (member < shape.members)
    scores = tl.load(logits + tl.minimum(token, tokens - 1) * stride + experts, exists, other=-float("inf"))
    scoring: tl.constexpr = shape.scoring
    scores, places = _score(scores, scoring), tl.arange(0, shape.top_slots)[None, :]
    stored = (token < tokens) & (places < shape.top_k)
    if given is None:
        chosen = _choose(scores if bias is None else scores + tl.load(bias + experts, exists, other=0.0), exists, shape)
        ids = chosen // shape.member_slots * shape.members + chosen % shape.member_slots
    else:
        ids = tl.load(given + token * shape.top_k + places, stored, other=0).to(tl.int32)
        chosen = ids // shape.members * shape.member_slots + ids % shape.members
    weights = tl.where(places < shape.top_k, tl.gather(scores, chosen, 1), 0.0)
    if shape.normalize:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20
    tl.store(choice.ids + token * shape.top_k + places, ids.to(tl.int64), stored)
    tl.store(choice.weights + token * shape.top_k + places, weights * scale, stored)


def route(logits: Tensor, routing: Routing, ids: Tensor | None) -> TopK:
    tokens, members = len(logits), logits.shape[1] // routing.groups
    group_slots, member_slots = power_of_two(routing.groups), power_of_two(members)
    shape = _Shape(
        top_k=routing.top_k,
        top_slots=power_of_two(routing.top_k),
        groups=routing.groups,
        group_slots=group_slots,
        members=members,
        member_slots=member_slots,
        kept_groups=routing.kept_groups,
        group_score_terms=routing.group_score_terms,
        scoring=routing.scoring,
        normalize=routing.normalize,
        tokens=blocks_of(_SCORES, group_slots * member_slots),
    )
    weights = logits.new_empty(tokens, routing.top_k)
    choice = TopK(torch.empty_like(weights, dtype=torch.int64), weights)
    given = None if ids is None else ids.contiguous()
    arguments = logits, routing.bias, given, choice, logits.stride(0), float(routing.scale), tokens, shape
    launch(_route, (blocks_of(tokens, shape.tokens),), *arguments, warps=2)
    return choice
