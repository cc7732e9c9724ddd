"""Draws a result: one panel of bars for each setting."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.job import BATCH_SIZE, SEQ_LEN
from benchmarks.compare.report import Entry, median, number, ranked, values
from benchmarks.compare.settings import SETTINGS

COLOURS = {"ours": "#1b6ac9", "peer": "#8d96a0", "baseline": "#8d96a0", "floor": "#dde1e6"}
COLOURS["earlier"] = "#9fc2ea"
PANELS = ("warm", "cold", "near", "far")


def draw(result: dict[str, Any], path: Path) -> None:
    """The suffix of `path` picks the format."""
    shown = [setting for setting in PANELS if ranked(result["settings"].get(setting, {}))]
    columns = min(2, len(shown))
    rows = -(-len(shown) // columns)
    figure = Figure(figsize=(10, 0.9 + 2.9 * rows), layout="constrained")
    for place, setting in enumerate(shown, 1):
        _panel(figure.add_subplot(rows, columns, place), setting, result["settings"][setting])
    figure.suptitle(
        f"Millions of tokens a second, over one shuffled epoch of {result['tokens'] / 1e6:,.0f}M "
        f"tokens in batches of {BATCH_SIZE} x {SEQ_LEN:,}",
        fontweight="bold",
        fontsize=11,
    )
    figure.supxlabel(
        f"Start-up included; {result['hardware']['cores']} cores. Lines span the rounds, and each "
        "panel has its own scale. * Projected from part of the epoch.",
        fontsize=9,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "streamtok"}):  # The same result, the same file.
        figure.savefig(path, metadata={"Date": None})


def _panel(axes: Axes, setting: str, entries: dict[str, Entry]) -> None:
    names = ranked(entries)[::-1]
    for place, name in enumerate(names):
        speed = median(entries[name], "tokens_per_s") / 1e6
        speeds = [each / 1e6 for each in values(entries[name], "tokens_per_s")]
        axes.barh(place, speed, 0.7, color=COLOURS[CONTENDERS[name].role])
        axes.hlines(place, min(speeds), max(speeds), color="black", linewidth=1)
        label = number(speed) + " *" * any(values(entries[name], "projected"))
        axes.annotate(label, (max(speeds), place), (4, 0), textcoords="offset points", va="center")
    labels = {"floor": "floor (copying only)"}
    axes.set_yticks(range(len(names)), [labels.get(n, CONTENDERS[n].label) for n in names])
    axes.set_title(SETTINGS[setting].title, loc="left", fontsize=11)
    axes.set_xticks([])
    axes.margins(x=0.16)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
