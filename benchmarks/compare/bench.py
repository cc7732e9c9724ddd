"""Runs the contenders of one setting in paired rounds."""

import contextlib
import math
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.compare import runner
from benchmarks.compare.bucket import Bucket
from benchmarks.compare.contenders import CONTENDERS, USABLE_TOKENS_PER_S, Options
from benchmarks.compare.figures import PAIRED, figures
from benchmarks.compare.job import Job
from benchmarks.compare.runner import RunFailed
from benchmarks.compare.settings import Setting
from benchmarks.compare.store import Store, evict
from benchmarks.data import warm

Entry = dict[str, Any]
"""One contender in one setting: its `runs` and what goes with them, or why it `failed`."""


class Bench:
    def __init__(
        self, store: Store, setting: Setting, bucket: Bucket | None, earlier: Path | None
    ) -> None:
        self._store, self._setting, self._bucket, self._earlier = store, setting, bucket, earlier

    def prepare(self, names: list[str], *, retune: bool) -> dict[str, Entry]:
        """Convert and choose set-ups. What an earlier invocation did is not done again."""
        entries: dict[str, Entry] = {}
        for name in names:
            if CONTENDERS[name].set_ups(self._setting):
                entries[name] = {}
                with self._noting_failure(name, entries[name]):
                    entries[name] |= self._prepare(name, retune)
        return entries

    def run(self, entries: dict[str, Entry], *, resume: bool) -> None:
        """Add `runs` to each entry. Each run holds streamtok's figures from the same round."""
        names, checkpoints = list(entries), {}
        for number in range(self._setting.rounds):
            runs: dict[str, Entry] = {}
            for name in names[::-1] if number % 2 else names:
                entry, resumes = entries[name], resume and name != "earlier"
                if "failed" in entry or (number and not self._is_repeated(name, entry)):
                    continue
                with self._noting_failure(name, entry):
                    job = self._job(name, entry["options"])
                    run, saved = self._timed(name, replace(job, saves=resumes and not number))
                    runs[name] = run
                    entry.setdefault("runs", []).append(run)
                    if resumes and self._is_repeated(name, entry):
                        run |= self._resume(name, job, checkpoints.setdefault(name, saved))
            ours = {key: value for key, value in runs.get("streamtok", {}).items() if key in PAIRED}
            for run in runs.values():
                run["streamtok"] = ours

    def _is_repeated(self, name: str, entry: Entry) -> bool:
        is_usable = entry["runs"][0]["tokens_per_s"] >= USABLE_TOKENS_PER_S
        return self._setting.has_leader(name) or (self._setting.is_remote and is_usable)

    def _prepare(self, name: str, retune: bool) -> Entry:
        contender, setting = CONTENDERS[name], self._setting
        layout = self._store.layout(contender.layout)
        set_ups, note = contender.set_ups(setting), f"trials-{setting.name}-{name}"
        trials, tried_in = self._store.recall(note) or [], setting.name
        if not (trials or retune) and (
            lent := self._store.recall(f"trials-{setting.lender}-{name}")
        ):
            trials, tried_in = lent, setting.lender
        elif len(set_ups) > 1:
            kept = {str(trial["options"]): trial for trial in trials}
            trials = [kept.get(str(each), {"options": each, "scores": []}) for each in set_ups]
            for trial in trials:
                if retune or not (trial["scores"] or "failed" in trial):
                    self._try(name, trial)
                    self._store.remember(note, trials)
            if not any(trial["scores"] for trial in trials):
                self._store.remember(note, [])
                raise RunFailed(trials[0]["failed"])
        # Other work on the machine only ever slows a trial, so its best showing is the truest.
        best = max(trials, key=lambda trial: max(trial["scores"], default=0), default=None)
        is_raw = contender.layout == "raw"
        return {
            "options": best["options"] if best else set_ups[0],
            "trials": trials,
            "tried_in": tried_in,
            "converted_bytes": 0 if is_raw else runner.disk_bytes(layout, contender.extra_files),
        }

    def _try(self, name: str, trial: Entry) -> None:
        with self._noting_failure(name, trial):
            run, _ = self._timed(name, self._job(name, trial["options"]))
            trial["scores"].append(run["tokens_per_s"])

    def _job(self, name: str, options: Options) -> Job:
        contender, setting = CONTENDERS[name], self._setting
        layout = self._store.layout(contender.layout, setting.copies)
        return Job(
            contender.module or name,
            f"{self._bucket.url}/{layout.name}" if self._bucket else str(layout),
            self._store.shard_tokens * setting.copies,
            options,
            cap_s=math.inf if setting.has_leader(name) else setting.cap_s,
            step_s=setting.step_s,
            has_links=setting.copies > 1,
            tree=str(self._earlier) if name == "earlier" else None,
        )

    def _timed(self, name: str, job: Job) -> tuple[Entry, Entry | None]:
        """Return a run's figures, and its checkpoint if it saved one."""
        load = os.getloadavg()[0]
        readings = self._measure(name, job)
        # Where a capped run ends differs from run to run, and searching for a new row is slow.
        for row in readings["rows"][: 2 if readings["finished"] else 1]:
            note = f"checked-{zlib.crc32(str(row).encode())}"
            if not self._store.recall(note):
                if not self._store.holds(row):
                    raise RunFailed("it delivered a row that is not in the corpus")
                self._store.remember(note, True)
        run = figures(readings, job.epoch_batches) | {"load_average": load}
        self._say(
            name,
            f"{run['tokens_per_s'] / 1e6:7.1f} M tokens/s{'*' if run['projected'] else ' '} "
            f"{run['cpu_s_per_billion']:7.2f} CPU s/G {run['memory_bytes'] >> 20:5} MiB  "
            f"first batch {run['first_batch_s']:.3f} s  "
            + (f"in next {run['share_in_next']:.2%}  " if job.step_s else "")
            + str(job.options or ""),
        )
        return run, readings.get("checkpoint")

    def _resume(self, name: str, job: Job, checkpoint: Entry) -> Entry:
        """Time the first batch after a state from the middle of a run, with an empty cache."""
        readings = self._measure(name, replace(job, cap_s=0, state=checkpoint["state"]))
        self._say(name, f"resumed at step {checkpoint['step']} in {readings['first'][1]:.3f} s")
        is_exact = readings["first_digest"] == checkpoint["next_digest"]
        return {"resume_s": readings["first"][1], "resumed_exactly": is_exact}

    def _measure(self, name: str, job: Job) -> Entry:
        layout = self._store.layout(CONTENDERS[name].layout)
        (evict if self._setting.name == "cold" else warm)(layout)
        if self._bucket is None:
            return runner.measure(job, None)
        counts, cpu_s = self._bucket.counts(), self._bucket.cpu_s()
        readings = runner.measure(job, self._bucket.endpoint)
        served = self._bucket.counts() - counts
        return readings | {
            "fetched_bytes": served["body_bytes"],
            "requests": served["requests"],
            "server_cpu_s": self._bucket.cpu_s() - cpu_s,
        }

    @contextlib.contextmanager
    def _noting_failure(self, name: str, entry: Entry) -> Iterator[None]:
        try:
            yield
        except RunFailed as failure:
            entry["failed"] = str(failure)
            self._say(name, f"failed: {failure}")

    def _say(self, name: str, text: str) -> None:
        print(f"{self._setting.name:6}{name:11}{text}", flush=True)
