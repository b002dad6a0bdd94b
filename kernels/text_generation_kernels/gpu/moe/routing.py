"""MoE routing: scoring the experts and choosing each token's top-k, with DeepSeek's grouped top-k.

Inside the kernel, both the groups and each group's experts are padded to a power of two. An expert's place in that
padded table is its *column*.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.launch import cdiv, jit, launch, next_power_of_2
from text_generation_kernels.moe import Routing, TopK

# This is below every real score, but above the -inf of an expert that may not be chosen.
_MIN_SCORE = tl.constexpr(-1e37)
# A program takes few scores, since its time goes on one reduction after another.
_SCORES_PER_PROGRAM = 512


class _Config(NamedTuple):
    """The parts of a `Routing` that the kernel is compiled for, and its block size."""

    top_k: int
    top_k_pow2: int
    num_groups: int
    num_groups_pow2: int
    group_size: int
    group_size_pow2: int
    num_kept_groups: int
    group_score_terms: int
    scoring: str
    normalize: bool
    BLOCK_M: int


@jit()
def _score_experts(logits: tl.tensor, scoring: tl.constexpr) -> tl.tensor:
    if scoring == "sigmoid":
        scores = 1 / (1 + tl.exp(-logits))
    elif scoring == "sqrtsoftplus":
        # softplus(x) = max(x, 0) + log1p(e), with e = exp(−|x|). 1 + e loses e's low digits, so log1p(e) is computed as
        # log(1 + e) × e / ((1 + e) − 1).
        e = tl.exp(-tl.abs(logits))
        rounded_e = (1 + e) - 1
        log1p = tl.where(rounded_e == 0, e, tl.log(1 + e) * (e / rounded_e))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + log1p)
    else:
        scores = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    return scores


@jit()
def _mask_dropped_groups(scores: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Sets `scores`, [tokens, groups, group size], to -inf outside the best groups. Of equal groups, the first wins."""
    members = tl.arange(0, config.group_size_pow2)
    groups = tl.arange(0, config.num_groups_pow2)
    remaining = scores
    group_scores = tl.full([config.BLOCK_M, config.num_groups_pow2], 0, tl.float32)
    num_terms: tl.constexpr = config.group_score_terms
    for _ in tl.static_range(num_terms):
        best, best_member = tl.max(remaining, 2, return_indices=True)
        group_scores += best
        remaining = tl.where(members[None, None, :] == best_member[:, :, None], -float("inf"), remaining)
    # A group's rank is the number of groups that beat it.
    own = group_scores[:, :, None]
    other = group_scores[:, None, :]
    is_beaten = (other > own) | ((other == own) & (groups[None, None, :] < groups[None, :, None]))
    ranks = tl.sum(is_beaten.to(tl.int32), 2)
    return tl.where((ranks < config.num_kept_groups)[:, :, None], scores, -float("inf"))


@jit()
def _grouped_topk(scores: tl.tensor, expert_mask: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Returns the columns of each token's top-k experts, best first."""
    # NaN fails the comparison and becomes `_MIN_SCORE`, so that its token still gets real experts.
    scores = tl.where(expert_mask, tl.where(scores > _MIN_SCORE, scores, _MIN_SCORE), -float("inf"))
    if config.num_kept_groups < config.num_groups:
        by_group = scores.reshape(config.BLOCK_M, config.num_groups_pow2, config.group_size_pow2)
        scores = _mask_dropped_groups(by_group, config).reshape(scores.shape)
    topk_columns = tl.full([config.BLOCK_M, config.top_k_pow2], 0, tl.int32)
    top_k: tl.constexpr = config.top_k
    for rank in tl.static_range(top_k):
        best_column = tl.argmax(scores, 1)[:, None]
        topk_columns = tl.where(tl.arange(0, config.top_k_pow2)[None, :] == rank, best_column, topk_columns)
        scores = tl.where(tl.arange(0, scores.shape[1])[None, :] == best_column, -float("inf"), scores)
    return topk_columns


@jit("num_tokens")
def _route_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    given_ids_ptr: tl.tensor,
    topk: TopK,
    logits_stride: tl.tensor,
    scale: tl.tensor,
    num_tokens: tl.tensor,
    config: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * config.BLOCK_M + tl.arange(0, config.BLOCK_M))[:, None]
    columns = tl.arange(0, config.num_groups_pow2 * config.group_size_pow2)[None, :]
    group = columns // config.group_size_pow2
    member = columns % config.group_size_pow2
    experts = group * config.group_size + member
    expert_mask = (group < config.num_groups) & (member < config.group_size)
    logits_ptrs = logits_ptr + tl.minimum(token, num_tokens - 1) * logits_stride + experts
    scoring: tl.constexpr = config.scoring
    scores = _score_experts(tl.load(logits_ptrs, expert_mask, other=-float("inf")), scoring)

    ranks = tl.arange(0, config.top_k_pow2)[None, :]
    out_mask = (token < num_tokens) & (ranks < config.top_k)
    if given_ids_ptr is None:
        biased_scores = scores if bias_ptr is None else scores + tl.load(bias_ptr + experts, expert_mask, other=0.0)
        topk_columns = _grouped_topk(biased_scores, expert_mask, config)
        ids = topk_columns // config.group_size_pow2 * config.group_size + topk_columns % config.group_size_pow2
    else:
        ids = tl.load(given_ids_ptr + token * config.top_k + ranks, out_mask, other=0).to(tl.int32)
        topk_columns = ids // config.group_size * config.group_size_pow2 + ids % config.group_size
    weights = tl.where(ranks < config.top_k, tl.gather(scores, topk_columns, 1), 0.0)
    if config.normalize:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20
    tl.store(topk.ids + token * config.top_k + ranks, ids.to(tl.int64), out_mask)
    tl.store(topk.weights + token * config.top_k + ranks, weights * scale, out_mask)


def route(logits: Tensor, routing: Routing, ids: Tensor | None) -> TopK:
    """Implements `MoEOps.route`."""
    num_tokens, num_experts = logits.shape
    group_size = num_experts // routing.groups
    num_groups_pow2 = next_power_of_2(routing.groups)
    group_size_pow2 = next_power_of_2(group_size)
    config = _Config(
        top_k=routing.top_k,
        top_k_pow2=next_power_of_2(routing.top_k),
        num_groups=routing.groups,
        num_groups_pow2=num_groups_pow2,
        group_size=group_size,
        group_size_pow2=group_size_pow2,
        num_kept_groups=routing.kept_groups,
        group_score_terms=routing.group_score_terms,
        scoring=routing.scoring,
        normalize=routing.normalize,
        BLOCK_M=cdiv(_SCORES_PER_PROGRAM, num_groups_pow2 * group_size_pow2),
    )
    weights = logits.new_empty(num_tokens, routing.top_k)
    topk = TopK(torch.empty_like(weights, dtype=torch.int64), weights)
    launch(
        _route_kernel,
        (cdiv(num_tokens, config.BLOCK_M),),
        logits,
        routing.bias,
        None if ids is None else ids.contiguous(),
        topk,
        logits.stride(0),
        float(routing.scale),
        num_tokens,
        config,
        num_warps=2,
    )
    return topk
