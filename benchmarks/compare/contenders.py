"""Who takes part, and which set-ups are tried."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.compare.settings import Setting

USABLE_TOKENS_PER_S = 10e6
"""A loader that is slower from a bucket runs only once, and is not resumed."""
CORES = min(len(os.sched_getaffinity(0)), 16)

Options = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    label: str
    role: Literal["ours", "earlier", "peer", "baseline", "floor"]
    order: str
    """How well it shuffles, as speed means little without that."""
    local: tuple[Options, ...] = ({},)
    remote: tuple[Options, ...] = ()
    """The last has worker processes, as training runs do, and is the one used behind a step."""
    package: str | None = None
    """Its name in the peers' environment, if it runs there."""
    layout: str = "raw"
    """Anything else is written by its module's `convert`."""
    extra_files: str = "*"
    """The files of its layout that a user would need beside the raw tokens."""
    module: str | None = None
    """Its module in `loaders`, if that has another name."""

    def set_ups(self, setting: Setting) -> tuple[Options, ...]:
        if self.role == "floor" and setting.name != "warm":
            return ()
        if self.layout != "raw" and setting.copies > 1:
            return ()
        if setting.step_s:
            return self.remote[-1:]
        return self.remote if setting.is_remote else self.local


def _workers(*counts: int, **options: Any) -> tuple[Options, ...]:
    return tuple({"workers": count, **options} for count in counts)


_LANES = "rows of 768 random blocks"
_ZEPHON = ({"runner": "inline"}, {"runner": "threads"}, {"runner": "threads", "subprocess": True})
CONTENDERS = {
    "streamtok": Contender("streamtok", "ours", _LANES, remote=({},)),
    "earlier": Contender("earlier streamtok", "earlier", _LANES, remote=({},), module="streamtok"),
    "litdata": Contender(
        "LitData",
        "peer",
        "chunks, then rows within one",
        local=_workers(0, CORES),
        remote=_workers(0) + _workers(0, ahead=8) + _workers(0, CORES, ahead=16),
        package="litdata",
        layout="litdata",
    ),
    "zephon": Contender(
        "Zephon",
        "peer",
        "shards, then rows within one",
        local=_ZEPHON,
        remote=(_ZEPHON[0], *(each | {"ahead": 8192} for each in _ZEPHON[1:])),
        package="zephon",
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
        remote=_workers(0, CORES),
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
    "floor": Contender("floor", "floor", "nothing: one thread widens one batch, over and over"),
}
