"""What the command writes, as the compressed-tensors library and our own loaders read it."""

import json
import re
import shutil

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig

from local_shard import LocalShard
from oracle import fp8_blocks, random_ids, write_fp8_twins
from stored_formats import FORMATS, compressed, is_projection, projections, write_published_v4_twins, write_twins
from text_generation_server.commands.quantize import jobs
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.dry_run import dry_run_model
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.tensors import Tensors
from tiny_models import edit_config, read_tensors, write_deepseek, write_deepseek_v4, write_llama, write_tensors

CT = "compressed-tensors"
PROMPT = random_ids(24)
UNQUANTIZED_MTP_LAYERS = [
    f"model.layers.2.{name}" for name in ("eh_proj", "embed_tokens", "mlp.gate", "shared_head.head")
]
ALWAYS_UNQUANTIZED = ["lm_head", "model.embed_tokens", "model.layers.1.mlp.gate", *UNQUANTIZED_MTP_LAYERS]
LAYER = "model.layers.1.self_attn.o_proj"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def ignored(folder):
    return config_of(folder)["quantization_config"]["ignore"]


def our_weights(folder):
    """Returns each served matrix as Benthic's loaders dequantise it, by its layer's name."""
    source = ModelSource.open(folder)
    tensors = Tensors(source.headers)
    return {
        matrix.prefix: source.loader.read(tensors, matrix.prefix, matrix.shape, *map(range, matrix.shape)).dequantize()
        for matrix in dry_run_model(source, Ranks()).matrices
    }


def library_tensors(folder):
    """Returns the checkpoint's tensors, with each quantised matrix decompressed by compressed-tensors."""
    config = QuantizationConfig.model_validate(config_of(folder)["quantization_config"])
    (scheme,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    assert compressor.can_compress(torch.nn.Linear, scheme)
    tensors = read_tensors(folder)
    matrices = {name.rpartition(".")[0] for name in tensors if tensors[name].ndim == 2 and ".weight" in name}
    for layer in matrices - set(config.ignore):
        state = {name: tensors.pop(f"{layer}.{name}") for name in compressor.compression_param_names(scheme)}
        if state["weight_scale"].dtype == torch.bfloat16:
            # The library would otherwise round the dequantised weights to the scales' dtype.
            state["weight_scale"] = state["weight_scale"].float()
        tensors[f"{layer}.weight"] = compressor.decompress(state, scheme)["weight"].float()
    return tensors


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in actual if not torch.equal(actual[name].float(), expected[name].float())] == []


@pytest.mark.parametrize(
    ("scheme", "activations", "max_error"),
    [
        ("fp8-block", "group", 0.03),
        ("fp8-block", "token", 0.03),
        ("fp8-block", "none", 0.03),
        ("fp8-dynamic", "token", 0.03),
        ("fp8-dynamic", "none", 0.03),
        ("int8", "none", 0.01),
        ("int8", "token", 0.01),
        ("int4", "none", 0.09),
        ("mxfp8", "group", 0.03),
        ("mxfp8", "none", 0.03),
        ("mxfp4", "none", 0.12),
        ("mxfp4", "group", 0.12),
        ("nvfp4", "none", 0.10),
    ],
)
def test_the_library_decodes_the_same_weights_and_they_serve(
    source, quantize, tmp_path, scheme, activations, max_error
):
    out, summary = quantize(source, scheme, CT, activations)
    assert ignored(out) == ALWAYS_UNQUANTIZED
    theirs, ours, original = library_tensors(out), our_weights(out), read_tensors(source)
    assert theirs.keys() == original.keys()
    assert_same(ours, {layer: theirs[f"{layer}.weight"] for layer in ours})

    errors = {name: (theirs[name].float() - x).norm() / x.float().norm() for name, x in original.items()}
    rounded = {name for name in errors if "_proj" in name and "eh_proj" not in name}
    assert all(0 < error < max_error if name in rounded else error == 0 for name, error in errors.items())
    percent, worst = re.search(r"worst layers:\n +([\d.]+)% +(\S+)", summary).groups()
    assert worst + ".weight" == max(errors, key=errors.get)
    assert float(percent) == pytest.approx(100 * float(max(errors.values())), abs=0.006)

    decoded = shutil.copytree(source, tmp_path / "decoded")
    write_tensors(decoded, theirs)
    assert LocalShard(out).logprobs(PROMPT) == pytest.approx(LocalShard(decoded).logprobs(PROMPT), abs=1e-3)


