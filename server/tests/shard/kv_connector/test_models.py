"""Every kind of KV cache comes back from disk bit for bit, and only for the model and the settings that wrote it."""

from dataclasses import replace

import pytest
import torch

from local_connector import LocalConnector, keyed_blocks
from local_shard import LocalShard
from oracle import random_ids
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard import kv_cache
from text_generation_server.shard.kv_connector import factory
from text_generation_server.shard.kv_connector.files import size_on_disk
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.sampling.params import LogprobsMode, SamplingParams
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.step import Admission, ScheduledChunk, StepInput
from tiny_models import write_accurate_mtp, write_deepseek, write_deepseek_v4, write_deepseek_v32, write_llama

# The prefix ends inside one of V4's groups of 128 positions, which the rest of the prompt completes.
PREFIX_BLOCKS, PROMPT_BLOCKS = 7, 9
PREFIX_TOKENS = PREFIX_BLOCKS * kv_cache.BLOCK_SIZE
PROMPT = random_ids(PROMPT_BLOCKS * kv_cache.BLOCK_SIZE - 9)


def connect(runner, folder, ranks=None, digest="weights", **settings):
    config = ShardConfig(prefix_cache_dir=folder / "cache", **settings)
    return LocalConnector(factory.make_connector(runner, ranks or Ranks(), config, digest))


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (write_llama, {"dtype": torch.bfloat16}),
        (write_deepseek, {"backend": "reference"}),
        (write_deepseek_v32, {}),
        (write_deepseek_v4, {}),
        (write_deepseek_v4, {"dtype": torch.float16, "speculate": 2}),
        (write_accurate_mtp, {"speculate": 2}),
    ],
)
def test_a_loaded_prefix_continues_as_the_computed_one_does(tmp_path, write, options):
    shard = LocalShard(write(tmp_path), blocks=2 * PROMPT_BLOCKS, **options)
    worker, window = shard.worker, kv_cache.window_blocks(shard.model)

    def prefix_blocks(table):
        windows = keyed_blocks("prefix", table[:PREFIX_BLOCKS], is_sliding_window=True)
        return keyed_blocks("prefix", table[:PREFIX_BLOCKS]) + windows[PREFIX_BLOCKS - window :]

    def continue_prefix(id, table):
        """Returns the rest of the prompt's log-probabilities and the next token, and what the MTP layer cached."""
        admission = Admission(id, PROMPT, len(PROMPT), SamplingParams(logprobs=LogprobsMode.RAW))
        length = len(PROMPT) - PREFIX_TOKENS
        chunk = ScheduledChunk(id, PREFIX_TOKENS, length, table, table, sample=True, score_prompt=True)
        [result] = worker.step(StepInput(admitted=[admission], chunks=[chunk]))
        assert result.error is None
        drafted = [tensor[table[:PREFIX_BLOCKS]] for layer in shard.kv_cache.draft_layers for tensor in layer]
        return result.prompt, result.sampled, [tensor.tolist() for tensor in drafted]

    table = list(range(PROMPT_BLOCKS))
    prefix = ScheduledChunk(0, 0, PREFIX_TOKENS, table[:PREFIX_BLOCKS], table[:PREFIX_BLOCKS])
    worker.step(StepInput(admitted=[Admission(0, PROMPT, len(PROMPT))], chunks=[prefix]))
    before = connect(worker.model_runner, tmp_path)
    before.store(prefix_blocks(table))
    before.flush()
    expected = continue_prefix(1, table)

    for tensor in shard.kv_cache.tensors():
        tensor.fill_(torch.nan)
    table = [2 * PROMPT_BLOCKS - 1 - block for block in table]
    assert connect(worker.model_runner, tmp_path).load(prefix_blocks(table)) == PREFIX_BLOCKS + window
    assert continue_prefix(2, table) == expected


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_accurate_mtp(tmp_path_factory.mktemp("model"))


def runner_of(model, **options):
    return LocalShard(model, blocks=4, **options).worker.model_runner


def test_whatever_changes_a_blocks_bytes_is_a_miss(model, tmp_path, monkeypatch):
    runner = runner_of(model)
    two_ranks = Ranks(rank=0, world_size=2)
    for ranks in (Ranks(), two_ranks):
        first = connect(runner, tmp_path, ranks)
        first.store(keyed_blocks("a", [0]))
        first.flush()
    assert connect(runner, tmp_path, max_concurrent_requests=3, expert_cache_size=1).keys == first.keys != set()
    assert connect(runner, tmp_path, two_ranks).keys == first.keys

    fp8 = runner_of(model).backend
    fp8.cache_dtype = torch.float8_e4m3fn
    others = [
        connect(runner, tmp_path, digest="other weights"),
        connect(runner, tmp_path, quantize="int8"),
        connect(runner_of(model, dtype=torch.float16), tmp_path),
        connect(runner_of(model, backend="reference"), tmp_path),
        connect(runner_of(model, speculate=1), tmp_path),
        connect(ModelRunner(runner.model, fp8, kv_cache.allocate(runner.model, fp8, 1)), tmp_path),
        connect(runner, tmp_path, replace(two_ranks, rank=1)),
        connect(runner, tmp_path, replace(two_ranks, world_size=3)),
        connect(runner, tmp_path, replace(two_ranks, expert_parallel=True)),
    ]
    monkeypatch.setattr(factory.metadata, "version", lambda _: "99")
    others.append(connect(runner, tmp_path))
    assert [other.keys for other in others] == [set()] * 10


def test_a_hosts_ranks_share_the_size_and_evict_other_models_but_not_each_other(model, tmp_path):
    runner = runner_of(model)
    size = 8 * size_on_disk(kv_cache.block_bytes(runner.model, torch.float32, torch.float32).full)
    earlier = connect(runner, tmp_path, digest="earlier", prefix_cache_size=size)
    for name in "ab":
        earlier.store(keyed_blocks(name, range(4)))
        earlier.flush()
    assert earlier.stats.stored_bytes == size

    blocks = keyed_blocks("a", range(4))
    for rank in (0, 1):
        later = connect(runner, tmp_path, Ranks(rank, world_size=2), prefix_cache_size=size)
        later.store(blocks)
        later.flush()
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= size
    for rank in (0, 1):
        assert all(connect(runner, tmp_path, Ranks(rank, world_size=2), prefix_cache_size=size).has(blocks))
