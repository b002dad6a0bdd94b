import json
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.startup import triton_check
from text_generation_server.shard.startup.device import choose_backend, num_threads
from text_generation_server.system.errors import StartupError


@pytest.mark.parametrize(
    ("ranks", "asked", "threads"),
    [
        (Ranks(), "", 12),
        (Ranks(world_size=5), "", 2),
        (Ranks(world_size=8, num_hosts=2), "", 3),
        (Ranks(world_size=16), "", 1),
        (Ranks(world_size=2), "20", 20),
        (Ranks(world_size=2), "4,2", 4),
    ],
)
def test_a_hosts_cores_are_divided_among_its_shards_unless_a_number_is_asked_for(monkeypatch, ranks, asked, threads):
    monkeypatch.setattr("text_generation_server.shard.startup.device.usable_cores", lambda: 12)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert num_threads(ranks) == threads


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Chooses a back end for a folder that has no weights, on a GPU that is made up."""
    monkeypatch.setattr(
        "text_generation_server.shard.startup.device._choose_device", lambda settings, _: torch.device(settings.device)
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "The GPU")
    monkeypatch.setattr(torch.version, "hip", None)

    def choose(backend="auto", device="cuda", asked=None, **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
        settings = ShardConfig(dtype=asked, backend=backend, device=device)
        return choose_backend(tmp_path, settings, Ranks())

    return choose


class TestDtype:
    @pytest.fixture(autouse=True)
    def _without_triton(self, monkeypatch):
        monkeypatch.setattr(triton_check, "why_unavailable", lambda _: None)
        monkeypatch.setattr(triton_check, "start_backend", lambda device, dtype, _: ReferenceBackend(device, dtype))

    @pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "kimi_k2"])
    @pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
    def test_deepseek_gets_float16_activations_only_if_they_are_asked_for(self, choose, model_type, key):
        config = {"model_type": model_type, key: "float16"}
        for where in ("auto", "cuda"), ("auto", "xpu"), ("reference", "cuda"), ("reference", "cpu"), ("triton", "cpu"):
            assert choose(*where, **config).activation_dtype == torch.bfloat16, where
            assert choose(*where, asked="float16", **config).activation_dtype == torch.float16, where

    def test_the_cpu_back_end_keeps_float16_as_its_activations_are_wider(self, choose):
        backend = choose("auto", "cpu", model_type="deepseek_v2", dtype="float16")
        assert (backend.dtype, backend.activation_dtype) == (torch.float16, torch.float32)

    @pytest.mark.parametrize(("stored", "expected"), [("float16", torch.float16), ("float32", torch.bfloat16)])
    def test_other_models_keep_float16(self, choose, stored, expected):
        assert choose(dtype=stored).dtype == expected


def fake_triton(version):
    return SimpleNamespace(__version__=version, knobs=SimpleNamespace(runtime=SimpleNamespace(interpret=False)))


class TestUnusableTriton:
    def test_a_missing_one_is_refused_only_if_it_is_asked_for(self, choose, monkeypatch):
        monkeypatch.setitem(sys.modules, "triton", None)
        assert choose("auto").name == "reference"
        with pytest.raises(StartupError, match="Triton is not installed"):
            choose("triton")

    def test_so_is_an_old_gpu(self, choose, monkeypatch):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
        assert choose("auto").name == "reference"
        with pytest.raises(StartupError, match=r"The GPU is older than compute capability 8\.0"):
            choose("triton")

    @pytest.mark.parametrize("version", ["2.3.1", "3.5.1", "3.5.0+git7416ffcb"])
    def test_an_old_one_is_named(self, choose, monkeypatch, version):
        monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=version))
        with pytest.raises(StartupError) as refusal:
            choose()
        assert f"Triton {version} is installed, but the kernels need 3.6.0 or newer" in str(refusal.value)

    @pytest.mark.parametrize("version", ["3.6.0", "3.6.0+rocm7.1", "3.10.0", "4.0.0rc1"])
    @pytest.mark.usefixtures("choose")
    def test_a_newer_one_is_taken(self, monkeypatch, version):
        monkeypatch.setitem(sys.modules, "triton", fake_triton(version))
        monkeypatch.setenv("CC", "true")
        assert triton_check.why_unavailable(torch.device("cuda")) is None

    @pytest.mark.parametrize(
        ("source", "message"),
        [("import absent_part", "cannot be imported: .*absent_part"), ("", "Triton of an unknown version")],
    )
    def test_a_broken_package_is_named(self, choose, tmp_path, monkeypatch, source, message):
        (tmp_path / "triton.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        # Setting it first makes the end of the test restore it, even if it was not imported.
        monkeypatch.setitem(sys.modules, "triton", None)
        del sys.modules["triton"]
        with pytest.raises(StartupError, match=message):
            choose()

    def test_a_missing_c_compiler_is_named(self, choose, tmp_path, monkeypatch):
        monkeypatch.setitem(sys.modules, "triton", fake_triton("3.6.0"))
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CC", raising=False)
        with pytest.raises(StartupError, match="there is no C compiler"):
            choose()
        monkeypatch.setenv("CC", "absent-cc")
        with pytest.raises(StartupError, match="absent-cc cannot be run"):
            choose()

    def test_missing_headers_are_named(self, choose, tmp_path, monkeypatch):
        monkeypatch.setitem(sys.modules, "triton", fake_triton("3.6.0"))
        monkeypatch.setenv("CC", "cc")
        (tmp_path / "Python.h").write_text("#include <absent.h>")
        monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
        with pytest.raises(StartupError, match=r"cannot include Python\.h"):
            choose()

    def test_one_that_cannot_compile_launch_or_multiply_is_named(self, monkeypatch):
        triton = pytest.importorskip("triton")
        from dry_run import GPUS

        def start(launch):
            monkeypatch.setattr("text_generation_kernels.gpu.device.Gpu.current", lambda: GPUS["sm_90"])
            monkeypatch.setattr("text_generation_kernels.gpu.gemm.kernel.launch", launch)
            with pytest.raises(StartupError, match=f"Triton {triton.__version__[:3]}") as refusal:
                triton_check.start_backend(torch.device("cpu"), torch.bfloat16, None)
            return str(refusal.value)

        def fail_to_compile(*_, **__):
            raise triton.CompilationError("the caller", None) from triton.CompilationError("source", None, "no type")

        def fail_to_launch(*_, **__):
            raise RuntimeError("Triton Error [CUDA]: device kernel image is invalid")

        assert "trial kernel: CompilationError: no type." in start(fail_to_compile)
        assert "device kernel image is invalid" in start(fail_to_launch)
        assert "result wrong" in start(lambda *_, **__: None)
