"""ShardConfig, which travels from the launcher to the shards as JSON."""

import subprocess
import sys
from pathlib import Path

import pytest

from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.shard.settings import BackendName, Dtype, KVCacheDtype, ShardConfig


@pytest.mark.parametrize("cuda_graphs", [None, (), (1, 2)])
def test_enums_and_tuples_survive_the_json_round_trip(cuda_graphs):
    sent = ShardConfig(
        quantize="fp8", dtype="float16", backend="triton", kv_cache_dtype="fp8_e5m2", cuda_graphs=cuda_graphs
    )
    received = ShardConfig.from_json(sent.to_json())
    assert received == sent
    assert received.quantize is Quantize.FP8
    assert received.dtype is Dtype.FLOAT16
    assert received.backend is BackendName.TRITON
    assert received.kv_cache_dtype is KVCacheDtype.FP8_E5M2
    assert received.cuda_graphs == cuda_graphs


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="tpu"):
        ShardConfig(backend="tpu")


def test_the_module_needs_only_the_standard_library():
    source_root = Path(__file__).parents[2]
    # -S leaves site-packages off the path, and -E ignores PYTHONPATH.
    command = [sys.executable, "-S", "-E", "-c", "import text_generation_server.shard.settings"]
    subprocess.run(command, cwd=source_root, check=True)
