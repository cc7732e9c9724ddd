"""OLMo and Dolma: tokens in `X.npy`, mostly with no header, and optional `X.csv.gz` and mask."""

import csv
import gzip
import io
import re
import zlib
from array import array
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import for_each, in_thread
from streamtok.errors import DataError
from streamtok.formats.base import Claim, Probe, contiguous, damaged, orphaned
from streamtok.formats.raw import open_of_width, open_raw
from streamtok.formats.readers import npy
from streamtok.formats.shard import BYTE, Array, AtLeast, Shard
from streamtok.formats.support.indexes import table
from streamtok.storage import File, Session, with_session
from streamtok.storage.kept import forget

_MASK = re.compile(r"labels?_mask.*\.npy$")
_MASK_NAMES = [
    ("input_ids", "label_mask"),
    ("input_ids", "labels_mask"),
    ("token_ids", "labels_mask"),
    ("token_ids", "label_mask"),
    ("token_ids_part", "labels_mask"),
    # A tokenizer's other arrays are not read, but must not be overlooked.
    *(("input_ids", name) for name in ("labels", "loss_mask", "attention_mask")),
]
EAGER_BYTES = 256 << 10
"""How much of the sidecars, smallest first, is read on opening."""
_CHECKED_VALUES = 4096
_EMPTY_GZIP_BYTES = 512  # A gzip file of nothing still holds its own name.


async def claim(files: list[File], probe: Probe) -> Claim:
    """Take the `.npy` files that have a sidecar. The others are plain `.npy` or raw files."""
    arrays = [file for file in files if file.name.endswith(".npy") and not _MASK.search(file.name)]
    found = dict(zip(arrays, await for_each(partial(_sidecars, probe), arrays), strict=True))
    sidecars = [part for index, masks in found.values() for part in (index, *masks) if part]
    claimed: Claim = {part: [] for part in sidecars}
    indexes = {file: CsvIndex(index) for file, (index, _) in found.items() if index}
    indexed = {file.folder for file in indexes}
    for file in files:
        is_table = file.name.endswith(".csv.gz")
        if (is_table or _MASK.search(file.name)) and file not in claimed:
            if not is_table or file.folder in indexed or file in probe.named:
                raise orphaned(file)
            claimed[file] = []
    widths = await _learn_widths(indexes, probe)

    async def take(file: File) -> None:
        shard = await _open(file, indexes.get(file), widths.get(file.folder, set()), probe)
        if (masks := found[file][1]) and probe.options.mask is not False:
            shard = replace(shard, mask=await _open_mask(masks[0], shard, probe))
        claimed[file] = [shard]

    await for_each(take, [file for file in arrays if any(found[file]) and file not in claimed])
    return claimed


@dataclass(eq=False)
class CsvIndex:
    """A gzip file can only be read whole, so opening reads just enough of them to learn the dtype.

    The others are read, and checked, when documents are asked for.
    """

    file: File
    num_tokens: int | None = None
    """Set by whichever is looked at first, this file or its `.npy`. The other must agree."""
    count: int | None = None

    @property
    def num_documents(self) -> int:
        return len(with_session(self.load)) if self.count is None else self.count

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        return (await table(session, self, self.load))[first:stop].copy()

    async def load(self, session: Session) -> NDArray[np.int64]:
        data = await session.read(self.file, 0, self.file.size)
        try:
            ends = await in_thread(partial(_parse_csv, data))
        except (OSError, EOFError, zlib.error, csv.Error, ValueError, OverflowError) as error:
            forget(self.file, 0, self.file.size)
            raise damaged(self.file, f"it is no gzip CSV of starts and ends ({error})") from error
        self.agree(int(ends[-1:].sum()))
        self.count = len(ends)
        return ends

    def agree(self, num_tokens: int) -> None:
        if self.num_tokens not in (None, num_tokens):
            counts = f"{self.num_tokens:,} and {num_tokens:,}"
            raise damaged(self.file, f"it and its .npy differ in their tokens: {counts}")
        self.num_tokens = num_tokens


