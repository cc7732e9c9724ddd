"""The Markdown report of a result: the main ratios, a table per setting, and the hardware."""

import statistics
from typing import Any

from benchmarks.compare.contenders import CONTENDERS, USABLE_TOKENS_PER_S
from benchmarks.compare.job import BATCH_SIZE, SEQ_LEN, TOKEN_BYTES
from benchmarks.compare.settings import SETTINGS, Setting

Entry = dict[str, Any]
MIB = 1 << 20
SHOWN_ORDER = ("warm", "large", "cold", "far", "near", "step")
FIGURES = {
    "tokens_per_s": ("M tokens/s", 1e-6),
    "cpu_s_per_billion": ("CPU s per 1G tokens", 1),
    "memory_bytes": ("Memory, MiB", 1 / MIB),
    "disk_bytes": ("Disk, MiB", 1 / MIB),
    "first_batch_s": ("First batch, ms", 1e3),
    "resume_s": ("Resume, ms", 1e3),
    "share_in_next": ("Time in `next`, %", 100),
}
"""Each figure's heading, and what it is multiplied by to suit that."""
NOTES = """\
Figures are medians, with the range over rounds in brackets. Ratios are taken within a round.
A speed marked * is from a run that was stopped early, and the rest of its epoch is projected at its
best pace; its memory, cache and traffic are those of the part that ran. Memory is the process
tree's peak above importing torch, without mapped files. Disk is converted data and cache, beyond
the raw tokens. CPU time leaves out the server's, which shares the same cores."""


def markdown(result: dict[str, Any]) -> str:
    parts = [
        f"One shuffled epoch of {result['tokens']:,} uint16 tokens, in batches of {BATCH_SIZE} x "
        f"{SEQ_LEN:,}, start-up included.",
        _summary(result["settings"]),
    ]
    for setting in map(SETTINGS.get, SHOWN_ORDER):
        if entries := result["settings"].get(setting.name):
            parts += [f"### {setting.title}", _setting_table(entries, setting)]
            parts.append(_caption(entries, setting, result["caps_s"][setting.name]))
    names = [name for name in CONTENDERS if any(name in e for e in result["settings"].values())]
    orders = [[CONTENDERS[name].label, CONTENDERS[name].order] for name in names]
    parts += [NOTES, _table(["Loader", "What it shuffles"], orders)]
    for key in ("hardware", "versions"):
        listed = ", ".join(f"{name} {value}" for name, value in result[key].items())
        parts.append(f"{key.capitalize()}: {listed}.")
    return "\n\n".join(filter(None, parts)) + "\n"


def values(entry: Entry, key: str) -> list[float]:
    """Return a figure from each round that took it."""
    if key == "disk_bytes":
        return [entry["converted_bytes"] + each for each in values(entry, "cache_bytes")]
    return [run[key] for run in entry["runs"] if key in run]


def median(entry: Entry, key: str) -> float:
    return statistics.median(values(entry, key))


def ranked(entries: dict[str, Entry]) -> list[str]:
    """Return the contenders that ran, fastest first."""
    names = [name for name, entry in entries.items() if "failed" not in entry]
    return sorted(names, key=lambda name: -median(entries[name], "tokens_per_s"))


def _summary(settings: dict[str, dict[str, Entry]]) -> str:
    """Set streamtok beside whichever peer is hardest to beat at each figure."""
    rows = []

    def peers(setting: str, least_speed: float = 0) -> list[str]:
        entries = settings.get(setting, {})
        names = [name for name in ranked(entries) if CONTENDERS[name].role == "peer"]
        return [name for name in names if median(entries[name], "tokens_per_s") >= least_speed]

    def add(setting: str, key: str, rivals: list[str]) -> None:
        entries = settings.get(setting, {})
        ran = [name for name in ranked(entries) if values(entries[name], key)]
        if "streamtok" not in ran:
            return
        row = [SETTINGS[setting].title, FIGURES[key][0], _shown(entries["streamtok"], key)]
        if rivals := [name for name in rivals if name in ran]:
            name = min(rivals, key=lambda name: median(entries[name], key))
            row += [CONTENDERS[name].label, _shown(entries[name], key), _ratio(entries[name], key)]
        rows.append(row + [""] * (6 - len(row)))

    for key in ("tokens_per_s", "memory_bytes", "first_batch_s"):
        add("warm", key, peers("warm")[:1])
    add("large", "memory_bytes", peers("large")[:1])
    add("cold", "tokens_per_s", peers("cold")[:1])
    for key in ("tokens_per_s", "disk_bytes", "cpu_s_per_billion"):
        add("far", key, peers("far")[:1])
    if "earlier" in settings.get("far", {}):
        add("far", "cpu_s_per_billion", ["earlier"])
    for key in ("first_batch_s", "resume_s"):
        add("far", key, peers("far", USABLE_TOKENS_PER_S))
    add("step", "share_in_next", peers("step"))
    head = ["Setting", "Figure", "streamtok", "Beside", "Its figure", "streamtok ÷ it"]
    return (
        f"{_table(head, rows)}\n\nstreamtok stands beside the fastest peer of each setting. For "
        "the first batch and resuming from S3, it is the soonest of those that pass "
        f"{USABLE_TOKENS_PER_S / 1e6:g}M tokens/s, and behind a step, the one that waits least."
    )