def test_native_is_deepseeks_layout(source, quantize, tmp_path):
    out, summary = quantize(source, "fp8-block")
    stored, _ = write_fp8_twins(source, tmp_path / "fp8", tmp_path / "f32", keep=["eh_proj"])
    assert_same(read_tensors(out), read_tensors(stored))
    assert "Ending in a short block" in summary


@pytest.mark.parametrize(("scheme", "flag"), [("fp8-block", "fp8"), ("int8", "int8"), ("int4", "int4")])
def test_writing_and_quantizing_at_load_give_one_model(source, quantize, scheme, flag):
    out, _ = quantize(source, scheme)
    expected = LocalShard(source, quantize=flag).logprobs(PROMPT)
    assert LocalShard(out, quantize=flag).logprobs(PROMPT) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scheme", ["fp8-block", "int4", "nvfp4"])
def test_slices_and_files_of_any_size_give_the_same_tensors(source, quantize, monkeypatch, scheme):
    whole, _ = quantize(source, scheme)
    monkeypatch.setattr(jobs, "_WEIGHTS_PER_SLICE", 8000)
    split, _ = quantize(source, scheme, max_file_bytes=300_000)
    assert_same(read_tensors(split), read_tensors(whole))
    index = json.loads((split / "model.safetensors.index.json").read_text())
    headers = ModelSource.open(split).headers
    assert index["weight_map"] == {name: header.file.name for name, header in headers.items()}
    assert index["metadata"]["total_size"] == sum(header.nbytes for header in headers.values())
    assert len(set(index["weight_map"].values())) > 2


def test_fused_projections_share_their_global_scale(source, quantize, tmp_path):
    tensors, mlp = read_tensors(source), "model.layers.0.mlp"
    tensors[f"{mlp}.up_proj.weight"] *= 16
    write_tensors(shutil.copytree(source, tmp_path / "uneven"), tensors)
    written = read_tensors(quantize(tmp_path / "uneven", "nvfp4")[0])
    gate, up, down = (written[f"{mlp}.{name}_proj.weight_global_scale"] for name in ("gate", "up", "down"))
    assert gate == up < down


