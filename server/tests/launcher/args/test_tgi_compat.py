"""The values and variables that come from TGI."""

import pytest

from text_generation_server.launcher.args import settings as settings_module


@pytest.fixture
def gpu_machine(monkeypatch):
    monkeypatch.setattr(settings_module, "may_have_gpu", lambda: True)


@pytest.mark.parametrize(
    ("value", "meaning"), [("int4", "int4"), ("eetq", "int8"), ("compressed-tensors", "compressed-tensors")]
)
def test_quantize_values(invoke, value, meaning):
    settings, _ = invoke(MODEL_ID="m", QUANTIZE=value)
    assert settings.quantize == meaning


@pytest.mark.parametrize(("value", "wiggle_room"), [("", 0.9), ("0.5", 0.5), ("1", 1)])
def test_the_wiggle_room_reaches_the_shard_config(invoke, gpu_machine, value, wiggle_room):
    settings, _ = invoke(MODEL_ID="m", TGI_WIGGLE_ROOM=value)
    assert settings.shard_config.wiggle_room == wiggle_room


@pytest.mark.parametrize("arguments", ["", "--device cuda:1", "--backend triton"])
@pytest.mark.parametrize("value", ["most", "0", "1.1", "nan"])
def test_a_wrong_wiggle_room_is_refused_by_name(invoke, gpu_machine, arguments, value):
    settings, output = invoke(*arguments.split(), MODEL_ID="m", TGI_WIGGLE_ROOM=value)
    assert settings is None
    assert f"TGI_WIGGLE_ROOM must be above 0 and at most 1, not {value!r}" in output


@pytest.mark.parametrize(
    "arguments",
    ["--device cpu", "--backend cpu", "--backend triton --device cpu", "--backend reference", "--device mps"],
)
def test_a_wrong_wiggle_room_is_ignored_without_triton_on_a_gpu(invoke, gpu_machine, arguments):
    settings, _ = invoke(*arguments.split(), MODEL_ID="m", TGI_WIGGLE_ROOM="most")
    assert settings.shard_config.wiggle_room == 0.9


def test_a_wrong_wiggle_room_is_ignored_on_a_machine_with_no_gpu(invoke):
    settings, _ = invoke(MODEL_ID="m", TGI_WIGGLE_ROOM="most", CUDA_VISIBLE_DEVICES="")
    assert settings.shard_config.wiggle_room == 0.9
