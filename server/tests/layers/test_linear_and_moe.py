"""The seams in the layers: linear layers know their names, and MoE layers can run on other ops than the back end's."""

from unittest.mock import Mock

import pytest
import torch

from local_shard import BACKENDS
from oracle import Oracle, random_ids
from text_generation_kernels.backend import Chunk
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.model_loader.load import load_model
from text_generation_server.shard.kv_cache import BLOCK_SIZE, allocate
from tiny_models import V3_ROUTING, write_deepseek, write_llama


def prompt_logprobs(model, backend, token_ids):
    """Runs one eager forward pass, over a prompt that fits in one block."""
    caches = allocate(model, backend, num_blocks=1).layers
    batch = ForwardBatch(backend, BLOCK_SIZE, [Chunk(0, len(token_ids), [0])], token_ids, range(len(token_ids)))
    logprobs = model.vocabulary.logits(model.forward(batch, caches)).log_softmax(1)
    return [float(logprobs[row, next_id]) for row, next_id in enumerate(token_ids[1:])]


@pytest.mark.parametrize(("backend_name", "moe_name"), [("cpu", "reference"), ("reference", "cpu")])
def test_moe_layers_run_on_the_ops_of_another_back_end(tmp_path, backend_name, moe_name):
    folder = write_deepseek(tmp_path, **V3_ROUTING, num_hidden_layers=3, first_k_dense_replace=1)
    backend = BACKENDS[backend_name](torch.float32)
    moe_ops = Mock(wraps=BACKENDS[moe_name](torch.float32).moe)
    model = load_model(folder, backend, Ranks(), moe_ops=moe_ops).model

    token_ids = random_ids(20)
    assert prompt_logprobs(model, backend, token_ids) == pytest.approx(Oracle(folder).logprobs(token_ids), abs=1e-4)
    # The dense first layer stays on the back end.
    assert moe_ops.experts.call_count == 2


def test_a_linear_layer_knows_its_names_and_its_shard(tmp_path):
    folder = write_llama(tmp_path, num_attention_heads=4, num_key_value_heads=2, head_dim=40)
    model = load_model(folder, BACKENDS["reference"](torch.float32), Ranks(rank=1, world_size=2)).model
    attention = model.stack.layers[1].self_attn
    prefix = "model.layers.1.self_attn"

    assert attention.o_proj.prefix == f"{prefix}.o_proj"
    assert attention.o_proj.shard == range(80, 160)
    assert [part.prefix for part in attention.qkv_proj.parts] == [f"{prefix}.{name}_proj" for name in "qkv"]
    assert attention.qkv_proj.output_sizes == [80, 40, 40]
