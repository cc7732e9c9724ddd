"""Turns a worker's readings into the figures of one run."""

from typing import Any

from benchmarks.compare.job import BATCH_TOKENS


def figures(readings: dict[str, Any], epoch_batches: int) -> dict[str, Any]:
    """Speed and CPU time are for a whole epoch, start-up included.

    A run that met the time cap would be charged its start-up over too few tokens. So the rest of
    its epoch is projected, at the better of its pace since start-up and in its second half.
    """
    batches, elapsed_s, cpu_s = readings["last"]
    delivered = batches
    if not readings["finished"]:
        marks = [readings["started"]]
        if batches - readings["halfway"][0] >= 256:  # Fewer may only have been waiting in a queue.
            marks.append(readings["halfway"])
        paces = [
            ((elapsed_s - since_s) / (batches - count), (cpu_s - cpu_before_s) / (batches - count))
            for count, since_s, cpu_before_s in marks
        ]
        elapsed_s += (epoch_batches - batches) * min(pace[0] for pace in paces)
        cpu_s += (epoch_batches - batches) * min(pace[1] for pace in paces)
        batches = epoch_batches
    return {
        "tokens_per_s": batches * BATCH_TOKENS / elapsed_s,
        "cpu_s_per_billion": cpu_s * 1e9 / (batches * BATCH_TOKENS),
        "first_batch_s": readings["first"][1],
        "memory_bytes": max(0, readings["peak_bytes"] - readings["torch_bytes"]),
        "cache_bytes": readings["cache_bytes"],
        "projected": not readings["finished"],
        "tokens_delivered": delivered * BATCH_TOKENS,
        "seconds_measured": readings["last"][1],
    }