def _setting_table(entries: dict[str, Entry], setting: Setting) -> str:
    names = ranked(entries)
    main = "share_in_next" if setting.step_s else "tokens_per_s"
    if setting.step_s:
        names.sort(key=lambda name: median(entries[name], main))
    others = ["cpu_s_per_billion", "memory_bytes", "disk_bytes", "first_batch_s", "resume_s"]
    others = others[1:] if setting.step_s else others  # The loop's sleeping costs CPU time too.
    others = [key for key in others if any(values(entries[name], key) for name in names)]
    shows_traffic = setting.is_remote and not setting.step_s
    head = ["Loader", FIGURES[main][0], "streamtok ÷ this", *(FIGURES[key][0] for key in others)]
    head += ["Bytes fetched per byte used", "Server's CPU, % of a core"] * shows_traffic
    rows = []
    for name in names:
        entry = entries[name]
        row = [CONTENDERS[name].label, _shown(entry, main, with_range=True)]
        row.append(_ratio(entry, main) if name != "streamtok" else "")
        row += [_shown(entry, key) for key in others]
        row += _traffic(entry) if shows_traffic else []
        rows.append([*row, ", ".join(f"{key}={value}" for key, value in entry["options"].items())])
    return _table([*head, "Set-up"], rows)


def _caption(entries: dict[str, Entry], setting: Setting, cap_s: float) -> str:
    ran = [entries[name] for name in ranked(entries)]
    notes = []
    if setting.copies > 1:
        notes.append(f"The corpus is {setting.copies} hard links to each file.")
    if setting.step_s:
        notes.append(
            f"The step sleeps. The peers load in other processes, and ran for {cap_s:g} s."
        )
    elif any(any(values(entry, "projected")) for entry in ran):
        notes.append(f"Runs marked * were stopped {cap_s:g} s after start-up.")
    for lender in {entry["tried_in"] for entry in ran} - {setting.name}:
        notes.append(f"Set-ups may be those chosen under “{SETTINGS[lender].title}”.")
    for name, entry in entries.items():
        if "failed" in entry:
            notes.append(f"{CONTENDERS[name].label} did not run: {entry['failed']}.")
    return " ".join(notes)


def _traffic(entry: Entry) -> list[str]:
    runs = entry["runs"]
    shares = [run["fetched_bytes"] / run["tokens_delivered"] / TOKEN_BYTES for run in runs]
    loads = [run["server_cpu_s"] / run["seconds_measured"] for run in runs]
    # A run that was cut short never used what it had read ahead.
    bound = "≤ " * any(values(entry, "projected"))
    return [f"{bound}{statistics.median(shares):.2f}", f"{100 * statistics.median(loads):.0f}"]


def _shown(entry: Entry, key: str, *, with_range: bool = False) -> str:
    if not (found := [value * FIGURES[key][1] for value in values(entry, key)]):
        return ""
    text = _spread(found if with_range else [statistics.median(found)])
    if key == "tokens_per_s" and any(values(entry, "projected")):
        return f"{text} *"
    if key == "resume_s" and not all(values(entry, "resumed_exactly")):
        return f"{text} (another batch)"
    return text


def _ratio(entry: Entry, key: str) -> str:
    paired = [run for run in entry["runs"] if run.get(key) and key in run["streamtok"]]
    return _spread([run["streamtok"][key] / run[key] for run in paired], "x") if paired else ""


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 or value == 0 else 1 if value >= 3 else 2}f}"


def _spread(found: list[float], unit: str = "") -> str:
    middle = number(statistics.median(found)) + unit
    return f"{middle} ({number(min(found))}-{number(max(found))})" if found[1:] else middle


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
