"""Turns a worker's readings into the figures of one run."""

from typing import Any

from benchmarks.compare.job import BATCH_TOKENS

PAIRED = (
    "tokens_per_s",
    "cpu_s_per_billion",
    "memory_bytes",
    "first_batch_s",
    "resume_s",
    "share_in_next",
)
"""The figures that are compared with streamtok's from the same round."""
_PASSED_ON = (
    "cache_bytes",
    "import_s",
    "share_in_next",
    "fetched_bytes",
    "requests",
    "server_cpu_s",
)


def figures(readings: dict[str, Any], epoch_batches: int) -> dict[str, Any]:
    """Speed and CPU time are for a whole epoch, start-up included.

    A run that met the time cap would be charged its start-up over too few tokens. So the rest of
    its epoch is projected, at the better of its pace since start-up and in its second half.
    """
    batches, elapsed_s, cpu_s = readings["last"]
    delivered = batches
    if not readings["finished"]:
        marks = [readings["started"]]
        # Fewer batches may only have been waiting in a queue.
        if "halfway" in readings and batches - readings["halfway"][0] >= 256:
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
        "projected": not readings["finished"],
        "tokens_delivered": delivered * BATCH_TOKENS,
        "seconds_measured": readings["last"][1],
    } | {key: readings[key] for key in _PASSED_ON if key in readings}
