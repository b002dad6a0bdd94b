"""`--quantize int8` and `int4` stay within their precision budgets, when the cpu back end serves a real model."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from api_client import openai_client
from oracle import Oracle
from serving import serve

from .test_numerics import SMOLLM2, budget_passages, score


@pytest.fixture(scope="module")
def smollm2():
    folder = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))
    passages, oracle = budget_passages(folder), Oracle(folder)
    return folder, passages, torch.tensor([oracle.logprobs(ids) for ids in passages])


@pytest.mark.parametrize(("value", "most_difference", "most_perplexity"), [("int8", 0.09, 1.01), ("int4", 0.62, 1.25)])
def test_smollm2_is_within_the_budget(smollm2, value, most_difference, most_perplexity):
    folder, passages, expected = smollm2
    with serve(folder, "--quantize", value, "--backend", "cpu") as server:
        errors = torch.tensor([score(openai_client(server), ids) for ids in passages]) - expected
    difference, perplexity = errors.abs().mean().item(), (-errors.mean()).exp().item()
    print(f"{value}: mean |Δ logprob| {difference:.3f}, perplexity ×{perplexity:.3f}")
    assert difference < most_difference
    assert perplexity < most_perplexity
