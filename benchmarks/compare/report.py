"""The Markdown report of a result: targets, a table per setting, and the hardware."""

import statistics
from typing import Any

from benchmarks.compare.contenders import CONTENDERS, REMOTE_SETTINGS, SETTINGS
from benchmarks.compare.job import BATCH_SIZE, SEQ_LEN, TOKEN_BYTES

Entry = dict[str, Any]
MIB = 1 << 20
NOTES = """\
Figures are medians, with the range over rounds in brackets. Ratios are taken within a round.
A speed marked * met the time cap, and the rest of its epoch is projected at its best pace; its
memory, cache and traffic are those of the part that ran. Memory is the process tree's peak above
importing torch, without mapped files. CPU time leaves out the S3 server and the proxy, which share
the same cores. The proxy adds latency and limits no bandwidth. Resuming starts a new process with
an empty cache, from half-way through the part that ran.

streamtok runs at its defaults. Each other loader gets the fastest of the set-ups tried, and
converting to its format is not timed. The DataLoader and the memmap loop map local files, so they
have no row for S3."""


def markdown(result: dict[str, Any]) -> str:
    parts = [
        f"One shuffled epoch of {result['tokens']:,} uint16 tokens, in batches of {BATCH_SIZE} x "
        f"{SEQ_LEN:,}, start-up included.",
        _table(
            ["Target", "Wanted", "Measured", "Met"],
            [
                [each["name"], each["wanted"], each["shown"], "yes" if each["met"] else "**no**"]
                for each in targets(result["settings"])
            ],
        ),
    ]
    for setting, title in SETTINGS.items():
        if entries := result["settings"].get(setting):
            parts += [f"### {title}", _setting_table(entries, setting in REMOTE_SETTINGS)]
            for lender in {entry.get("tried_in", setting) for entry in entries.values()} - {
                setting
            }:
                parts.append(f"Set-ups were chosen under “{SETTINGS[lender]}”.")
    names = [name for name in CONTENDERS if any(name in e for e in result["settings"].values())]
    orders = [[CONTENDERS[name].label, CONTENDERS[name].order] for name in names]
    parts += [NOTES, _table(["Loader", "What it shuffles"], orders)]
    for key in ("hardware", "versions"):
        listed = ", ".join(f"{name} {value}" for name, value in result[key].items())
        parts.append(f"{key.capitalize()}: {listed}.")
    return "\n\n".join(parts) + "\n"


def median(entry: Entry, key: str) -> float:
    return statistics.median(run[key] for run in entry["runs"])


def ranked(entries: dict[str, Entry]) -> list[str]:
    """Return the contenders that ran, fastest first."""
    names = [name for name, entry in entries.items() if "failed" not in entry]
    return sorted(names, key=lambda name: -median(entries[name], "tokens_per_s"))


def targets(settings: dict[str, dict[str, Entry]]) -> list[dict[str, Any]]:
    """Return each target that the result has the runs to judge."""
    found = []

    def compare(what: str, setting: str, name: str | None, key: str, wanted: float) -> None:
        if name and (ratios := _ratios(settings[setting][name], key)):
            measured, at_least = statistics.median(ratios), key == "tokens_per_s"
            found.append(
                {
                    "name": f"{SETTINGS[setting]}: {what} ({CONTENDERS[name].label})",
                    "wanted": f"{'at least' if at_least else 'at most'} {wanted:g}x",
                    "measured": measured,
                    "shown": _spread(ratios, "x"),
                    "met": measured >= wanted if at_least else measured <= wanted,
                }
            )

    local, far = (ranked(settings.get(setting, {})) for setting in ("warm", "far"))
    loop = "memmap" if "memmap" in local else None
    peer, far_peer = (
        next((name for name in names if CONTENDERS[name].role == "peer"), None)
        for names in (local, far)
    )
    library = next((name for name in local if CONTENDERS[name].package), None)
    compare("speed against the baseline", "warm", loop, "tokens_per_s", 6)
    compare("speed against the fastest peer", "warm", peer, "tokens_per_s", 5)
    if library != peer:
        compare("speed against the fastest data library", "warm", library, "tokens_per_s", 5)
    compare("speed against the fastest peer", "far", far_peer, "tokens_per_s", 2)
    compare("time to first batch against that peer", "far", far_peer, "first_batch_s", 0.2)
    if "streamtok" in far:
        used = max(run["cache_bytes"] for run in settings["far"]["streamtok"]["runs"])
        name, shown = f"{SETTINGS['far']}: disk used", f"{used:,} bytes"
        found.append(
            {"name": name, "wanted": "none", "measured": used, "shown": shown, "met": used == 0}
        )
    return found


def _setting_table(entries: dict[str, Entry], is_remote: bool) -> str:
    head = ["Loader", "M tokens/s", "streamtok ÷ this", "CPU s per 1G tokens", "Memory, MiB"]
    head += ["Converted + cache, MiB", "First batch, s", "Resume, s"]
    head += ["Bytes fetched per byte used"] * is_remote + ["Set-up"]
    rows = []
    for name in ranked(entries):
        entry, runs = entries[name], entries[name]["runs"]
        ratios = _ratios(entry, "tokens_per_s") if name != "streamtok" else []
        is_capped = any(run["projected"] for run in runs)
        row = [
            CONTENDERS[name].label,
            _spread([run["tokens_per_s"] / 1e6 for run in runs]) + " *" * is_capped,
            _spread(ratios, "x") if ratios else "",
            number(median(entry, "cpu_s_per_billion")),
            f"{median(entry, 'memory_bytes') / MIB:,.0f}",
            f"{entry['converted_bytes'] / MIB:,.0f} + {median(entry, 'cache_bytes') / MIB:,.0f}",
            f"{median(entry, 'first_batch_s'):.3f}",
            _resume(entry.get("resume")),
        ]
        if is_remote:
            shares = [run["fetched_bytes"] / run["tokens_delivered"] / TOKEN_BYTES for run in runs]
            # A run that was cut short never used what it had read ahead.
            row.append("≤ " * is_capped + f"{statistics.median(shares):.2f}")
        rows.append([*row, ", ".join(f"{key}={value}" for key, value in entry["options"].items())])
    failures = [
        f"\n\n{CONTENDERS[name].label} did not run: {entry['failed']}"
        for name, entry in entries.items()
        if "failed" in entry
    ]
    return _table(head, rows) + "".join(failures)


def _resume(resumed: Entry | None) -> str:
    if resumed is None:
        return ""
    if "failed" in resumed:
        return "failed"
    return f"{resumed['seconds']:.3f}" + ("" if resumed["same_batch"] else " (another batch)")


def _ratios(entry: Entry, key: str) -> list[float]:
    return [run["streamtok"][key] / run[key] for run in entry["runs"] if "streamtok" in run]


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 3 else 2}f}"


def _spread(values: list[float], unit: str = "") -> str:
    middle = number(statistics.median(values)) + unit
    return f"{middle} ({number(min(values))}-{number(max(values))})" if values[1:] else middle


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
