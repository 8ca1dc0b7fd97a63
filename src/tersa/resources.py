"""This process's cores, memory and environment. In a container it may use less than the host has."""

import contextlib
import ctypes
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# In version 2 of control groups, and in version 1: the limit, the usage, and how the names of its totals begin.
MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # options of glibc's mallopt
LARGE_BLOCK = 32 * 2**20  # bytes; its own threshold settles there


def default_threads() -> int:
    """One per physical core that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (
        _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us") + _words(group, "cpu.cfs_period_us")
        for group in _groups("cpu")
    )
    # Rounded down: threads that wait for one another all stall once the quota is spent.
    cores = [int(quota[0]) // int(quota[1]) for quota in quotas if len(quota) == 2 and quota[0].isdecimal()]
    return max(min(allowed, psutil.cpu_count(logical=False) or allowed, *cores), 1)


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Sets these environment variables, and then puts back what was there."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def total_memory() -> int:
    """Returns the bytes that this process may use in all."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    """Returns the bytes that this process may still use."""
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit, used in _memory_limits())])


def peak_memory() -> int:
    """Returns the most bytes that this process has held. Where the system does not say, it is those that it holds."""
    if stated := re.search(r"VmHWM:\s*(\d+) kB", _text(Path("/proc/self/status"))):  # getrusage counts the parent's
        return 1024 * int(stated[1])
    return psutil.Process().memory_info().rss


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each with the bytes that count against it."""
    if psutil.LINUX:  # `ulimit -v` and `ulimit -d`
        process = psutil.Process()
        for kind, used in (psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data"):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield most, getattr(process.memory_info(), used)
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in MEMORY_FILES:
            if (limit := "".join(_words(group, limit_file))).isdecimal():
                words = _words(group, "memory.stat")
                figures = dict(zip(words[::2], words[1::2], strict=False))
                # Cached files count as used, but give way on demand.
                cached = sum(int(figures.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                yield int(limit), int("".join(_words(group, usage_file)) or 0) - cached


def _groups(controller: str) -> Iterator[Path]:
    """Ours and those above it, as the limits of all apply. A container sees its own group as the top."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / (controllers and controller) / level for level in (own, *own.parents))


def _words(group: Path, name: str) -> list[str]:
    return _text(group / name).split()


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands a large block back as soon as it is freed. Getting it anew can halve the speed of training."""

    def allow(mappings: int, spare: int) -> None:
        if platform.libc_ver()[0] == "glibc":
            for option, value in {M_MMAP_MAX: mappings, M_TRIM_THRESHOLD: spare, M_MMAP_THRESHOLD: LARGE_BLOCK}.items():
                ctypes.CDLL(None).mallopt(option, value)

    allow(mappings=0, spare=2**30)
    try:
        yield
    finally:
        allow(mappings=2**16, spare=2 * LARGE_BLOCK)
        trim_heap()


def trim_heap() -> None:
    """glibc keeps what each discarded model freed, which adds up to a gigabyte over a search."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
