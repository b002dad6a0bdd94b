"""Counting the visible GPUs, on made-up machines."""

import os

import pytest

from text_generation_server.system import gpus

# These are values of the driver's gfx_target_version.
MI300 = 90402
RADEON = 110000
INTEGRATED = 100306


@pytest.fixture(autouse=True)
def _bare_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(gpus, "query_nvidia_smi", lambda _: [])


def amd_machine(root, architectures):
    """Writes the files of the amdgpu driver under `root`. Its first two nodes are processors."""
    (root / "dev/dri").mkdir(parents=True)
    (root / "dev/kfd").touch()
    for number, architecture in enumerate([0, 0, *architectures]):
        cores, simds, minor = (0, 1216, 126 + number) if architecture else (48, 0, 0)
        node = root / f"sys/class/kfd/kfd/topology/nodes/{number}"
        node.mkdir(parents=True)
        (node / "properties").write_text(
            f"cpu_cores_count {cores}\nsimd_count {simds}\ngfx_target_version {architecture}\n"
            f"drm_render_minor {minor}\n"
        )
        if architecture:
            (root / f"dev/dri/renderD{minor}").touch()
    return root


@pytest.mark.parametrize(
    ("env", "count"),
    [
        ({}, 4),
        ({"NVIDIA_VISIBLE_DEVICES": "none", "CUDA_VISIBLE_DEVICES": "all"}, 4),
        ({"HIP_VISIBLE_DEVICES": "1,3"}, 2),
        ({"HIP_VISIBLE_DEVICES": ""}, 0),
        ({"HIP_VISIBLE_DEVICES": "0,1,2,3,4,5"}, 4),
        ({"ROCR_VISIBLE_DEVICES": "0,GPU-4f1c9e0a7b2d3c55,2"}, 3),
        ({"ROCR_VISIBLE_DEVICES": "1,2,3", "HIP_VISIBLE_DEVICES": "0,1"}, 2),
        ({"ROCR_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "0,1"}, 1),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "0,1,2"}, 3),
    ],
)
def test_variables_limit_four_amd_gpus(tmp_path, env, count):
    os.environ.update(env)
    assert gpus.count_visible_gpus(amd_machine(tmp_path, [MI300] * 4)) == count


def test_a_container_counts_only_the_gpus_that_it_was_given(tmp_path):
    root = amd_machine(tmp_path, [MI300] * 4)
    (root / "dev/dri/renderD128").unlink()
    (root / "sys/class/kfd/kfd/topology/nodes/3/properties").unlink()
    assert gpus.count_visible_gpus(root) == 2
    (root / "dev/kfd").unlink()
    assert gpus.count_visible_gpus(root) == 0


@pytest.mark.parametrize("cards", [1, 8])
def test_the_processors_graphics_get_no_shard(tmp_path, cards):
    assert gpus.count_visible_gpus(amd_machine(tmp_path, [RADEON] * cards + [INTEGRATED])) == cards


def test_nvidias_gpus_come_first_and_ignore_amds_variables(tmp_path, monkeypatch):
    root = amd_machine(tmp_path, [INTEGRATED])
    (root / "dev/nvidiactl").touch()
    monkeypatch.setattr(gpus, "query_nvidia_smi", lambda _: ["GPU-0", "GPU-1"])
    os.environ["ROCR_VISIBLE_DEVICES"] = "0"
    assert gpus.count_visible_gpus(root) == 2
