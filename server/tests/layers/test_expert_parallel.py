"""Expert parallelism, where a rank holds some experts whole, gives the same results as a single rank."""

import pytest

from local_ranks import logprobs_on_ranks
from oracle import Oracle, random_ids
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.dry_run import dry_run_model
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.system.errors import StartupError
from tiny_models import QWEN3_MOE, V3_ROUTING, write_deepseek, write_deepseek_v4, write_llama


def test_uneven_shards_of_the_experts_match_transformers(tmp_path):
    folders = [
        write_deepseek(tmp_path / "v3", **V3_ROUTING),
        write_llama(tmp_path / "qwen", **QWEN3_MOE),
        write_deepseek_v4(tmp_path / "v4", n_routed_experts=7),
    ]
    # With the short prompt, some ranks hold none of the selected experts.
    cases = [
        (folder, backend, random_ids(n)) for folder in folders for backend in ("cpu", "reference") for n in (2, 40)
    ]
    oracles = {folder: Oracle(folder) for folder in folders}
    for (folder, _, ids), scored in zip(cases, logprobs_on_ranks(3, cases, expert_parallel=True), strict=True):
        assert scored == pytest.approx(oracles[folder].logprobs(ids), abs=1e-3)


def test_each_expert_is_whole_on_exactly_one_rank(tmp_path):
    # With more than ten experts, the name of expert 1 is a prefix of other experts' names.
    source = ModelSource.open(write_deepseek(tmp_path, n_routed_experts=12, num_hidden_layers=2))
    dry_runs = [dry_run_model(source, Ranks(rank, 4, expert_parallel=True)) for rank in range(4)]
    matrices = [matrix for result in dry_runs for matrix in result.matrices if ".experts." in matrix.prefix]
    assert len(matrices) == len({matrix.prefix for matrix in matrices}) == 12 * 3
    assert all(matrix.num_local_weights == matrix.shape[0] * matrix.shape[1] for matrix in matrices)


def test_more_ranks_than_experts_are_refused(tmp_path):
    source = ModelSource.open(write_llama(tmp_path, **QWEN3_MOE | {"num_experts": 2}))
    with pytest.raises(StartupError, match="lower --num-shard"):
        dry_run_model(source, Ranks(0, 3, expert_parallel=True))
