"""A container's limits, from control groups that the tests write."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import write

from tersa import TersaError, resources
from tersa.deploy.result import checked_size
from tersa.models.room import check_room
from tersa.models.traced_spec import TracedSpec

GB = 10**9
VERSION_2 = {
    "cpu.max": "350000 100000",
    "memory.max": 4 * GB,
    "memory.current": 3 * GB,
    "memory.stat": f"anon 1\nactive_file {GB // 2}\ninactive_file {GB // 2}",
}
VERSION_1 = {
    **{"cpu/cpu.cfs_quota_us": 350_000, "cpu/cpu.cfs_period_us": 100_000, "memory/memory.limit_in_bytes": 4 * GB},
    **{"memory/memory.usage_in_bytes": 3 * GB, "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GB}"},
}
UNLIMITED = {"pod/own/cpu.max": "max 100000", "pod/own/memory.max": "max"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", VERSION_2, (3, 4, 2)),
        ("0::/pod/own", {f"pod/{name}": value for name, value in VERSION_2.items()} | UNLIMITED, (3, 4, 2)),
        ("4:memory:/docker/id\n2:cpu,cpuacct:/docker/id\n0::/", VERSION_1, (3, 4, 2)),
        ("0::/pod/own", UNLIMITED, (64, 500, 400)),
        ("0::/", {"cpu.max": "20000 100000"}, (1, 500, 400)),
        ("", {}, (64, 500, 400)),
    ],
)
def test_the_containers_limits_come_before_the_hosts(tmp_path, monkeypatch, membership, files, expected):
    for name, value in files.items():
        write(tmp_path / name, f"{value}\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", write(tmp_path / "own", membership))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=500 * GB, available=400 * GB))
    assert (resources.default_threads(), resources.total_memory() / GB, resources.free_memory() / GB) == expected
    with pytest.raises(TersaError, match=f"{expected[2]}.0 GB are free"):
        check_room(450 * GB, torch.device("cpu"), "It")


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux's limits are read")
def test_a_ulimit_counts_too(monkeypatch):
    limit = psutil.Process().memory_info().data + 10**8
    monkeypatch.setattr(
        psutil.Process, "rlimit", lambda _, kind: [limit if kind == psutil.RLIMIT_DATA else psutil.RLIM_INFINITY]
    )
    assert resources.free_memory() == pytest.approx(10**8, rel=0.2)


def test_only_a_very_large_model_is_refused_for_the_memory_that_it_may_need(monkeypatch):
    monkeypatch.setattr("tersa.deploy.result.total_memory", lambda: 8 * GB)
    large, huge = (TracedSpec.model_construct(parameters=count) for count in (304_000_000, 632_000_000))
    assert checked_size(large) == 304_000_000
    with pytest.raises(TersaError, match="about 18 GB"):
        checked_size(huge)
