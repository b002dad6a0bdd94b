"""The GGUF loader gives any part of any tensor as the published checkpoint has it, and refuses by the file's names."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from gguf_blocks import QUANTIZED_TYPES
from gguf_models import StoredTensor, write_gguf
from text_generation_kernels.layouts import Dense
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.checkpoint.gguf.model import read_gguf
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.dry_run import dry_run_model
from text_generation_server.model_loader.load import load_model
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.system.errors import StartupError
from tiny_models import read_tensors

ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}


def load(path, backend=None):
    return load_model(path, backend or ReferenceBackend(torch.device("cpu"), torch.float32), Ranks())


def floats(*shape, value=1.0):
    return StoredTensor("F32", np.full(shape, value, np.float32))


def put(name, tensor):
    """Returns an edit that stores a tensor, or removes it if it is None."""
    return lambda tensors: tensors.update({name: tensor}) if tensor else tensors.pop(name)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"attention_bias": True, "num_hidden_layers": 4}),
        ("llama", {"attention_bias": True, "fuse": True, "quantize_all": True}),
        ("deepseek2", {"form": "old", "fuse": True}),
    ],
)
def test_any_rows_and_columns_equal_the_published_tensors(tmp_path, architecture, options):
    path, twin = write_gguf(tmp_path, architecture, ["F8_E4M3", "F16", "BF16", *QUANTIZED_TYPES], **options)
    source = ModelSource.open(path)
    tensors = source.open_tensors()
    rng = random.Random(0)
    for name, expected in read_tensors(twin).items():
        ranges = [range(*sorted(rng.sample(range(size + 1), 2))) for size in expected.shape]
        if expected.dim() == 1:
            values = tensors.read(name, *ranges).float()
        else:
            values = source.loader.read(tensors, name.removesuffix(".weight"), expected.shape, *ranges).dequantize()
        part = expected[tuple(slice(indices.start, indices.stop) for indices in ranges)]
        torch.testing.assert_close(values.float(), part, rtol=1e-6, atol=0, msg=name)


def test_a_scale_multiplies_a_matrix_of_any_type(tmp_path):
    def add_scales(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.data.ndim == 2]:
            tensors[name.replace("weight", "scale")] = floats(1, value=0.25)

    path, twin = write_gguf(tmp_path, "llama", ["F16", "Q4_1", "Q4_K", "Q6_K", "IQ2_S"], edit=add_scales, **ONE_LAYER)
    source = ModelSource.open(path)
    published = read_tensors(twin)
    for matrix in dry_run_model(source, Ranks()).matrices:
        layout = source.loader.read(source.open_tensors(), matrix.prefix, matrix.shape, *map(range, matrix.shape))
        assert matrix.format.aliases == ("gguf",)
        assert torch.equal(layout.dequantize(), published[f"{matrix.prefix}.weight"] / 4)


def test_the_absorbed_form_keeps_the_new_forms_matrices_quantised(tmp_path):
    heads = []

    class NotingBackend(ReferenceBackend):
        def pack_heads(self, weights):
            heads.extend(weights)
            return super().pack_heads(weights)

    load(write_gguf(tmp_path, "deepseek2", "Q4_0", **ONE_LAYER).path, NotingBackend(torch.device("cpu"), torch.float32))
    assert len(heads) == 8
    assert not any(isinstance(head, Dense) for head in heads)


def test_a_dry_run_needs_only_the_header_and_counts_every_byte(tmp_path):
    path, _ = write_gguf(tmp_path, "deepseek2", ["Q4_K", "IQ2_XXS"], fuse=True, **ONE_LAYER)
    gguf = read_gguf(path)
    path.unlink()
    dry_run = dry_run_model(ModelSource.from_gguf(gguf), Ranks())
    assert dry_run.aliases == ["gguf"]
    assert {matrix.format.name for matrix in dry_run.matrices} >= {"Q4_K", "IQ2_XXS", "F32"}
    matrix_bytes = sum(tensor.nbytes for tensor in gguf.tensors.values() if len(tensor.shape) > 1)
    assert sum(matrix.stored_bytes for matrix in dry_run.matrices) == matrix_bytes


def test_v4s_mtp_block_its_bias_for_images_and_kv_cache_scales_are_left_out(tmp_path):
    gguf = read_gguf(write_gguf(tmp_path, "deepseek4", "F16", **ONE_LAYER).path)
    names = [
        "blk.1.nextn.eh_proj.weight",
        "blk.1.attn_norm.weight",
        "blk.0.exp_probs_b_vl.bias",
        "blk.0.attn_k.k_scale",
    ]
    tensors = gguf.tensors | dict.fromkeys(names, gguf.tensors["output_norm.weight"])
    metadata = gguf.metadata | {"deepseek4.block_count": 2, "deepseek4.nextn_predict_layers": 1}
    source = ModelSource.from_gguf(replace(gguf, tensors=tensors, metadata=metadata))
    assert len(dry_run_model(source, Ranks()).model.layers) == 1


@pytest.mark.parametrize(
    ("architecture", "name", "tensor", "problem"),
    [
        ("llama", "blk.0.attn_v.weight", None, "has no tensor"),
        ("llama", "blk.0.attn_q_norm.weight", floats(32), "has no use for"),
        ("llama", "blk.0.ssm_a", floats(32), "is not part of the architecture llama"),
        ("llama", "blk.0.attn_k.weight", floats(64, 256), "has shape"),
        ("llama", "blk.0.attn_qkv.weight", floats(512, 256), "repeats"),
        ("llama", "blk.0.attn_qkv.weight", floats(64, 256), "implies 512 outputs"),
        ("llama", "blk.0.attn_k.weight", StoredTensor("I32", np.ones((128, 256), np.int32)), "is I32"),
        ("llama", "blk.0.attn_k.weight", StoredTensor("Q8_0", np.full((128, 272), 255, np.uint8)), "not a number"),
        ("llama", "blk.0.attn_k.scale", floats(1, value=np.inf), "infinite"),
        ("llama", "blk.0.attn_k.scale", floats(128), "has shape"),
        ("llama", "rope_freqs.weight", floats(8), "must hold 16 values"),
        ("llama", "rope_freqs.weight", floats(16, value=0), "above 0"),
        ("deepseek2", "blk.0.ffn_up_exps.weight", None, "has no tensor"),
        ("deepseek2", "blk.0.ffn_up_exps.weight", floats(3, 256, 256), "implies 4 experts"),
        ("deepseek2", "blk.0.attn_k_b.weight", floats(8, 128, 32), "implies 4 matrices"),
        ("deepseek2", "blk.0.attn_v_b.weight", None, "has no tensor"),
        ("deepseek4", "blk.0.ffn_gate_tid2eid.weight", StoredTensor("I32", np.full((301, 2), 9, np.int32)), "expert"),
    ],
)
def test_a_refusal_names_the_file_and_its_tensor(tmp_path, architecture, name, tensor, problem):
    path, _ = write_gguf(tmp_path, architecture, "F16", edit=put(name, tensor), **ONE_LAYER)
    with pytest.raises(StartupError, match=problem) as refusal:
        load(path)
    assert name in str(refusal.value)
    assert str(path) in str(refusal.value)
    assert "config.json" not in str(refusal.value)


def test_a_file_that_shrinks_during_the_load_is_refused(tmp_path):
    path, _ = write_gguf(tmp_path, "llama", "F16", **ONE_LAYER)
    tensors = ModelSource.open(path).open_tensors()
    path.write_bytes(b"GGUF")
    with pytest.raises(StartupError, match="cut off"):
        tensors.read("model.norm.weight")
