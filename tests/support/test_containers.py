"""A container's limits, from folders laid out as Linux lays them out."""

import math

import pytest
import torch

from support import containers, devices

V1 = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:cpuset:/other\n0::/\n"
V1_CPU = {"cpu,cpuacct/cpu.cfs_quota_us": 150000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
LAYOUTS = {
    "no groups": (None, {}, math.inf, math.inf),
    "v2": ("0::/\n", {"cpu.max": "150000 100000", "memory.max": 4096}, 1.5, 4096),
    "v2, unlimited": ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, math.inf, math.inf),
    "v2, the lowest on the way up": (
        "0::/pod/a:b\n",
        {"pod/cpu.max": "200 100", "pod/a:b/cpu.max": "300 100", "pod/memory.max": 9, "pod/a:b/memory.max": 7},
        2,
        7,
    ),
    "v2, a neighbour's": ("0::/mine\n", {"other/cpu.max": "1 1", "other/memory.max": 1}, math.inf, math.inf),
    "v1, seen from inside": (V1, V1_CPU | {"memory/memory.limit_in_bytes": 4096}, 1.5, 4096),
    "v1, seen from the host": (
        V1,
        V1_CPU | {"cpu,cpuacct/cpu.cfs_quota_us": -1, "memory/docker/abc/memory.limit_in_bytes": 4096},
        math.inf,
        4096,
    ),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MOUNT", tmp_path)
    monkeypatch.setattr(containers, "MEMBERSHIPS", tmp_path / "memberships")

    def write(memberships, files):
        if memberships:
            containers.MEMBERSHIPS.write_text(memberships)
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    return write


@pytest.mark.skipif(not hasattr(devices.os, "sysconf"), reason="Windows has no groups, and refuses their names")
@pytest.mark.parametrize(("memberships", "files", "cores", "memory"), LAYOUTS.values(), ids=LAYOUTS)
def test_limits(memberships, files, cores, memory, lay_out):
    machine = devices.memory_bytes()
    lay_out(memberships, files)
    assert (containers.cpu_quota(), containers.memory_limit()) == (cores, memory)
    assert devices.memory_bytes() == min(machine, memory)


@pytest.mark.parametrize(
    ("quota", "asked", "threads"), [(10, False, 1), (250, False, 3), (9900, False, 8), (10, True, 8)]
)
def test_threads_keep_to_the_quota_unless_the_user_set_them(quota, asked, threads, lay_out, monkeypatch):
    lay_out("0::/\n", {"cpu.max": f"{quota} 100"})
    counts = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    if not asked:
        monkeypatch.delenv("OMP_NUM_THREADS")
    devices.pick_device("cpu")
    assert counts[-1] == threads
