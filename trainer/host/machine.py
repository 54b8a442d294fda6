"""The CPUs, memory, GPUs and scratch space that this process may use, within the limits of its container."""

import contextlib
import math
import os
import platform
import re
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

CGROUP = Path("/sys/fs/cgroup")
REPLICAS_VARIABLE = "SHARDLINE_REPLICAS_HERE"


def cpu_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers(CGROUP / "cpu.max") or (
        _numbers(CGROUP / "cpu/cpu.cfs_quota_us") + _numbers(CGROUP / "cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def thread_count() -> int:
    """Returns how many threads this process may compute on: one for each CPU, or fewer if OMP_NUM_THREADS says so."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # the rest is for nested threads
    return min(int(asked), cpu_count()) if asked.isdecimal() and int(asked) else cpu_count()


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return " ".join(found[1].split())
    return f"an {platform.machine()} CPU"


def available_memory() -> int:
    """Returns how many more bytes can be allocated."""
    left = _left_in(CGROUP, "memory.max", "memory.current", "") + _left_in(
        CGROUP / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
    )
    return min([psutil.virtual_memory().available, *left])


def total_memory() -> int:
    limits = _numbers(CGROUP / "memory.max") + _numbers(CGROUP / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def _left_in(folder: Path, limit: str, usage: str, prefix: str) -> list[int]:
    """Returns the bytes left under a control group's memory limit, or an empty list if it has no limit.

    Cached files count as free, since the kernel drops them on demand. Shared memory counts as used.
    """
    try:
        counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:
        counters = {}
    files = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    held = max(0, sum(_numbers(folder / usage)) - files)
    return [max(0, most - held) for most in _numbers(folder / limit)]


def visible_gpus() -> list[str]:
    """Lists the GPUs as CUDA_VISIBLE_DEVICES names them. Asking the driver is far quicker than importing torch."""
    import pynvml

    try:
        pynvml.nvmlInit()
        every = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
    except pynvml.NVMLError:
        return []
    return [
        name for name in os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",") if name not in ("", "-1")
    ]


def _numbers(path: Path) -> list[int]:
    """Returns the numbers in a file, or none if it is absent. "max" and -1, which mean no limit, are left out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []


def replicas_here() -> int:
    """Returns how many replicas share this machine, which is more than one only in a local run."""
    return int(os.environ.get(REPLICAS_VARIABLE, 1))


def ranks_in_replica() -> int:
    """Returns how many training processes share this replica's disk, as torch's launcher or XLA's says."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("PJRT_LOCAL_PROCESS_COUNT") or 1)


class Scratch(NamedTuple):
    """The temporary storage that a replica's launcher prepares for all the ranks on its machine."""

    downloads: str = ""  # a folder, so that ranks and restarts share one copy of the shards
    cache: str = ""  # the path of the shared memory for decoded images
    disk_cache_gb: float | Literal["auto"] = "auto"  # as measured before any download took up room
