"""Conversions of GGUF models. Each has a safetensors twin, which holds the weights as the `gguf` package reads them."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from gguf_models import ARCHITECTURES, write_gguf
from local_shard import LocalShard
from oracle import Oracle, random_ids
from references import SHARED, needs_shared
from text_generation_server.commands.quantize import jobs
from text_generation_server.commands.quantize.command import convert
from text_generation_server.commands.quantize.options import Options, Scheme, Target
from text_generation_server.system.errors import StartupError
from tiny_models import CHAT_TEMPLATE, V3_ROUTING, read_tensors

CT = "compressed-tensors"
PROMPT = random_ids(24)
# There is a type for each layout. No scheme can keep their scales, so the twin's conversion gives the same codes.
TYPES = ["Q4_K", "IQ2_XXS", "Q6_K", "IQ4_XS", "Q5_1"]
V3_WITH_MTP = V3_ROUTING | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
V3_WITH_MTP |= {"num_nextn_predict_layers": 1}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
MODELS = {name: (name, {}) for name in ARCHITECTURES} | {
    "llama 3, tied": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "llama, fused with biases": ("llama", {"fuse": True, "attention_bias": True}),
    "lite, old form": ("deepseek2", {"form": "old", "q_lora_rank": None, "fuse": True}),
    "ik_llama.cpp's form": ("deepseek2", {"form": "ik"}),
    "v3 with MTP, split": ("deepseek2", V3_WITH_MTP | {"parts": 3, "quantize_all": True}),
}
OUTPUT_FILES = {
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("deepseek"), "deepseek2", TYPES, **V3_WITH_MTP)


@pytest.fixture
def llama(tmp_path):
    return write_gguf(tmp_path / "llama", num_hidden_layers=1).path


def assert_same_tensors(out, expected_out):
    """The twin's float32 tensors are copied, whereas the GGUF file's quantised ones become bfloat16."""
    written, expected = read_tensors(out), read_tensors(expected_out)
    assert written.keys() == expected.keys()
    different = [name for name, x in written.items() if not torch.equal(x.float(), expected[name].to(x.dtype).float())]
    assert different == []


def run(source, out, **settings):
    return convert(Options(source=str(source), out=str(out), target=Target.choose(Scheme.INT8), **settings))


@pytest.mark.parametrize("model", MODELS)
def test_every_model_becomes_the_checkpoint_that_transformers_expects(tmp_path, quantize, model):
    architecture, options = MODELS[model]
    path, twin = write_gguf(tmp_path, architecture, TYPES, **options)
    out, summary = quantize(path, "fp8-dynamic", CT, "none")
    assert {file.name for file in out.iterdir()} == OUTPUT_FILES
    assert re.search(r"Lossy: the source was quantised already \(.*IQ2_XXS; .*Q4_K", summary)
    assert_same_tensors(out, quantize(twin, "fp8-dynamic", CT, "none")[0])
    assert Oracle(out).logprobs(PROMPT) == pytest.approx(LocalShard(out).logprobs(PROMPT), abs=1e-3)

    # With the weights as they were before rounding, the written config gives the model that the GGUF file is.
    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]
    (twin / "config.json").write_text(json.dumps(config))
    assert Oracle(twin).logprobs(PROMPT) == pytest.approx(LocalShard(path).logprobs(PROMPT), abs=1e-3)


@pytest.mark.parametrize("scheme", Scheme)
def test_every_scheme_writes_what_it_does_for_safetensors(deepseek, quantize, scheme):
    out, expected_out = (quantize(source, scheme)[0] for source in deepseek)
    assert_same_tensors(out, expected_out)
    config, expected = (json.loads((folder / "config.json").read_text()) for folder in (out, expected_out))
    assert config["quantization_config"] == expected["quantization_config"]


def test_a_dequantized_embedding_does_not_dilute_the_overall_error(deepseek, quantize):
    overall, expected = (re.search(r"[\d.]+% overall", quantize(source, "int4")[1])[0] for source in deepseek)
    assert overall == expected


def test_the_mtp_layer_still_drafts(deepseek, quantize):
    assert LocalShard(quantize(deepseek.path, "int8")[0], speculate=1).model.draft_model


@pytest.mark.parametrize("architecture", ["llama", "deepseek2"])
def test_slices_may_cut_through_heads(tmp_path, quantize, monkeypatch, architecture):
    path, twin = write_gguf(tmp_path, architecture, TYPES, num_hidden_layers=1)
    expected_out, _ = quantize(twin, "int8")
    monkeypatch.setattr(jobs, "_WEIGHTS_PER_SLICE", 43 * 256)
    assert_same_tensors(quantize(path, "int8")[0], expected_out)


@pytest.mark.parametrize(
    ("types", "dtype"), [(["Q4_K"], torch.bfloat16), (["F16"], torch.float16), (["F16", "BF16"], torch.float32)]
)
def test_an_ignored_kv_b_proj_is_rounded_only_if_it_was_quantized(tmp_path, quantize, types, dtype):
    path, twin = write_gguf(tmp_path, "deepseek2", types, num_hidden_layers=1)
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    weight = read_tensors(quantize(path, "int4", ignore=["kv_b_proj"])[0])[name]
    assert weight.dtype == dtype
    assert torch.equal(weight, read_tensors(twin)[name].to(dtype))


def test_transformers_finds_the_ignored_layers_of_v4(tmp_path, quantize):
    path, _ = write_gguf(tmp_path, "deepseek4", TYPES, quantize_all=True)
    out, _ = quantize(path, "fp8-dynamic", CT, "none", ignore=["layers.0.attn", "shared_experts"])
    assert Oracle(out).logprobs(PROMPT) == pytest.approx(LocalShard(out).logprobs(PROMPT), abs=1e-3)


@pytest.mark.parametrize(("type_name", "scheme"), [("MXFP4", "mxfp4"), ("MXFP4", "mxfp8"), ("F8_E4M3", "fp8-block")])
def test_a_scheme_that_can_hold_the_weights_keeps_them(tmp_path, quantize, type_name, scheme):
    def keep_the_vocabulary_exact(tensors):
        for name in ("token_embd", "output"):
            shape = len(tensors[f"{name}.weight"].data), 256
            values = np.random.default_rng(0).standard_normal(shape, np.float32)
            tensors[f"{name}.weight"] = tensors["output_norm.weight"]._replace(data=values)
            for suffix in ("scale", "input_scale"):
                tensors.pop(f"{name}.{suffix}", None)

    path, _ = write_gguf(tmp_path, "llama", type_name, num_hidden_layers=1, edit=keep_the_vocabulary_exact)
    out, summary = quantize(path, scheme)
    assert "Lossless" in summary
    assert LocalShard(out).logprobs(PROMPT) == pytest.approx(LocalShard(path).logprobs(PROMPT), abs=1e-3)


def test_the_tokenizer_and_templates_come_from_the_header_alone(tmp_path, quantize):
    path, twin = write_gguf(tmp_path, num_hidden_layers=1, metadata={"tokenizer.chat_template.tool_use": CHAT_TEMPLATE})
    for name in ("tokenizer.json", "chat_template.jinja", "LICENSE", "train.py"):
        (path.parent / name).write_text("another model's")
    out, _ = quantize(path, "int8")
    assert {file.name for file in out.iterdir()} == OUTPUT_FILES | {"additional_chat_templates"}
    ours, original = AutoTokenizer.from_pretrained(out), AutoTokenizer.from_pretrained(twin)
    assert ours.chat_template.keys() == {"default", "tool_use"}
    chat = [{"role": "user", "content": "Grüße, 123!"}]
    assert ours.apply_chat_template(chat)["input_ids"] == original.apply_chat_template(chat)["input_ids"]


def test_the_source_and_the_files_beside_it_are_never_deleted(tmp_path, llama):
    out = llama.parent / "out"
    run(llama, out)
    run(llama.parent, out, overwrite=True)
    with pytest.raises(StartupError, match="would overwrite the source"):
        run(llama, llama.parent, overwrite=True)

    # A file beside a GGUF file is not copied, so one like it in the output is the user's own.
    for folder in (llama.parent, out):
        (folder / "train.py").write_text("print()")
    with pytest.raises(StartupError, match=r"such as train\.py"):
        run(llama, out, overwrite=True)
    (out / "train.py").unlink()

    link = tmp_path / "link.gguf"
    link.symlink_to(shutil.copy(llama, out))
    with pytest.raises(StartupError, match="would overwrite the source"):
        run(link, out, overwrite=True)
    with pytest.raises(StartupError, match=r"such as tiny\.gguf"):
        run(llama, out, overwrite=True)
    assert {file.name for file in llama.parent.iterdir()} == {"tiny.gguf", "train.py", "out"}
    assert {file.name for file in out.iterdir()} == OUTPUT_FILES | {"tiny.gguf"}


@pytest.mark.parametrize("name", ["blk.0.attn_k_b.weight", "blk.0.attn_norm.weight", "output.weight"])
def test_a_weight_that_is_not_finite_has_the_files_own_name(tmp_path, name):
    def damage(tensors):
        tensors[name].data.flat[0] = np.nan

    path, _ = write_gguf(tmp_path, "deepseek2", "F16", num_hidden_layers=1, edit=damage)
    with pytest.raises(StartupError, match=re.escape(f"Tensor {name} in {path}")):
        run(path, tmp_path / "out")
    assert {file.name for file in tmp_path.iterdir()} == {"gguf", "twin"}


def test_a_tag_on_the_hub_is_downloaded_and_its_rope_freqs_are_kept(tmp_path, quantize, hub):
    path, _ = write_gguf(tmp_path, num_hidden_layers=1, rope_scaling=LLAMA3)
    hub.publish("acme/tiny", {"tiny-Q8_0.gguf": path.read_bytes(), "tiny-Q2_K.gguf": b"other", "LICENSE": b"terms"})
    out, expected_out = (quantize(source, "int8")[0] for source in ("acme/tiny:q8_0", path))
    assert hub.downloads == ["tiny-Q8_0.gguf"]
    assert all((out / name).read_bytes() == (expected_out / name).read_bytes() for name in OUTPUT_FILES)


@pytest.mark.parametrize(
    ("metadata", "ignore", "message"),
    [
        ({"tokenizer.ggml.pre": "novel"}, [], r"tokenizer\.ggml\.pre"),
        ({"llama.feed_forward_length": 512}, [], r"blk\.0\.ffn_gate\.weight"),
        ({}, ["attn_q"], "matches no layer"),
    ],
)
def test_refusals_come_before_the_download(tmp_path, quantize, hub, metadata, ignore, message):
    path, _ = write_gguf(tmp_path, num_hidden_layers=1, metadata=metadata)
    hub.publish("acme/tiny", {"tiny-Q8_0.gguf": path.read_bytes()})
    with pytest.raises(StartupError, match=message):
        quantize("acme/tiny:Q8_0", "int8", ignore=ignore)
    assert hub.downloads == []


@needs_shared
@pytest.mark.parametrize("name", ["v2lite-iq4_xs-split", "v3-iq2_xxs"])
def test_the_files_that_llama_cpp_wrote(quantize, name):
    expected = json.loads((SHARED / "gguf" / name / "expected.json").read_text())
    out, _ = quantize(SHARED / "gguf" / name, "int8")
    assert AutoTokenizer.from_pretrained(out)(expected["text"])["input_ids"] == expected["input_ids"]
    errors = torch.tensor(Oracle(out).logprobs(expected["input_ids"])) - torch.tensor(expected["logprobs"])
    # llama.cpp rounds activations to 8 bits, as this rounds weights, and its mean error on these files is up to 0.125.
    assert errors.abs().mean() < 0.125
