"""Runs the contenders of one setting in paired rounds."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from benchmarks.compare import runner
from benchmarks.compare.contenders import CONTENDERS, FAR_LATENCY_S, LENDERS, Options
from benchmarks.compare.figures import figures
from benchmarks.compare.job import Job
from benchmarks.compare.runner import RunFailed
from benchmarks.compare.store import KeptBucket, Store, evict
from benchmarks.data import warm
from tests.support.fault_proxy import FaultProxy

Entry = dict[str, Any]
"""One contender in one setting: its `runs` and what goes with them, or why it `failed`."""


class Bench:
    """Both bucket settings go through a proxy, which counts bytes and limits no bandwidth."""

    def __init__(self, store: Store, setting: str, bucket: KeptBucket | None) -> None:
        self._store, self._setting, self._bucket = store, setting, bucket

    def prepare(
        self, names: list[str], *, trial_s: float, retune: bool, borrow: bool
    ) -> dict[str, Entry]:
        """Convert, upload and choose set-ups. What an earlier invocation did is not done again."""
        entries: dict[str, Entry] = {}
        for name in names:
            if CONTENDERS[name].set_ups(self._setting):
                entries[name] = {}
                with self._noting_failure(name, entries[name]):
                    entries[name] |= self._prepare(name, trial_s, retune, borrow)
        return entries

    def run(self, entries: dict[str, Entry], *, rounds: int, cap_s: float, resume: bool) -> None:
        """Add `runs` to each entry. Each run holds streamtok's figures from the same round."""
        names = list(entries)
        for number in range(rounds):
            runs = {}
            for name in names[::-1] if number % 2 else names:
                entry = entries[name]
                if "failed" in entry:
                    continue
                with self._noting_failure(name, entry):
                    runs[name], readings = self._timed(name, entry["options"], cap_s)
                    entry.setdefault("runs", []).append(runs[name])
                    if resume and number == 0 and readings.get("state") is not None:
                        entry["resume"] = self._resume(name, entry["options"], readings)
            if ours := runs.get("streamtok"):
                paired = {key: ours[key] for key in ("tokens_per_s", "first_batch_s")}
                for run in runs.values():
                    run["streamtok"] = paired

    def _prepare(self, name: str, trial_s: float, retune: bool, borrow: bool) -> Entry:
        contender = CONTENDERS[name]
        layout = self._store.layout(contender.layout)
        if self._bucket:
            self._bucket.mirror(layout)
        set_ups, note = contender.set_ups(self._setting), f"trials-{self._setting}-{name}"
        trials, tried_in = self._store.recall(note) or [], self._setting
        lender = LENDERS.get(self._setting) if borrow and not trials else None
        if lender and (lent := self._store.recall(f"trials-{lender}-{name}")):
            trials, tried_in = lent, lender
        elif len(set_ups) > 1 and (retune or not trials):
            kept = {str(trial["options"]): trial["tokens_per_s"] for trial in trials}
            trials = [self._trial(name, each, trial_s, kept.get(str(each), [])) for each in set_ups]
            if not any(trial["tokens_per_s"] for trial in trials):
                raise RunFailed(trials[0]["failed"])
            self._store.remember(note, trials)
        # Other work on the machine only ever slows a trial, so its best showing is the truest.
        best = max(trials, key=lambda trial: max(trial["tokens_per_s"], default=0), default=None)
        is_raw = contender.layout == "raw"
        return {
            "options": best["options"] if best else set_ups[0],
            "trials": trials,
            "tried_in": tried_in,
            "converted_bytes": 0 if is_raw else runner.disk_bytes(layout, contender.extra_files),
        }

    def _trial(self, name: str, options: Options, cap_s: float, earlier: list[float]) -> Entry:
        trial = {"options": options, "tokens_per_s": earlier}
        with self._noting_failure(name, trial):
            earlier.append(self._timed(name, options, cap_s)[0]["tokens_per_s"])
        return trial

    def _timed(self, name: str, options: Options, cap_s: float) -> tuple[Entry, Entry]:
        load = os.getloadavg()[0]
        job, readings = self._measure(name, options, cap_s, None)
        note = f"checked-{self._setting}-{name}"
        if not self._store.recall(note):
            if not self._store.holds(readings["first_row"]):
                raise RunFailed("it delivered a row that is not in the corpus")
            self._store.remember(note, True)
        run = figures(readings, job.epoch_batches)
        run |= {"fetched_bytes": readings["fetched_bytes"], "load_average": load}
        print(
            f"{self._setting:5}{name:11}{run['tokens_per_s'] / 1e6:8.1f} M tokens/s"
            f"{'*' if run['projected'] else ' '} {run['cpu_s_per_billion']:7.1f} CPU s/G  "
            f"first batch {run['first_batch_s']:5.2f} s  {options or ''}",
            flush=True,
        )
        return run, readings

    def _resume(self, name: str, options: Options, earlier: Entry) -> Entry:
        """Time the first batch after a state from half-way through a run, with an empty cache."""
        resumed: Entry = {"step": earlier["halfway"][0]}
        with self._noting_failure(name, resumed):
            _, readings = self._measure(name, options, 0, earlier["state"])
            resumed["seconds"] = readings["first"][1]
            resumed["same_batch"] = readings["first_digest"] == earlier["next_digest"]
        return resumed

    def _measure(self, name: str, options: Options, cap_s: float, state: Any) -> tuple[Job, Entry]:
        layout = self._store.layout(CONTENDERS[name].layout)
        source = self._bucket.mirror(layout) if self._bucket else str(layout)
        job = Job(name, source, "", self._store.shard_tokens, cap_s, options, state)
        if self._bucket is None:
            (evict if self._setting == "cold" else warm)(layout)
            return job, runner.measure(job, None) | {"fetched_bytes": None}
        warm(self._bucket.files_of(layout))
        latency_s = FAR_LATENCY_S if self._setting == "far" else 0
        with FaultProxy(self._bucket.endpoint, latency_s=latency_s) as proxy:
            readings = runner.measure(job, proxy.endpoint)
            return job, readings | {"fetched_bytes": proxy.counts()["body_bytes"]}

    @contextlib.contextmanager
    def _noting_failure(self, name: str, entry: Entry) -> Iterator[None]:
        try:
            yield
        except RunFailed as failure:
            entry["failed"] = str(failure)
            print(f"{self._setting:5}{name:11}failed: {failure}", flush=True)
