"""How long a recipe of 1,000 sources and 15T tokens takes to plan, and one of a tenth of that.

Each source is a sparse file of its own. The clock covers reading the recipe, opening every source,
checking the passes, and the plan, in a process that has imported streamtok and nothing more.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import streamtok as st

SOURCE_TOKENS = 15 * 10**9
SOURCES_IN_GROUP, PHASES, WORLD_SIZE = 10, 5, 256


def write_recipe(folder: Path, num_sources: int) -> Path:
    lines = ["seq_len: 4096", "global_batch_size: 1024", "max_passes: 8", "sources:"]
    for number in range(num_sources):
        with open(folder / f"source_{number}.bin", "wb") as file:
            file.truncate(2 * SOURCE_TOKENS)
        lines.append(f"  s{number}: {{path: source_{number}.bin, dtype: uint16}}")
    firsts = range(0, num_sources, SOURCES_IN_GROUP)
    lines.append("groups:")
    for first in firsts:
        members = range(first, min(first + SOURCES_IN_GROUP, num_sources))
        lines.append(f"  g{first}: {{{', '.join(f's{n}: {1 + n % 3}' for n in members)}}}")
    lines.append("phases:")
    for phase in range(PHASES):
        weights = ", ".join(f"g{first}: {1 + (first + phase) % 7}" for first in firsts)
        tokens = num_sources * SOURCE_TOKENS // PHASES
        lines.append(f"  - {{tokens: {tokens}, weights: {{{weights}}}}}")
    (recipe := folder / "run.yaml").write_text("\n".join(lines))
    return recipe


def time_plan(recipe: Path) -> tuple[float, int]:
    started = time.perf_counter()
    pipeline = st.Pipeline.from_recipe(recipe, 4, rank=0, world_size=WORLD_SIZE, output="numpy")
    tokens = pipeline.plan().tokens
    return time.perf_counter() - started, tokens


def main(sources: int, repeats: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    for count in (max(1, sources // 10), sources):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes,
        ):
            recipes = [write_recipe(Path(folder), count)] * repeats
            seconds, tokens = zip(*processes.map(time_plan, recipes), strict=True)
        print(
            f"{count:5,} sources, {tokens[0] / 1e12:5.2f}T tokens: "
            f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    main(**vars(parser.parse_args()))
