"""Whole models give the same bits with their routed experts on disk as with them in memory."""

import os

import pytest
import torch

from gguf_models import write_gguf
from local_ranks import logprobs_on_threads
from local_shard import LocalShard
from oracle import random_ids
from stored_formats import FORMATS, projections, write_published_v4_twins, write_twins
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_server.checkpoint.gguf.model import read_gguf
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.load import CheckedModel
from text_generation_server.system.errors import CheckpointChangedError
from text_generation_server.weights.loader import Weights
from tiny_models import QWEN3_MOE, V3_ROUTING, write_accurate_mtp, write_deepseek, write_deepseek_v4, write_llama

PROMPTS = [random_ids(40), random_ids(9), random_ids(70)]
# Budgets for the least that a store can take, for some of the experts, and for every expert.
NONE, SOME, ALL = 0, 900_000, 10**9


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("deepseek"), **V3_ROUTING)


def assert_same_bits(path, budgets=(NONE, SOME), **options):
    def run(budget):
        shard = LocalShard(path, **{"dtype": torch.bfloat16} | options, expert_cache=budget)
        return shard, shard.run(PROMPTS, new_tokens=6, chunks=[40, 4, 33])

    _, expected = run(None)
    assert all(len(result.sampled) >= 6 and not result.error for result in expected)
    for budget in budgets:
        shard, results = run(budget)
        assert results == expected
        assert shard.expert_store.stats().misses > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_any_budget(deepseek, backend, dtype):
    assert_same_bits(deepseek, (NONE, SOME, ALL), backend=backend, dtype=dtype)


@pytest.mark.parametrize("quantize", ["fp8", "int8", "int4"])
def test_quantizing_as_experts_are_read(deepseek, quantize):
    assert_same_bits(deepseek, quantize=quantize)


@pytest.mark.parametrize("name", ["fp8 blocks", "ct int4 act-order", "ct nvfp4", "gptq int3 act-order", "awq", "exl2"])
def test_each_family_of_formats(deepseek, tmp_path, name):
    stored, _ = write_twins(deepseek, tmp_path, FORMATS[name].config, projections(FORMATS[name].write))
    assert_same_bits(stored, [SOME])


@pytest.mark.parametrize("types", ["Q4_K", "IQ2_XXS"])
def test_gguf(tmp_path, types):
    path, _ = write_gguf(tmp_path, "deepseek2", types, parts=2)
    assert_same_bits(path)


def test_hash_routing(tmp_path):
    stored, _ = write_published_v4_twins(write_deepseek_v4(tmp_path / "source"), tmp_path)
    assert_same_bits(stored, (NONE, SOME, ALL))


def test_qwen3_moe(tmp_path):
    assert_same_bits(write_llama(tmp_path, **QWEN3_MOE))


def test_the_experts_of_the_draft_model(tmp_path):
    assert_same_bits(write_accurate_mtp(tmp_path), speculate=2)


@pytest.mark.parametrize(("world_size", "expert_parallel"), [(2, False), (3, False), (3, True)])
def test_any_shard_count(deepseek, world_size, expert_parallel):
    def score(budget):
        return logprobs_on_threads(world_size, deepseek, "cpu", PROMPTS[0], 7, expert_parallel, expert_cache=budget)

    assert score(NONE) == score(ALL) == score(None)


def test_loading_reads_and_counts_only_what_is_resident(deepseek):
    def progress(budget):
        reports = []
        checked = CheckedModel.open(deepseek, CpuBackend(torch.bfloat16, 2), Ranks(), None, speculative=False)
        checked.load(lambda *report: reports.append(report), budget)
        assert reports == sorted(reports)
        return reports[-1], checked

    (done, total), checked = progress(None)
    sizes = {name: header.nbytes for name, header in checked.source.headers.items()}
    assert done == total == sum(sizes.values())
    (done, total), checked = progress(ALL)
    routed = {name for name in sizes if ".experts." in name}
    assert done == total == sum(sizes[name] for name in sizes.keys() - routed)
    assert checked.tensors.unused.keys() == routed


def test_a_cache_that_holds_every_expert_reads_each_once(deepseek):
    shard = LocalShard(deepseek, expert_cache=ALL)
    shard.run(PROMPTS, new_tokens=3)
    before = shard.expert_store.stats()
    shard.run(PROMPTS, new_tokens=3)
    after = shard.expert_store.stats()
    assert after.hits > before.hits
    assert (after.misses, after.cached_bytes) == (before.misses, before.cached_bytes)


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_a_file_that_is_cut_fails_the_step_by_name(tmp_path, container):
    path = write_deepseek(tmp_path) if container == "safetensors" else write_gguf(tmp_path, "deepseek2")[0]
    shard = LocalShard(path, expert_cache=NONE)
    for file in tmp_path.rglob(f"*.{container}"):
        os.truncate(file, 1000)
    with pytest.raises(CheckpointChangedError, match=rf"\.{container} was cut off while it was in use"):
        shard.run(PROMPTS, new_tokens=1)


def test_the_store_reads_rows_of_a_quantized_gguf_table(tmp_path):
    path, _ = write_gguf(tmp_path, "deepseek2", "Q4_K")
    checked = CheckedModel.open(path, CpuBackend(torch.bfloat16, 2), Ranks(), None, speculative=False)
    store = checked.load(expert_cache_bytes=NONE).expert_store
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    read = Weights(checked.tensors, Ranks()).open_table(name, (256, 256), ["Q4_K"])
    rows = store.read_rows(read, [255, 3, 3]).result()

    stored = read_gguf(path).tensors["blk.1.ffn_up_exps.weight"]
    blocks = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)[stored.offset :][: stored.nbytes]
    assert torch.equal(rows, blocks.view(4, 256, -1)[2, [255, 3, 3]])
    assert store.stats().read_bytes == 2 * rows.shape[1]
