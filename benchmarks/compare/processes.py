"""The CPU time and memory of a process tree, read from /proc cheaply enough not to slow it."""

import os
import re
from pathlib import Path


def tree(pid: int) -> list[int]:
    """Return a process and its descendants."""
    lists = [_read(path) for path in _children_files(pid)]
    return [pid, *(each for child in " ".join(lists).split() for each in tree(int(child)))]


def cpu_s(pid: int) -> float:
    """Return the user and system time of a tree, with that of the children it has reaped."""
    stats = [_read(f"/proc/{each}/stat").rpartition(")")[2].split() for each in tree(pid)]
    return sum(int(ticks) for stat in stats for ticks in stat[11:15]) / os.sysconf("SC_CLK_TCK")


def memory_bytes(pids: list[int]) -> int:
    """Return anonymous and shared memory. Mapped files are left out, as the kernel can drop them.

    Pages that forked workers share count once, which takes a slower walk of the page tables.
    """
    file, prefix = ("status", "Rss") if len(pids) == 1 else ("smaps_rollup", "Pss_")
    text = "".join(_read(f"/proc/{pid}/{file}") for pid in pids)
    return 1024 * sum(map(int, re.findall(rf"^{prefix}(?:Anon|Shmem):\s*(\d+)", text, re.M)))


def peak_resident_bytes(pid: int) -> int:
    """Return the kernel's own high-water mark for one process, mapped files included."""
    return 1024 * int(re.findall(r"^VmHWM:\s*(\d+)", _read(f"/proc/{pid}/status"), re.M)[0])


def _children_files(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/task/{task}/children" for task in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError):
        return []


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except (FileNotFoundError, ProcessLookupError):  # It has just ended.
        return ""
