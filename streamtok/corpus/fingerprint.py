"""A cheap fingerprint of a corpus's content, so that a checkpoint knows its data after a move.

It has two parts. `sample` hashes ids at fixed token offsets, and so survives re-sharding and a
change of dtype or format. `heads` covers every shard, but says something only about two corpora
with the same `layout`.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from streamtok.corpus.space import TokenSpace


def fingerprint(corpus: TokenSpace, samples: Iterable[NDArray[Any]]) -> dict[str, Any]:
    layout = [(shard.format, shard.dtype.name, shard.num_tokens) for shard in corpus.shards]
    return {
        "num_tokens": corpus.num_tokens,
        "sample": _digest(b"".join(sample.astype("<i8").tobytes() for sample in samples)),
        "layout": _digest(" ".join(f"{f} {dtype} {size}" for f, dtype, size in layout).encode()),
        "heads": _digest(" ".join(str(shard.signature) for shard in corpus.shards).encode()),
    }


def data_differences(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Say how the data that a checkpoint was made on differs from the data at hand."""
    if saved["num_tokens"] != current["num_tokens"]:
        return [
            f"the corpus had num_tokens={saved['num_tokens']:,} and now has "
            f"{current['num_tokens']:,}"
        ]
    if saved["sample"] != current["sample"]:
        return ["the corpus has the same size but other content: its data fingerprint differs"]
    if saved["layout"] == current["layout"] and saved["heads"] != current["heads"]:
        return ["a shard of the corpus has other content or has changed places with another"]
    if saved.get("slice") != current.get("slice"):
        was, now = (identity.get("slice", "all") for identity in (saved, current))
        return [f"the slice of the corpus was {was} and is now {now}"]
    return []


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
