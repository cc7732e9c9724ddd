"""Measure streamtok beside other token loaders, and write the result as JSON and Markdown."""

import argparse
import contextlib
import json
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.compare import bucket, machine, report
from benchmarks.compare.bench import Bench
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.settings import SETTINGS, Setting
from benchmarks.compare.store import Store

LEAST_TOKENS = 1_000_000


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    if args.merge or args.report_only:
        result = json.loads(args.output.read_text())
    else:
        result = {"tokens": args.tokens, "hardware": machine.hardware()}
        result |= {"versions": {}, "caps_s": {}, "settings": {}}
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
    with contextlib.ExitStack() as stack:
        folder = args.data or stack.enter_context(tempfile.TemporaryDirectory(prefix="st-bench-"))
        store = Store(Path(folder), args.tokens)
        for setting in (
            _adjusted(SETTINGS[name], args) for name in SETTINGS if name in args.settings
        ):
            entries = _run(args, store, setting)
            if args.prepare_only:
                continue
            kept = result["settings"].setdefault(setting.name, {})
            if "streamtok" in kept and args.contenders and "streamtok" not in args.contenders:
                del entries["streamtok"]  # It ran only for the ratios.
            kept |= entries
            result["caps_s"][setting.name] = setting.cap_s
            result["versions"] |= machine.versions(list(entries))
            if setting.is_remote:
                result["hardware"]["S3 server"] = bucket.version()
            args.output.parent.mkdir(parents=True, exist_ok=True)
            args.output.write_text(json.dumps(result, indent=1) + "\n")


def _run(args: argparse.Namespace, store: Store, setting: Setting) -> dict[str, Any]:
    if args.contenders:
        asked = {"streamtok", "earlier", *args.contenders}
    else:
        asked = set(filter(setting.invites, CONTENDERS))
    names = [name for name in CONTENDERS if name in asked and (args.earlier or name != "earlier")]
    with contextlib.ExitStack() as stack:
        server = None
        if setting.is_remote:
            server = stack.enter_context(bucket.Bucket(store.folder, delay_s=setting.delay_s))
        bench = Bench(store, setting, server, args.earlier and args.earlier.resolve())
        entries = bench.prepare(names, retune=args.retune)
        if not args.prepare_only:
            bench.run(entries, resume=setting.name == "far" and not args.no_resume)
    return entries


def _adjusted(setting: Setting, args: argparse.Namespace) -> Setting:
    return replace(setting, rounds=args.rounds or setting.rounds, cap_s=args.cap or setting.cap_s)


def _same_machine(result: dict[str, Any]) -> bool:
    return machine.hardware().items() <= result["hardware"].items()


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add(
        "--contenders",
        nargs="+",
        choices=[name for name in CONTENDERS if name != "earlier"],
        help="streamtok always runs, as ratios are taken within a round",
    )
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    add("--tokens", type=int, default=10**9, help="all layouts take 8 bytes of disk a token")
    add("--earlier", type=Path, help="also run the streamtok of this source tree")
    add("--rounds", type=int, help="in place of each setting's own number")
    add("--cap", type=float, help="seconds for which the slower loaders run, likewise")
    add("--retune", action="store_true", help="try the set-ups again, adding to earlier trials")
    add("--no-resume", action="store_true", help="don't time resuming")
    add("--data", type=Path, help="keep tokens, conversions and set-ups in this folder")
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
    if args.tokens < LEAST_TOKENS:
        parser.error(f"--tokens is at least {LEAST_TOKENS}")
    if any(value is not None and value <= 0 for value in (args.rounds, args.cap)):
        parser.error("--rounds and --cap are positive")
    if args.earlier and not (args.earlier / "streamtok/__init__.py").is_file():
        parser.error(f"--earlier names a source tree, and {args.earlier} has no streamtok package")
    if (args.merge or args.report_only) and not args.output.exists():
        parser.error(f"there is no result at {args.output} yet")
    if args.prepare_only and not args.data:
        parser.error("--prepare-only needs --data")
    return args


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that workers are ended too.
    main()