def _parse_csv(data: bytearray) -> NDArray[np.int64]:
    ends, last = array("q"), 0
    with gzip.open(io.BytesIO(data), "rt", encoding="latin-1", newline="") as text:
        for start, end, *_ in filter(None, csv.reader(text)):
            if int(start) != last or (last := int(end)) < int(start):
                raise ValueError(f"row {len(ends) + 1:,} does not follow the one before")
            ends.append(last)
    return np.array(ends, np.int64)


async def _sidecars(probe: Probe, file: File) -> tuple[File | None, list[File]]:
    """Return a file's index and its masks, best first."""
    names = [file.name.replace(old, new) for old, new in _MASK_NAMES if old in file.name]
    masks = [mask for name in names if (mask := await probe.beside(file, name))]
    return await probe.beside(file, f"{file.name[:-4]}.csv.gz"), masks


async def _learn_widths(indexes: dict[File, CsvIndex], probe: Probe) -> dict[str, set[int]]:
    """Read the indexes that are cheap or needed, and return each folder's bytes per token."""
    chosen, spent, known = [], 0, set()
    for file, index in sorted(indexes.items(), key=lambda pair: pair[1].file.size):
        spent += index.file.size
        is_needed = probe.options.dtype is None and file.folder not in known
        if spent <= EAGER_BYTES or is_needed or index.file.size <= _EMPTY_GZIP_BYTES:
            chosen.append(file)
            if index.file.size > _EMPTY_GZIP_BYTES:
                known.add(file.folder)

    async def learn(file: File) -> None:
        await indexes[file].load(probe.session)
        if num_tokens := indexes[file].num_tokens:
            widths.setdefault(file.folder, set()).add(file.size // num_tokens)

    widths: dict[str, set[int]] = {}
    await for_each(learn, chosen)
    return widths


async def _open(file: File, index: CsvIndex | None, widths: set[int], probe: Probe) -> Shard:
    head, given = await probe.head(file), probe.options.dtype
    is_settled = len(widths) == 1 if given is None else widths <= {given.itemsize}
    if index is not None and index.count is None and not is_settled:
        await index.load(probe.session)
    if with_header := await npy.open_file(file, head, probe):
        shard = with_header
    elif index is None or (index.count is None and given is not None):
        shard = open_raw(file, head, probe)
    elif index.num_tokens == 0 and not any(head):  # Its writer set it aside, and never filled it.
        shard = replace(contiguous("olmo", file, b"", BYTE), num_tokens=0)
    else:
        width = file.size // index.num_tokens if index.num_tokens else min(widths, default=0)
        if width not in (1, 2, 4, 8) or file.size % width:
            raise damaged(file, f"its {file.size:,} bytes are not what {index.file.url} lists")
        shard = open_of_width("olmo", file, head, width, probe.options)
    if index is not None:
        index.agree(shard.num_tokens)
    return replace(shard, documents=index)


async def _open_mask(file: File, shard: Shard, probe: Probe) -> Array:
    mask = contiguous("raw", file, b"", BYTE)
    if file.size != shard.num_tokens:
        mask = await npy.open_file(file, await probe.head(file), probe, kinds="biu") or mask
    if _MASK.search(file.name) and mask.num_tokens == shard.num_tokens:
        values = np.empty(min(mask.num_tokens, _CHECKED_VALUES), np.int64)
        await probe.session.fill(await mask.token_reads(probe.session, 0, values))
        if np.isin(values, (0, 1)).all():
            return mask.tokens if mask.dtype.itemsize == 1 else AtLeast(mask, 1)
    raise DataError(
        f"{file.url} may say which tokens of {shard.url} to train on, but only a label_mask.npy "
        f"is read, with a 0 or 1 for each of the {shard.num_tokens:,} tokens, read as "
        f"{shard.dtype}. Save or copy that, or pass mask=False to train on every token."
    )
