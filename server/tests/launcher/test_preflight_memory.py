"""The launcher refuses a model for lack of memory only if it would not fit with its routed experts on disk."""

import pytest

from gguf_models import write_gguf
from text_generation_server.checkpoint.memory import MIN_SHARD_HEADROOM_ON_DISK_BYTES
from text_generation_server.checkpoint.resolve import resolve
from text_generation_server.checkpoint.tensor_sizes import resident_file_bytes
from text_generation_server.launcher import preflight
from text_generation_server.system.errors import StartupError
from tiny_models import read_tensors, write_accurate_mtp, write_deepseek, write_llama


def resident_bytes(folder, is_left_out=lambda name: False):
    tensors = read_tensors(folder)
    left_out = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." in name or is_left_out(name))
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) - left_out


@pytest.fixture
def check(invoke, monkeypatch, tmp_path):
    """A function that runs the checks with some memory free beside what a shard needs for itself."""

    def check(model, free_bytes):
        settings, _ = invoke("--model-id", str(model), "--device", "cpu")
        monkeypatch.setattr(preflight, "available_memory", lambda: MIN_SHARD_HEADROOM_ON_DISK_BYTES + free_bytes)
        monkeypatch.setattr(preflight, "_check_tokenizer", lambda *_: None)
        preflight.run_preflight(settings, tmp_path)

    return check


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_only_the_resident_weights_must_fit(check, hub, tmp_path, is_on_hub):
    model = folder = write_deepseek(tmp_path / "model")
    if is_on_hub:
        model = "acme/tiny"
        hub.publish(model, {file.name: file.read_bytes() for file in folder.iterdir()})
    with pytest.raises(StartupError, match="of memory even with its routed experts on disk"):
        check(model, resident_bytes(folder) - 1)
    assert not any(str(file).endswith(".safetensors") for file in tmp_path.glob("hub/**/*"))
    check(model, resident_bytes(folder))


def test_a_dense_model_must_fit_whole(check, tmp_path):
    with pytest.raises(StartupError, match=r"needs 1\.0 GB of memory, with"):
        check(write_llama(tmp_path / "model"), 10**8)


def test_the_mtp_layer_does_not_count(tmp_path):
    folder = write_accurate_mtp(tmp_path)
    expected = resident_bytes(folder, lambda name: name.startswith("model.layers.1."))
    assert resident_file_bytes(*resolve(str(folder), None), num_layers=1) == expected < resident_bytes(folder)


def test_the_routed_experts_of_a_gguf_model_do_not_count(tmp_path):
    path, twin = write_gguf(tmp_path, "deepseek2", "F32")
    num_weights = sum(tensor.numel() for name, tensor in read_tensors(twin).items() if ".experts." in name)
    assert resident_file_bytes(*resolve(str(path), None), num_layers=2) == path.stat().st_size - 4 * num_weights