def test_widths_that_are_not_whole_groups_are_left_alone(tmp_path, quantize):
    source = write_llama(tmp_path / "llama", hidden_size=96, tie_word_embeddings=True, attention_bias=True)
    out, summary = quantize(source, "int4")
    indivisible = [f"model.layers.{index}.self_attn.o_proj" for index in (0, 1)]
    assert ignored(out) == ["lm_head", "model.embed_tokens", *indivisible]
    assert f"does not divide their input width: {', '.join(indivisible)}" in summary
    theirs, ours = library_tensors(out), our_weights(out)
    assert theirs.keys() == read_tensors(source).keys()
    assert_same(ours, {layer: theirs[f"{layer}.weight"] for layer in ours})


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        (LAYER, [LAYER]),
        ("o_proj", [f"model.layers.{index}.self_attn.o_proj" for index in range(3)]),
        ("layers.0.mlp", [f"model.layers.0.mlp.{name}_proj" for name in ("down", "gate", "up")]),
        ("*.1.*.q_?_proj", [f"model.layers.1.self_attn.q_{name}_proj" for name in "ab"]),
        (r"re:.*\.1\.self_attn\.o_", [LAYER]),
        # A glob matches whole parts of a name, so this does not match mlp.gate_proj.
        ("mlp.gate", []),
        ("lm_head", []),
    ],
)
def test_ignore(source, quantize, pattern, layers):
    out, _ = quantize(source, "int8", ignore=[pattern])
    assert [layer for layer in ignored(out) if layer not in ALWAYS_UNQUANTIZED] == layers
    written, original = read_tensors(out), read_tensors(source)
    assert all(torch.equal(written[f"{layer}.weight"], original[f"{layer}.weight"]) for layer in ignored(out))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ignore": ["o_pro"]}, "--ignore 'o_pro' matches no layer"),
        ({"ignore": ["re:o_proj"]}, "matches no layer"),
        ({"ignore": ["re:("]}, "is not a regular expression"),
        ({"ignore": ["*"]}, "would quantise nothing"),
        ({"dialect": "native"}, "--scheme int4 has no --format native"),
        ({"scheme": "nvfp4", "activations": "group"}, "cannot have --activations group: use --activations none"),
        ({"scheme": "fp8-block", "activations": "token"}, "use --format compressed-tensors, or --activations group"),
    ],
)
def test_refusals(source, quantize, tmp_path, settings, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        quantize(source, **{"scheme": "int4"} | settings)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("scheme", ["int8", "nvfp4"])
@pytest.mark.parametrize(("name", "value"), [(f"{LAYER}.weight", torch.nan), ("lm_head.weight", -torch.inf)])
def test_a_weight_that_is_not_finite_is_named(source, quantize, tmp_path, scheme, name, value):
    tensors = read_tensors(source)
    tensors[name][3, 4] = value
    write_tensors(shutil.copytree(source, tmp_path / "damaged"), tensors)
    with pytest.raises(StartupError, match=f"Tensor {name} holds NaN or infinite"):
        quantize(tmp_path / "damaged", scheme)
    assert [path.name for path in tmp_path.iterdir()] == ["damaged"]


@pytest.fixture
def ue8m0(source, tmp_path):
    """A checkpoint of FP8 blocks with power-of-two scales, in which LAYER is unquantised."""
    tensors = read_tensors(source)
    for name in [name for name in tensors if "_proj" in name and LAYER not in name]:
        tensors[name], scales, _ = fp8_blocks(tensors[name])
        tensors[f"{name}_scale_inv"] = scales.log2().ceil().exp2()
    folder = shutil.copytree(source, tmp_path / "ue8m0")
    write_tensors(folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    return folder


def test_power_of_two_blocks_become_mxfp8_bit_for_bit(ue8m0, quantize):
    out, summary = quantize(ue8m0, "mxfp8")
    assert "Lossless" in summary
    assert_same(our_weights(out), our_weights(ue8m0))
    before, after = read_tensors(ue8m0), read_tensors(out)
    codes = [name for name in after if after[name].dtype == torch.float8_e4m3fn]
    assert "model.layers.2.mlp.experts.0.up_proj.weight" in codes
    assert all(torch.equal(after[name].view(torch.uint8), before[name].view(torch.uint8)) for name in codes)
    assert {LAYER, "model.layers.2.eh_proj"} <= set(ignored(out))
    assert library_tensors(out).keys() == {name for name in before if not name.endswith("scale_inv")}


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ("fp8-block", "fp8-block", "Lossless"),
        ("int4", "int8", "Lossless"),
        ("mxfp4", "mxfp8", "Lossless"),
        ("nvfp4", "nvfp4", "Lossless"),
        ("fp8-block", "mxfp8", "Lossy"),
        ("int8", "int4", "Lossy"),
    ],
)
def test_a_second_conversion_says_whether_it_lost_anything(source, quantize, first, second, verdict):
    once, _ = quantize(source, first)
    twice, summary = quantize(once, second, CT)
    before, after = our_weights(once), our_weights(twice)
    assert verdict in summary
    assert all(torch.equal(before[name], after[name]) for name in before) == (verdict == "Lossless")
    assert library_tensors(twice).keys() == read_tensors(source).keys()


