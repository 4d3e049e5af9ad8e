import os

import pytest

from qnet import machine


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_a_containers_quota_limits_the_cores(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.usable_cores() == cores


V2_JOB = {"job/memory.max": "9000\n", "job/memory.current": "4000\n"}
V1 = {"memory/memory.limit_in_bytes": "9000\n", "memory/memory.usage_in_bytes": "4000\n"}


@pytest.mark.parametrize(
    ("group", "files", "free"),
    [
        ("0::/", {}, 102_400),
        ("0::/", {"memory.max": "max\n", "memory.current": "4000\n"}, 102_400),
        ("0::/", {"memory.max": "9000\n", "memory.current": "4000\n"}, 5000),
        ("0::/", {"memory.max": "9000\n", "memory.high": "3000", "memory.current": "4000"}, 0),
        ("0::/job/step", V2_JOB, 5000),
        ("0::/job", V2_JOB | {"job/memory.stat": "shmem 7\nactive_file 20\ninactive_file 3"}, 5023),
        ("4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f", V1, 5000),
        ("4:memory:/", V1 | {"memory/memory.stat": "total_inactive_file 30\n"}, 5030),
    ],
)
def test_a_containers_or_jobs_limit_bounds_the_free_memory(
    group, files, free, tmp_path, monkeypatch
):
    files = files | {"self/cgroup": group, "meminfo": "MemFree: 5 kB\nMemAvailable:  100 kB\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    assert machine.free_memory() == free
