"""This machine's processor, and how many cores and how much memory this process may use."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from workers.model.cpu_features import spellings

_ALIASES = {
    **{"pni": "sse3", "sse4_1": "sse4.1", "sse4_2": "sse4.2"},
    **{"asimd": "neon", "asimddp": "dotprod", "asimdhp": "fp16", "asimdfhm": "fp16fml"},
}
"""What compilers call the features that Linux names otherwise."""
UNKNOWN_CACHE_BYTES = 2**27
"""Taken where Linux does not tell, as in many virtual machines on ARM."""


def describe_cpu(root: Path = Path("/")) -> tuple[str, frozenset[str]]:
    """The CPU's model name, and its features: the architecture and its extensions."""
    facts = {}
    with suppress(OSError), (root / "proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if not line.strip():  # The other cores say the same.
                break
            name, _, value = line.partition(":")
            facts[name.strip()] = " ".join(value.split())
    machine = os.uname().machine
    part = " ".join(facts[name] for name in ("CPU implementer", "CPU part") if name in facts)
    named = facts.get("model name") or facts.get("cpu") or facts.get("uarch")
    model = named or f"{machine} {part}".strip()
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    if (isa := facts.get("isa", "")).startswith("rv"):  # Such as rv64imafdcv_zba_zvfh.
        letters, *flags = isa.split("_")
        flags += ["rvv"] * ("v" in letters[4:])
    aliases = (_ALIASES.get(flag, flag) for flag in flags)
    return model, frozenset({machine, *aliases}.union(*map(spellings, flags)))


def cache_bytes(root: Path = Path("/")) -> int:
    """The size of all the caches that one core reads through."""
    levels = (root / "sys/devices/system/cpu/cpu0/cache").glob("index*")
    sizes = [word for level in levels for word in _words(level, "size")]
    return sum(int(size[:-1]) << 10 for size in sizes if size.endswith("K")) or UNKNOWN_CACHE_BYTES


def usable_cores(root: Path = Path("/")) -> int:
    limits = [float(len(os.sched_getaffinity(0)))]
    for folder in _control_groups(root, "cpu"):
        quota = _words(folder, "cpu.max") or _words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(int(quota[0]) / int(quota[1]))
    return max(math.floor(min(limits)), 1)


def usable_memory(root: Path = Path("/")) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for folder in _control_groups(root, "memory"):
        words = _words(folder, "memory.max", "memory.limit_in_bytes")
        limits += (int(word) for word in words if word.isdigit())
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and those above them, under both versions of cgroups."""
    for line in _words(root, "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    words = []
    for name in names:
        with suppress(OSError):
            words += (folder / name).read_text(errors="replace").split()
    return words
