"""Memory and cores under the limits of cgroup v1 and v2."""

import os

import pytest

from text_generation_server.system.resources import available_memory, usable_cores

CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/app/memory.current": "300\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "400\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 250\nactive_file 50\ninactive_file 100\n",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000\n",
}
# A container sees its own group at the root, under the host's name for it.
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "400\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_active_file 50\ntotal_inactive_file 100\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "350000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture
def root_with(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def root_with(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return root_with


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2], ids=["v1", "v2"])
def test_limits_come_from_the_cgroup(root_with, files):
    root = root_with(files)
    assert (available_memory(root), usable_cores(root)) == (750, 3)


def test_with_no_quota_each_physical_core_in_the_mask_counts(root_with):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = CGROUP_V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}
    assert usable_cores(root_with(files)) == 8
    assert usable_cores(root_with({siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}\n" for cpu in range(8)})) == 4
