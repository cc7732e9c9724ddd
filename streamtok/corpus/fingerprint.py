"""A cheap fingerprint of a corpus's content, so that a checkpoint knows its data after a move.

Each part says something only where the data is still stored in a like way, and a part that either
side lacks says nothing. States of version 1 have the first four.

| Part | Hashes | Compared |
|---|---|---|
| `num_tokens` | | always |
| `sample` | ids at fixed token offsets | always |
| `layout` | each shard's format, dtype and size | never: data may be cut anew |
| `heads` | some bytes of each shard | under one `layout` |
| `shards`, `order` | those two, sorted and as they come | `order` under one `shards` |
| `tokens`, `mask`, `ends` | the checksums that the shards record | under one `layout` |

A slice and a selection keep those of their whole, and add `slice` or `selection`.
`as_before` has the arguments that read its tables as they were read for states of version 1.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import for_each
from streamtok.space.tokens import TokenSpace
from streamtok.storage import Session

# Checkpoints depend on these two.
_SAMPLES = 32
_SAMPLE_TOKENS = 512
_CHECKSUMMED = {"tokens": "tokens", "mask": "loss mask", "ends": "document boundaries"}


async def take_samples(corpus: TokenSpace, session: Session) -> dict[int, NDArray[Any]]:
    """Return runs of tokens, evenly spread from the first token to the last, by their offset."""
    # Checksums would take two more round trips, and no sample is trained on.
    bare = (replace(s, tokens=s.tokens.unchecked()) if s.checks_reads else s for s in corpus.shards)
    corpus = replace(corpus, shards=tuple(bare))
    length = min(len(corpus), _SAMPLE_TOKENS)
    starts = ((len(corpus) - length) * nth // (_SAMPLES - 1) for nth in range(_SAMPLES))
    samples = {start: np.empty(length, corpus.dtype) for start in starts}
    reads = await for_each(lambda item: corpus.reads(session, "tokens", *item), samples.items())
    await session.fill([read for group in reads for read in group])
    return samples


def fingerprint(corpus: TokenSpace, samples: Iterable[NDArray[Any]]) -> dict[str, Any]:
    layout = [f"{shard.format} {shard.dtype.name} {shard.num_tokens}" for shard in corpus.shards]
    filled = [shard for shard in corpus.shards if shard.num_tokens]
    marks = [f"{shard.num_tokens}:{shard.signature}" for shard in filled]
    as_before = dict(item for shard in filled for item in shard.as_before.items())
    parts: dict[str, Any] = {"as_before": as_before} if as_before else {}
    sampled = b"".join(sample.astype("<i8").tobytes() for sample in samples)
    parts |= {
        "num_tokens": corpus.num_tokens,
        "sample": hashlib.blake2b(sampled, digest_size=8).hexdigest(),
        "layout": _digest(layout),
        "heads": _digest(str(shard.signature) for shard in corpus.shards),
        "shards": _digest(sorted(marks)),
        "order": _digest(marks),
    }
    for part in _CHECKSUMMED:
        if any(part in shard.part_sums for shard in filled):
            parts[part] = _digest(shard.part_sums.get(part, "") for shard in filled)
    return parts


def data_differences(
    saved: dict[str, Any], current: dict[str, Any], *, documents: bool = True
) -> list[str]:
    """Say how the data that a checkpoint was made on differs from the data at hand.

    `documents` says whether the rows depend on where documents end.
    """

    def differs(part: str) -> bool:
        return part in saved and part in current and saved[part] != current[part]

    as_before = dict(current.get("as_before", {}) if "order" not in saved else {})
    if not documents and not differs("num_tokens"):
        as_before.pop("document_index", None)
    if as_before:
        arguments = ", ".join(f"{name}={value}" for name, value in as_before.items())
        return [
            "it was saved by an older streamtok, which ignored this table's masks or document "
            f"boundaries (to read it as that run did, pass open_corpus {arguments})"
        ]
    if differs("num_tokens"):
        was, now = saved["num_tokens"], current["num_tokens"]
        return [f"the corpus had num_tokens={was:,} and now has {now:,}"]
    if differs("sample"):
        return ["the corpus has the same size but other content: its data fingerprint differs"]
    if differs("order") and not differs("shards"):
        return ["shards of the corpus have changed places"]
    if not differs("layout"):
        if differs("heads"):
            return ["a shard of the corpus has other content or has changed places with another"]
        for part, name in _CHECKSUMMED.items():
            if differs(part) and (documents or part != "ends"):
                return [f"a shard of the corpus has another checksum for its {name}"]
    if saved.get("selection") != current.get("selection"):
        return ["the selection of documents differs"]
    if saved.get("slice") != current.get("slice"):
        was, now = (identity.get("slice", "all") for identity in (saved, current))
        return [f"the slice of the corpus was {was} and is now {now}"]
    return []


def _digest(words: Iterable[str]) -> str:
    return hashlib.blake2b(" ".join(words).encode(), digest_size=8).hexdigest()
