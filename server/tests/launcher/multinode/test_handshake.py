"""The comparison of settings between the leader and a follower."""

import json
from dataclasses import dataclass, fields

import pytest

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.multinode.handshake import describe_differences, handshake_fields
from text_generation_server.shard.settings import HOST_FIELDS, ShardConfig

LEADER = {"MODEL_ID": "m", "NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_SECRET": "s", "BENTHIC_DEVICE": "cuda"}
# For each field of ShardConfig, this has a variable that changes it, and how the refusal names that change.
CHANGES = {
    "max_batch_prefill_tokens": ({"MAX_BATCH_PREFILL_TOKENS": "8"}, "--max-batch-prefill-tokens is 8"),
    "max_concurrent_requests": ({"MAX_CONCURRENT_REQUESTS": "8"}, "--max-concurrent-requests is 8"),
    "max_batch_total_tokens": ({"MAX_BATCH_TOTAL_TOKENS": "8"}, "--max-batch-total-tokens is 8"),
    "max_total_tokens": ({"MAX_TOTAL_TOKENS": "8"}, "--max-total-tokens is 8"),
    "speculate": ({"SPECULATE": "2"}, "--speculate is 2"),
    "quantize": ({"QUANTIZE": "fp8"}, '--quantize is "fp8"'),
    "dtype": ({"DTYPE": "float16"}, '--dtype is "float16"'),
    "backend": ({"BENTHIC_BACKEND": "reference"}, '--backend is "reference"'),
    "device": ({"BENTHIC_DEVICE": "xpu"}, '--device is "xpu"'),
    "kv_cache_dtype": ({"KV_CACHE_DTYPE": "fp8_e5m2"}, '--kv-cache-dtype is "fp8_e5m2"'),
    "cuda_graphs": ({"CUDA_GRAPHS": "2,1"}, '--cuda-graphs is "1,2"'),
    "cuda_memory_fraction": ({"CUDA_MEMORY_FRACTION": "0.5"}, "--cuda-memory-fraction is 0.5"),
    "expert_parallel": ({"EXPERT_PARALLEL": "true"}, "--expert-parallel is true"),
    "wiggle_room": ({"TGI_WIGGLE_ROOM": "0.5"}, "TGI_WIGGLE_ROOM is 0.5"),
}


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return Checkpoint("m", tmp_path, {}, None)


@pytest.fixture
def differences(invoke, checkpoint):
    """A function from the variables of the leader and of a follower to the reasons for refusing the follower."""

    def differences(leader_env, follower_env):
        leader = handshake_fields(invoke(**leader_env)[0], checkpoint)
        follower = handshake_fields(invoke(**follower_env, NODE_RANK="1")[0], checkpoint)
        # The follower's fields travel as JSON.
        return describe_differences(leader, json.loads(json.dumps(follower)), node_rank=1)

    return differences


@pytest.mark.parametrize("name", [field.name for field in fields(ShardConfig) if field.name not in HOST_FIELDS])
def test_a_difference_in_any_field_of_the_config_is_named(differences, name):
    change, phrase = CHANGES[name]
    [difference] = differences(LEADER, LEADER | change)
    assert difference.startswith(f"{phrase} on node 1 but ")


@pytest.mark.parametrize("name", CHANGES)
def test_hosts_that_make_the_same_change_agree(differences, name):
    change, _ = CHANGES[name]
    assert differences(LEADER | change, LEADER | change) == []


def test_hosts_may_differ_in_what_depends_on_their_memory_and_disks(differences):
    assert differences(LEADER, LEADER | {"EXPERT_CACHE_SIZE": "1GB"}) == []
    other_disk = {"PREFIX_CACHE_DIR": "/b", "PREFIX_CACHE_SIZE": "1GB"}
    assert differences(LEADER | {"PREFIX_CACHE_DIR": "/a"}, LEADER | other_disk) == []


def test_all_hosts_keep_the_prefix_cache_on_disk_or_none_does(differences):
    [difference] = differences(LEADER | {"PREFIX_CACHE_DIR": "/a"}, LEADER)
    assert difference == "the use of --prefix-cache-dir is false on node 1 but true on node 0"


def test_a_new_field_of_the_config_is_compared_with_no_other_edit(invoke, checkpoint, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class ExtendedConfig(ShardConfig):
        new_option: int = 7

    monkeypatch.setattr(Settings, "shard_config", ExtendedConfig())
    settings, _ = invoke(**LEADER)
    assert handshake_fields(settings, checkpoint)["--new-option"] == 7
