"""Who takes part, where the data lies, and which set-ups are tried."""

import os
from dataclasses import dataclass
from typing import Any, Literal

SETTINGS = {
    "warm": "Local, warm page cache",
    "cold": "Local, cold page cache",
    "near": "S3 on loopback",
    "far": "S3 behind 30 ms",
}
REMOTE_SETTINGS = ("near", "far")
FAR_LATENCY_S = 0.03
LENDERS = {"cold": "warm", "near": "far"}
"""Whose choice of set-ups a setting may borrow, to save time."""
RUN_ORDER = ("warm", "cold", "far", "near")
"""Local settings come first, with no server beside them, and lenders before borrowers."""
CORES = min(len(os.sched_getaffinity(0)), 16)

Options = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    label: str
    role: Literal["ours", "peer", "baseline", "floor"]
    order: str
    """How well it shuffles, as speed means little without that."""
    local: tuple[Options, ...] = ({},)
    remote: tuple[Options, ...] = ()
    package: str | None = None
    """Its name in the peers' environment, if it runs there."""
    layout: str = "raw"
    """Anything else is written by its module's `convert`."""
    extra_files: str = "*"
    """The files of its layout that a user would need beside the raw tokens."""

    def set_ups(self, setting: str) -> tuple[Options, ...]:
        if self.role == "floor" and setting != "warm":
            return ()
        return self.remote if setting in REMOTE_SETTINGS else self.local


def _workers(*counts: int, **options: Any) -> tuple[Options, ...]:
    return tuple({"workers": count, **options} for count in counts)


CONTENDERS = {
    "streamtok": Contender("streamtok", "ours", "rows of 768 random blocks", remote=({},)),
    "litdata": Contender(
        "LitData",
        "peer",
        "chunks, then rows within one",
        local=_workers(0, CORES),
        remote=_workers(0, CORES) + _workers(0, CORES, ahead=16),
        package="litdata",
        layout="litdata",
    ),
    "mosaic": Contender(
        "Mosaic",
        "peer",
        "shards, then rows of a few",
        local=_workers(0, CORES),
        remote=_workers(0, CORES, ahead=32_768),
        package="mosaicml-streaming",
        layout="mosaic",
    ),
    "megatron": Contender(
        "Megatron-core",
        "peer",
        "all rows",
        local=_workers(0, CORES),
        remote=_workers(8, 24),
        package="megatron-core",
        layout="megatron",
        extra_files="*.idx",
    ),
    "datatrove": Contender(
        "datatrove",
        "peer",
        "files only",
        local=_workers(0, CORES),
        remote=_workers(0, CORES, 2 * CORES),
        package="datatrove",
    ),
    "grain": Contender(
        "Grain",
        "peer",
        "all rows",
        local=_workers(0, CORES, threads=0) + _workers(0, threads=16),
        remote=_workers(0, CORES, threads=128),
        package="grain",
    ),
    "olmo": Contender(
        "OLMo-core",
        "peer",
        "all rows",
        local=_workers(0, CORES, threads=0) + _workers(0, threads=4),
        remote=_workers(0, CORES, threads=32),
        package="ai2-olmo-core",
    ),
    "dataloader": Contender("torch DataLoader", "peer", "all rows", local=_workers(0, CORES)),
    "memmap": Contender("memmap loop", "baseline", "random offsets, no epochs"),
    "floor": Contender("floor", "floor", "reads nothing"),
}