def test_an_ignored_layer_of_a_quantized_source_is_dequantized(ue8m0, quantize):
    out, _ = quantize(ue8m0, "int4", ignore=["kv_b_proj"])
    layer = "model.layers.0.self_attn.kv_b_proj"
    weight = read_tensors(out)[f"{layer}.weight"]
    assert weight.dtype == torch.bfloat16
    assert torch.equal(weight.float(), our_weights(ue8m0)[layer])


def test_companions_are_copied_and_stale_settings_are_not(tmp_path, quantize):
    source = write_deepseek(tmp_path / "source")
    original = config_of(source)
    stale = {"quant_method": "fp8"}
    edit_config(source, compression_config=stale, expert_dtype="fp4", auto_map={"AutoModel": "absent.Model"})
    for name in ("chat_template.jinja", "LICENSE", "recipe.yaml", "quantize_config.json", "hf_quant_config.json"):
        (source / name).write_text("{}")
    out, _ = quantize(source, "fp8-dynamic")
    copied = {"LICENSE", "chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {file.name for file in out.iterdir()} == copied | {"config.json", "model.safetensors"}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in copied)
    assert {name: value for name, value in config_of(out).items() if name != "quantization_config"} == original


def test_only_the_biases_that_autogptq_made_up_are_dropped(tmp_path, quantize):
    write, config = FORMATS["gptq v2"]
    source, _ = write_twins(write_llama(tmp_path / "plain", attention_bias=True), tmp_path, config, projections(write))
    real, made_up = "model.layers.0.self_attn.o_proj.bias", "model.layers.0.mlp.down_proj.bias"
    write_tensors(source, read_tensors(source) | {real: torch.zeros(168), made_up: torch.zeros(168)})
    out, _ = quantize(source, "int8")
    assert our_weights(out)
    assert {real, made_up} & set(read_tensors(out)) == {real}

    write_tensors(source, read_tensors(source) | {made_up: torch.ones(168)})
    with pytest.raises(StartupError, match=rf"{made_up} is not all zeros"):
        quantize(source, "int8")


def test_the_scales_of_an_uncompressed_source_are_not_copied(tmp_path, quantize):
    source = write_llama(tmp_path / "source")
    edit_config(source, **compressed("dense", "int", 8, "channel"))
    scales = {f"{LAYER}.weight_scale": torch.ones(168, 1), f"{LAYER}.input_scale": torch.ones(1)}
    write_tensors(source, read_tensors(source) | scales)
    out, _ = quantize(source, "int8", ignore=["o_proj"])
    assert torch.equal(our_weights(out)[LAYER], our_weights(source)[LAYER])
    assert not set(scales) & set(read_tensors(out))


def test_v4_as_published_becomes_mxfp8_without_loss(tmp_path, quantize):
    source, _ = write_published_v4_twins(write_deepseek_v4(tmp_path / "plain"), tmp_path)
    out, summary = quantize(source, "mxfp8")
    assert "Lossless" in summary
    assert_same(our_weights(out), our_weights(source))
    assert read_tensors(out)["mtp.0.ffn.experts.0.w1.weight"].dtype == torch.float8_e4m3fn
    assert LocalShard(out).logprobs(PROMPT) == pytest.approx(LocalShard(source).logprobs(PROMPT), abs=1e-4)


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_v4_keeps_its_tables_and_compressors(tmp_path, quantize, scheme):
    source = write_deepseek_v4(tmp_path / "source")
    out, _ = quantize(source, scheme)
    original, written = read_tensors(source), read_tensors(out)
    projected = {name for name in original if is_projection(name.removesuffix(".weight"))}
    assert projected == original.keys() - written.keys()
    assert all(torch.equal(written[name], original[name]) for name in original.keys() - projected)
    theirs, ours = library_tensors(out), our_weights(out)
    assert_same(ours, {layer: theirs[f"{layer}.weight"] for layer in ours})
