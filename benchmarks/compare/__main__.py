"""Measure streamtok beside other token loaders, and write the result as JSON and Markdown."""

import argparse
import contextlib
import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.compare import machine, report
from benchmarks.compare.bench import Bench
from benchmarks.compare.contenders import CONTENDERS, REMOTE_SETTINGS, RUN_ORDER, SETTINGS
from benchmarks.compare.store import KeptBucket, Store

LEAST_TOKENS = 1_000_000


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    if args.merge or args.report_only:
        result = json.loads(args.output.read_text())
    else:
        result = {"tokens": args.tokens, "hardware": machine.hardware()}
        result |= {"versions": {}, "settings": {}}
    if not args.report_only:
        if result["tokens"] != args.tokens or not _same_machine(result):
            sys.exit(f"{args.output} is from another size or machine, so nothing can be merged in.")
        _measure(args, result)
    if args.prepare_only:
        return
    text = report.markdown(result)
    args.output.with_suffix(".md").write_text(text)
    print(f"\n{text}")
    for path in args.chart:
        from benchmarks.compare.chart import draw

        draw(result, path)


def _measure(args: argparse.Namespace, result: dict[str, Any]) -> None:
    names = [name for name in CONTENDERS if name == "streamtok" or name in args.contenders]
    result["versions"] |= machine.versions(names)
    with contextlib.ExitStack() as stack:
        folder = args.data or stack.enter_context(tempfile.TemporaryDirectory(prefix="st-bench-"))
        store, bucket = Store(Path(folder), args.tokens), None
        for setting in (setting for setting in RUN_ORDER if setting in args.settings):
            if setting in REMOTE_SETTINGS and bucket is None:
                bucket = stack.enter_context(KeptBucket(store.folder))
                result["hardware"]["S3 server"] = bucket.kind
            bench = Bench(store, setting, bucket)
            entries = bench.prepare(
                names, trial_s=args.trial, retune=args.retune, borrow=args.borrow
            )
            if args.prepare_only:
                continue
            bench.run(entries, rounds=args.rounds, cap_s=args.cap, resume=not args.no_resume)
            kept = result["settings"].setdefault(setting, {})
            for name, entry in entries.items():
                if name in kept and name not in args.contenders:
                    continue  # streamtok ran only for the ratios.
                if args.no_resume and "resume" in kept.get(name, {}):
                    entry["resume"] = kept[name]["resume"]
                kept[name] = entry
            result["targets"] = report.targets(result["settings"])
            args.output.parent.mkdir(parents=True, exist_ok=True)
            args.output.write_text(json.dumps(result, indent=1) + "\n")


def _same_machine(result: dict[str, Any]) -> bool:
    return machine.hardware().items() <= result["hardware"].items()


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=list(CONTENDERS),
        help="streamtok always runs, as ratios are taken within a round",
    )
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    add("--tokens", type=int, default=10**9, help="all layouts take 16 bytes of disk a token")
    add("--rounds", type=int, default=3)
    add("--cap", type=float, default=30, help="seconds a run may go on after start-up")
    add("--trial", type=float, default=4, help="the cap while choosing a loader's set-up")
    add("--retune", action="store_true", help="try the set-ups again, adding to earlier trials")
    add("--borrow", action="store_true", help="cold and near may use warm's and far's set-ups")
    add("--no-resume", action="store_true", help="don't time resuming; merging keeps older times")
    add("--data", type=Path, help="keep tokens, conversions, bucket and set-ups in this folder")
    add("--prepare-only", action="store_true", help="fill --data and stop")
    add("--output", type=Path, default=Path("benchmarks/results/compare.json"))
    add("--merge", action="store_true", help="keep the entries of --output that are not run again")
    add("--report-only", action="store_true", help="only redo the tables and charts of --output")
    add(
        "--chart",
        nargs="+",
        type=Path,
        default=[],
        help="files to draw, such as docs/assets/throughput.svg",
    )
    args = parser.parse_args(argv)
    if args.tokens < LEAST_TOKENS or min(args.rounds, args.cap, args.trial) <= 0:
        parser.error(
            f"--tokens is at least {LEAST_TOKENS}; --rounds, --cap and --trial are positive"
        )
    if (args.merge or args.report_only) and not args.output.exists():
        parser.error(f"there is no result at {args.output} yet")
    if args.prepare_only and not args.data:
        parser.error("--prepare-only needs --data")
    return args


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that workers are ended too.
    main()
