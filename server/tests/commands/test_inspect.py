"""The `inspect` command's report, compared with the tensors themselves and with published figures."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from gguf import GGUFReader

from gguf_models import ARCHITECTURES, write_gguf
from local_shard import LocalShard
from oracle import write_fp8_twins
from references import SHARED, needs_shared
from text_generation_server.commands.inspect import report as inspection
from text_generation_server.commands.inspect.render import print_report
from text_generation_server.commands.inspect.report import inspect_model
from tiny_models import (
    edit_config,
    read_tensors,
    write_deepseek,
    write_deepseek_v4,
    write_deepseek_v32,
    write_llama,
    write_tensors,
)

CONFIGS = SHARED / "reference/configs"


@pytest.fixture
def inspect(capsys):
    """A function that runs `inspect`, and returns whether the model loads and what was printed."""

    def inspect(folder, as_json=True):
        report = inspect_model(str(folder), None)
        capsys.readouterr()
        print_report(report, as_json)
        printed = capsys.readouterr().out
        return report.loads, json.loads(printed) if as_json else printed

    return inspect


def test_formats_and_sizes_come_from_the_headers(tmp_path, inspect):
    source = write_deepseek(tmp_path / "source")
    folder, _ = write_fp8_twins(source, tmp_path / "fp8", tmp_path / "f32", keep=["layers.1.mlp.experts.3.up_proj"])
    tensors = read_tensors(folder)
    matrices = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 2}
    loads, report = inspect(folder)
    assert loads
    assert report["quantize"] == ["fp8"]
    assert report["weights"] == sum(tensor.numel() for name, tensor in matrices.items() if name.endswith("weight"))
    stored = sum(tensor.nbytes for tensor in matrices.values())
    assert report["bits_per_weight"] == round(8 * stored / report["weights"], 2)
    up = [group for group in report["layers"] if group["name"] == "model.layers.*.mlp.experts.*.up_proj"]
    assert [(group["matrices"], group["bits_per_weight"]) for group in up] == [(15, 8.01), (1, 16)]

    one, two, _ = report["shards"]
    assert one["weight_bytes"] == stored + 2 * 3 * tensors["model.layers.0.self_attn.kv_b_proj.weight"].numel()
    assert 0.5 < two["weight_bytes"] / one["weight_bytes"] < 0.6
    # Every rank caches the whole MLA latent.
    assert one["cache_bytes_per_token"] == two["cache_bytes_per_token"] == 3 * (160 + 64) * 2
    assert report["shard_counts"] == [1, 2, 3, 4]


def test_a_tied_matrix_counts_once_and_kv_heads_are_sharded(tmp_path, inspect):
    _, report = inspect(write_llama(tmp_path, tie_word_embeddings=True))
    assert report["weights"] == sum(tensor.numel() for tensor in read_tensors(tmp_path).values() if tensor.ndim == 2)
    assert [shard["cache_bytes_per_token"] for shard in report["shards"]] == [640, 320, 320]


def test_a_narrow_layer_limits_the_shard_count(tmp_path, inspect):
    assert inspect(write_llama(tmp_path, intermediate_size=3))[1]["shard_counts"] == [1, 2, 3]


def test_the_reason_is_the_one_that_loading_gives(tmp_path, inspect):
    tensors = read_tensors(write_llama(tmp_path))
    write_tensors(tmp_path, tensors | {"[bold]stray": tensors["model.norm.weight"]})
    with pytest.raises(Exception, match="stray") as refusal:
        LocalShard(tmp_path)
    loads, report = inspect(tmp_path)
    assert (loads, report["loads"], report["problem"]) == (False, False, str(refusal.value))
    assert str(refusal.value) in inspect(tmp_path, as_json=False)[1]
    edit_config(tmp_path, model_type="bloom")
    assert "'bloom' is not supported" in inspect(tmp_path)[1]["problem"]


def test_the_text_has_every_group(tmp_path, inspect):
    folder = write_deepseek(tmp_path)
    _, text = inspect(folder, as_json=False)
    assert all(group["name"] in text for group in inspect(folder)[1]["layers"])
    assert "--num-shard from 1 to 4" in text


@pytest.mark.parametrize("write", [write_llama, write_deepseek_v32, write_deepseek_v4])
def test_a_config_alone_plans_what_its_weights_need(tmp_path, inspect, write):
    folder, alone = write(tmp_path / "whole"), tmp_path / "alone"
    alone.mkdir()
    shutil.copy(folder / "config.json", alone)
    _, expected = inspect(folder)
    for path in (alone, folder / "config.json"):
        assert inspect(path) == (True, expected | {"model": str(path), "from_config": True})
    assert "No weights were read" in inspect(alone, as_json=False)[1]


@needs_shared
@pytest.mark.parametrize(
    ("free_gb", "runs"),
    [(40, ["memory"] * 3), (12, ["disk", "disk", "memory"]), (2.5, ["no", "disk", "disk"]), (1, ["no"] * 3)],
)
def test_it_says_how_the_model_would_run_here(inspect, monkeypatch, free_gb, runs):
    monkeypatch.setattr(inspection, "available_memory", lambda: int(free_gb * 1e9))
    monkeypatch.setattr(inspection, "_LISTED_SHARD_COUNTS", [1])
    fits = inspect(CONFIGS / "DeepSeek-V2-Lite-Chat.json")[1]["this_machine"]
    assert [(fit["quantize"], fit["runs"]) for fit in fits] == list(zip([None, "fp8", "int4"], runs, strict=True))
    # V2-Lite has 26 layers of 64 routed experts.
    assert fits[0]["expert_bytes"] == pytest.approx(26 * 64 * 3 * 2048 * 1408 * 2, rel=0.07)
    assert all(fit["resident_bytes"] + fit["expert_cache_bytes"] < free_gb * 1e9 for fit in fits if fit["runs"] != "no")


def test_the_text_says_when_a_model_would_run_from_disk_or_not_at_all(tmp_path, inspect, monkeypatch):
    folder = write_deepseek(tmp_path)
    for free_bytes, words in (10**10, "run in memory"), (4 * 10**8, "run from disk"), (10**8, "not run"):
        monkeypatch.setattr(inspection, "available_memory", lambda free_bytes=free_bytes: free_bytes)
        assert f"As stored, it would {words}" in inspect(folder, as_json=False)[1]


def test_a_path_that_is_not_utf_8_is_printed_with_escapes():
    command = [sys.executable, "-m", "text_generation_server", "inspect", b"/caf\xe9.gguf"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "utf-8:strict"})
    assert result.stdout == rb"/caf\udce9.gguf would not load: /caf\udce9.gguf is missing" + b"\n"


def test_a_config_alone_is_not_guessed_at(tmp_path, inspect):
    edit_config(write_llama(tmp_path), quantization_config={"quant_method": "gptq"})
    assert "quant_method ('gptq') cannot be planned" in inspect(tmp_path / "config.json")[1]["problem"]
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    assert "no .safetensors or .gguf weights" in inspect(tmp_path)[1]["problem"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_gguf_model_has_its_types_and_the_shape_of_its_twin(tmp_path, inspect, architecture):
    path, twin = write_gguf(tmp_path, architecture, ["Q4_K", "IQ2_XXS"], parts=2)
    parts = sorted(path.parent.iterdir())
    counts, sizes = Counter(), Counter()
    for tensor in (tensor for part in parts for tensor in GGUFReader(part).tensors):
        counts[tensor.tensor_type.name] += 1
        sizes[tensor.tensor_type.name] += tensor.n_bytes

    loads, report = inspect(parts[1])
    assert loads
    assert report["gguf_files"] == [part.name for part in parts]
    assert report["tensor_types"] == [
        {"name": name, "tensors": counts[name], "bytes": size} for name, size in sizes.most_common()
    ]
    assert report["quantize"] == ["gguf"]
    _, expected = inspect(twin)
    assert (expected["gguf_files"], expected["tensor_types"]) == ([], [])
    assert all(report[key] == expected[key] for key in ("model_type", "weights", "shard_counts"))
    assert report["shards"][0]["cache_bytes_per_token"] == expected["shards"][0]["cache_bytes_per_token"]


def test_the_memory_of_a_gguf_model_is_its_matrices_and_a_copy_of_w_uk(tmp_path, inspect):
    path, _ = write_gguf(tmp_path, "deepseek2", "Q4_K")
    matrices = [tensor for tensor in GGUFReader(path).tensors if len(tensor.shape) > 1]
    copies = sum(2 * tensor.n_elements for tensor in matrices if "attn_k_b" in tensor.name)
    assert inspect(path)[1]["shards"][0]["weight_bytes"] == sum(tensor.n_bytes for tensor in matrices) + copies


def test_a_tag_on_the_hub_is_inspected_with_no_download(tmp_path, inspect, hub):
    path, _ = write_gguf(tmp_path, parts=2)
    parts = {f"Q8_0/{part.name}": part.read_bytes() for part in sorted(path.parent.iterdir())}
    hub.publish("acme/tiny", parts | {"tiny-Q2_K.gguf": b"other"})
    _, expected = inspect(path.parent)
    assert inspect("acme/tiny:Q8_0") == (True, expected | {"model": "acme/tiny:Q8_0", "gguf_files": list(parts)})
    assert hub.downloads == []
    _, text = inspect("acme/tiny:Q8_0", as_json=False)
    assert "'Q8_0/tiny-00001-of-00002.gguf', the first of 2 parts" in text
    assert ["F32", "5", "5.1", "kB"] in [line.split() for line in text.splitlines()]


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "tokenizer.ggml.pre"),
        ({"llama.logit_scale": 2.0}, "llama.logit_scale"),
        ({"llama.feed_forward_length": 512}, "blk.0.ffn_gate.weight"),
    ],
)
def test_a_refusal_names_the_gguf_file_and_the_cause(tmp_path, inspect, metadata, cause):
    path, _ = write_gguf(tmp_path, num_hidden_layers=1, metadata=metadata)
    loads, report = inspect(path)
    assert not loads
    assert str(path) in report["problem"]
    assert cause in report["problem"]
    path.write_bytes(path.read_bytes()[:-1000])
    assert f"{path} is cut off" in inspect(path)[1]["problem"]


@needs_shared
@pytest.mark.parametrize(
    ("name", "billions", "bits", "values_per_token", "max_num_shard"),
    [
        ("V2-Lite-Chat", 15.7, 16, 27 * 576, 16),
        ("V3.2", 671.9, 8.03, 61 * (576 + 128), 128),
        # A token has 3,440 values. In 20 layers, each block also reserves an entry that only every fourth block fills.
        ("V4-Flash", 284.3, 4.39, 3440 + 20 * 12, 8),
    ],
)
def test_the_published_configs(inspect, monkeypatch, name, billions, bits, values_per_token, max_num_shard):
    # Each shard count needs a dry run, which takes seconds at this size.
    monkeypatch.setattr(inspection, "_LISTED_SHARD_COUNTS", [1])
    _, report = inspect(CONFIGS / f"DeepSeek-{name}.json")
    assert (round(report["weights"] / 1e9, 1), report["bits_per_weight"]) == (billions, bits)
    assert report["shards"][0]["cache_bytes_per_token"] == 2 * values_per_token
    assert report["shard_counts"][-1] == max_num_shard
