"""A shard's start on a random checkpoint: choosing the back end, loading, warming up and sizing the cache."""

import json
import sys
from importlib.util import find_spec
from unittest.mock import Mock

import torch

from random_models import V2_LITE, shortened
from text_generation_kernels.backend import Chunk
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard import kv_cache
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.settings import ShardConfig
from triton_backends import DEVICE, FP8_ACTIVATIONS_BUDGET, INTERPRETED, needs_triton

pytestmark = needs_triton

SMALL = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "kv_lora_rank": 48}
SMALL |= {"moe_intermediate_size": 32, "n_routed_experts": 8}
MODEL_CONFIG = shortened(V2_LITE) | {"dtype": "float16"} | (SMALL if INTERPRETED else {})
# On a GPU, so many requests leave only memory to limit the cache.
SHARD_CONFIG = ShardConfig(
    quantize="fp8",
    backend="triton",
    device=DEVICE.type,
    max_concurrent_requests=4 if INTERPRETED else 1 << 20,
    max_total_tokens=4096,
)
PROMPT, DECODED = 34, 2


def write_checkpoint(folder):
    from safetensors.torch import save_file

    from text_generation_server.model_loader.from_config import source_from_config

    def random(shape):
        values = torch.randn(shape, device=DEVICE)
        return (values / shape[1] ** 0.5 if len(shape) == 2 else 1 + 0.2 * values).half().cpu()

    (folder / "config.json").write_text(json.dumps(MODEL_CONFIG))
    headers = source_from_config(folder / "config.json").headers
    save_file({name: random(header.shape) for name, header in headers.items()}, folder / "model.safetensors")


def logprobs(runner, blocks):
    """Returns the log-probabilities of a prompt, and of the decode steps after it."""
    results = []
    for chunk in Chunk(0, PROMPT, blocks), *(Chunk(PROMPT + index, 1, blocks) for index in range(DECODED)):
        ids = [7 * at % 200 for at in range(chunk.start, chunk.end)]
        output = runner.execute([chunk], ids, range(len(ids)))
        results += [logits.tensor.float().log_softmax(-1).cpu() for logits in output.logits]
    return torch.cat(results)


def test_a_float16_checkpoint_starts_in_fp8_and_matches_the_reference(tmp_path, monkeypatch):
    # An image that is made for GPU work may lack the logger, and have no way to fetch it.
    if not find_spec("loguru"):
        monkeypatch.setitem(sys.modules, "loguru", Mock())
    from text_generation_server.model_loader.load import load_model
    from text_generation_server.shard.startup.device import choose_backend
    from text_generation_server.shard.startup.initialize import initialize_worker
    from text_generation_server.shard.structured_output.masks import StructuredOutputManager

    write_checkpoint(tmp_path)
    ranks = Ranks()
    reference = ReferenceBackend(DEVICE, torch.float32)
    exact = load_model(tmp_path, reference, ranks, "fp8").model
    expected = logprobs(ModelRunner(exact, reference, kv_cache.allocate(exact, reference, 2)), [0, 1])
    del exact

    backend = choose_backend(tmp_path, SHARD_CONFIG, ranks)
    assert (backend.name, backend.dtype) == ("triton", torch.bfloat16)
    model = load_model(tmp_path, backend, ranks, "fp8").model
    structured_output = StructuredOutputManager(tmp_path, model.vocabulary.size, ranks)
    worker, blocks = initialize_worker(model, backend, ranks, SHARD_CONFIG, structured_output)
    errors = (logprobs(worker.model_runner, [blocks.full - 1, 0]) - expected).abs()
    # The prompt runs eagerly, and the decode steps replay a graph.
    assert errors[:PROMPT].mean() < FP8_ACTIVATIONS_BUDGET
    assert errors[PROMPT:].mean() < FP8_ACTIVATIONS_BUDGET
    if not INTERPRETED:
        free, total = torch.cuda.mem_get_info()
        print(f"The cache holds {blocks.full * kv_cache.BLOCK_SIZE} tokens, and leaves {free / total:.1%} free")
        # TGI_WIGGLE_ROOM keeps a tenth free. The rest, but for the spare memory and a step's, is in use.
        assert total / 10 <= free < total / 10 + (4 << 30)
