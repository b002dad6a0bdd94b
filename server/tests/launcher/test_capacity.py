import pytest

from text_generation_server.errors import StartupError
from text_generation_server.launcher.capacity import Capacity, Footprint
from text_generation_server.launcher.settings import Quantize

GB = 10**9
V2_LITE = Footprint(download=31 * GB, stored=31 * GB, fp8=16 * GB)
V2 = Footprint(download=471 * GB, stored=471 * GB, fp8=236 * GB)


@pytest.mark.parametrize(
    ("config", "fp8"),
    [
        # 100 embedding weights and 1,000 others, or their bytes in another width.
        ({"torch_dtype": "bfloat16"}, 200 + 1000),
        ({"dtype": "float32"}, 400 + 450),
        ({"tie_word_embeddings": True}, 200 + 1000 + 100),
        ({"quantization_config": {"quant_method": "fp8"}}, 2200),
        ({"vocab_size": None}, 1100),
    ],
)
def test_memory_under_fp8(config, fp8):
    footprint = Footprint.of({"vocab_size": 10, "hidden_size": 10} | config, stored=2200, download=0)
    assert footprint == Footprint(download=0, stored=2200, fp8=fp8)


def complaint(model, quantize=None, *, disk=1000, memory=1000, shards=1):
    try:
        Capacity(disk * GB, memory * GB, shards).check("m", model, quantize)
    except StartupError as error:
        return str(error)
    return None


def test_fp8_is_offered_when_it_would_fit():
    assert "32.0 GB of memory, with 24.0 GB free. It would fit with --quantize fp8" in complaint(V2_LITE, memory=24)
    assert complaint(V2_LITE, Quantize.FP8, memory=24) is None


def test_each_shard_needs_memory_of_its_own():
    assert complaint(V2_LITE, Quantize.FP8, memory=17) is None
    assert "18.0 GB of memory" in complaint(V2_LITE, Quantize.FP8, memory=17, shards=2)


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ({"memory": 64}, "--model-id deepseek-v2-lite would fit"),
        ({"memory": 24}, "--model-id deepseek-v2-lite --quantize fp8 would fit"),
        ({"memory": 8}, "SmolLM2-135M-Instruct would fit"),
        ({"memory": 300, "disk": 100}, "--model-id deepseek-v2-lite would fit. HF_HUB_CACHE"),
        ({"memory": 64, "disk": 10}, "SmolLM2-135M-Instruct would fit"),
        ({"memory": 0.5}, "No model would fit"),
    ],
)
def test_what_is_offered_fits_both_memory_and_disk(machine, advice):
    assert advice in complaint(V2, **machine)


def test_a_cached_model_needs_no_disk():
    assert "31.0 GB more disk space" in complaint(V2_LITE, disk=0)
    assert complaint(Footprint(download=0, stored=GB, fp8=GB), disk=0) is None
