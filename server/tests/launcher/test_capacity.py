"""The check that a model fits the host, and the advice that it gives when one does not."""

import pytest

from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.launcher.capacity import Capacity, Footprint
from text_generation_server.system.errors import StartupError

GB = 10**9
V2_LITE = Footprint(31 * GB, 31 * GB, {Quantize.FP8: 16 * GB, Quantize.INT8: 17 * GB, Quantize.INT4: 9 * GB})
V2 = Footprint(471 * GB, 471 * GB, {Quantize.FP8: 236 * GB, Quantize.INT8: 251 * GB, Quantize.INT4: 133 * GB})


def refusal(model, quantize=None, *, disk=1000, memory=1000, shards=1, hosts=1):
    """Returns the error message, or None if the model fits. `disk` and `memory` are in GB."""
    try:
        Capacity(disk * GB, memory * GB, shards, hosts).check("m", model, quantize)
    except StartupError as error:
        return str(error)
    return None


def test_fp8_is_offered_when_it_would_fit():
    assert "32.0 GB of memory, with 24.0 GB free. It would fit with --quantize fp8" in refusal(V2_LITE, memory=24)
    assert refusal(V2_LITE, Quantize.FP8, memory=24) is None


def test_only_the_values_that_would_fit_are_offered():
    assert refusal(V2_LITE, memory=24).count("--quantize") == 3
    assert refusal(V2_LITE, Quantize.FP8, memory=12).endswith("fit with --quantize int4 (9.0 GB of weights).")


def test_no_flag_shrinks_a_quantized_checkpoint():
    advice = refusal(Footprint(download_bytes=0, stored_bytes=40 * GB), Quantize.INT4, memory=36)
    assert advice.endswith("41.0 GB of memory, with 36.0 GB free. --model-id deepseek-v2-lite would fit.")


def test_each_shard_needs_memory_of_its_own():
    assert refusal(V2_LITE, Quantize.FP8, memory=17) is None
    assert "18.0 GB of memory" in refusal(V2_LITE, Quantize.FP8, memory=17, shards=2)


def test_each_host_holds_its_share_of_the_weights_but_downloads_them_all():
    assert refusal(V2_LITE, Quantize.FP8, memory=9, hosts=2) is None
    assert "31.0 GB more disk space" in refusal(V2_LITE, disk=20, hosts=2)


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ({"memory": 64}, "--model-id deepseek-v2-lite would fit"),
        ({"memory": 24}, "--model-id deepseek-v2-lite --quantize fp8 would fit"),
        ({"memory": 12}, "--model-id deepseek-v2-lite --quantize int4 would fit"),
        ({"memory": 8}, "SmolLM2-135M-Instruct would fit"),
        ({"memory": 300, "disk": 100}, "--model-id deepseek-v2-lite would fit. HF_HUB_CACHE"),
        ({"memory": 64, "disk": 10}, "SmolLM2-135M-Instruct would fit"),
        ({"memory": 0.5}, "No model would fit"),
    ],
)
def test_what_is_offered_fits_both_memory_and_disk(machine, advice):
    assert advice in refusal(V2, **machine)


def test_a_cached_model_needs_no_disk():
    assert "31.0 GB more disk space" in refusal(V2_LITE, disk=0)
    assert refusal(Footprint(download_bytes=0, stored_bytes=GB), disk=0) is None
