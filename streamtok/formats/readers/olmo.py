"""OLMo and Dolma: raw tokens named `.npy`, with documents in a `.csv.gz` and masks beside them.

A gzip file can only be read whole. So opening reads just enough of them to learn the dtype, and
the others are read, and checked, when documents are asked for.
"""

import csv
import gzip
import io
import logging
import re
import zlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import in_thread
from streamtok.errors import DataError
from streamtok.formats.base import Claim, Probe, contiguous, damaged, for_each
from streamtok.formats.raw import dtype_of_width, open_raw
from streamtok.formats.readers import npy
from streamtok.formats.shard import ContiguousShard, StoredArray, StoredLabels
from streamtok.formats.support.offsets import table
from streamtok.storage import File, Read, Session, with_session
from streamtok.storage.kept import forget

_log = logging.getLogger("streamtok")

_MASK = re.compile(r"labels?_mask.*\.npy$")
_MASK_NAMES = [
    ("input_ids", "label_mask"),
    ("input_ids", "labels_mask"),
    ("token_ids", "labels_mask"),
    ("token_ids", "label_mask"),
    ("token_ids_part", "labels_mask"),
]
_COLUMN_NAMES = ("labels", "loss_mask", "attention_mask")
"""What a tokenizer's other arrays are called, when each is saved beside its input_ids.npy."""
EAGER_BYTES = 256 << 10
"""How much of the sidecars, smallest first, is read on opening."""
_CHECKED_VALUES = 4096
_EMPTY_GZIP_BYTES = 512  # A gzip file of nothing still holds its own name.


async def claim(files: list[File], probe: Probe) -> Claim:
    """Take the `.npy` files that have a sidecar. The others are plain `.npy` or raw files."""
    arrays = [file for file in files if file.name.endswith(".npy") and not _MASK.search(file.name)]
    found = dict(zip(arrays, await for_each(partial(_sidecars, probe), arrays), strict=True))
    claimed: Claim = {
        sidecar: [] for index, masks in found.values() for sidecar in (index, *masks) if sidecar
    }
    sidecars = {file: found[file] for file in arrays if any(found[file]) and file not in claimed}
    indexes = {file: index for file, (index, _) in sidecars.items() if index}
    indexed = {file.folder for file in indexes}
    for file in files:
        is_table = file.name.endswith(".csv.gz")
        if (is_table or _MASK.search(file.name)) and file not in claimed:
            if not is_table or file.folder in indexed or file in probe.named:
                raise DataError(
                    f"{file.url} is a sidecar, and the .npy of tokens that it belongs to is "
                    "missing or was not chosen. Pass the token files, whose sidecars are found "
                    "beside them."
                )
            claimed[file] = []
    totals = await _read_some(indexes, probe)
    widths: dict[str, set[int]] = {}
    for file, (_, num_tokens) in totals.items():
        if num_tokens:
            widths.setdefault(file.folder, set()).add(file.size // num_tokens)

    async def take(file: File) -> None:
        index, masks = sidecars[file]
        shard = await _open(file, index, totals.get(file), widths.get(file.folder, set()), probe)
        if masks and probe.options.mask is not False:
            mask, *others = [await _open_mask(mask, shard, probe) for mask in masks]
            shard = replace(shard, mask=mask)
            if others:
                shard = _MultiplyMasked(**vars(shard), other_masks=others)
        claimed[file] = [shard]

    await for_each(take, sidecars)
    return claimed


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _MultiplyMasked(ContiguousShard):
    """A token counts only if all the masks say so: labels often copy the padding too."""

    other_masks: list[StoredArray]

    async def mask_reads(
        self, session: Session, start: int, out: NDArray[np.uint8]
    ) -> Sequence[Read]:
        others = np.empty((len(self.other_masks), len(out)), np.uint8)
        reads = [mask.read_into(start, others[n]) for n, mask in enumerate(self.other_masks)]
        await session.fill([*reads, *await super().mask_reads(session, start, out)])
        out[~others.all(axis=0)] = 0
        return []

    async def in_place(self, session: Session, start: int, stop: int) -> None:
        return None


@dataclass(eq=False)
class CsvIndex:
    file: File
    num_tokens: int
    count: int | None = None

    @property
    def num_documents(self) -> int:
        return len(with_session(self._load)) if self.count is None else self.count

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        return (await table(session, self, self._load))[first:stop].copy()

    async def _load(self, session: Session) -> NDArray[np.int64]:
        ends = await _read_ends(self.file, session)
        self.check(int(ends[-1:].sum()))
        self.count = len(ends)
        return ends

    def check(self, last_end: int) -> None:
        if last_end != self.num_tokens:
            raise damaged(
                self.file, f"it covers {last_end:,} tokens, but its .npy holds {self.num_tokens:,}"
            )


async def _sidecars(probe: Probe, file: File) -> tuple[File | None, list[File]]:
    """Return a file's index and its masks."""

    async def found(renamings: Iterable[tuple[str, str]]) -> list[File]:
        names = [file.name.replace(old, new) for old, new in renamings if old in file.name]
        return [mask for name in names if (mask := await probe.beside(file, name))]

    index = await probe.beside(file, f"{file.name[:-4]}.csv.gz")
    # OLMo trains by its own mask alone.
    masks = (await found(_MASK_NAMES))[:1]
    return index, masks or await found(("input_ids", name) for name in _COLUMN_NAMES)


async def _read_some(indexes: dict[File, File], probe: Probe) -> dict[File, tuple[int, int]]:
    """Count the documents and tokens of the files whose sidecars are cheap, or needed."""
    chosen, spent, known = [], 0, set()
    for file, index in sorted(indexes.items(), key=lambda pair: pair[1].size):
        spent += index.size
        is_needed = probe.options.dtype is None and file.folder not in known
        if spent <= EAGER_BYTES or is_needed or index.size <= _EMPTY_GZIP_BYTES:
            chosen.append(file)
            if index.size > _EMPTY_GZIP_BYTES:
                known.add(file.folder)

    totals = await for_each(lambda file: _count(indexes[file], probe.session), chosen)
    return dict(zip(chosen, totals, strict=True))


async def _count(index: File, session: Session) -> tuple[int, int]:
    ends = await _read_ends(index, session)
    return len(ends), int(ends[-1:].sum())


async def _open(
    file: File, index: File | None, total: tuple[int, int] | None, widths: set[int], probe: Probe
) -> ContiguousShard:
    head, options = await probe.head(file), probe.options
    is_settled = len(widths) == 1 if options.dtype is None else widths <= {options.dtype.itemsize}
    if index is not None and total is None and not is_settled:
        total = await _count(index, probe.session)
    if npy.is_npy(head):
        shard = await npy.open_npy(file, head, probe)
    elif index is None or (total is None and options.dtype is not None):
        shard = replace(open_raw(file, head, probe), format="olmo")
    elif total is not None and total[1] == 0:
        if any(head):
            raise damaged(index, f"it lists no tokens, but {file.url} holds some")
        if file.size:
            _log.warning("%s holds no tokens: its writer never filled it.", file.url)
        shard = contiguous("olmo", StoredArray(file, np.dtype(np.uint8)), 0, b"")
    else:
        width = file.size // total[1] if total else min(widths)
        if width not in (1, 2, 4, 8) or file.size % width:
            raise damaged(file, f"its {file.size:,} bytes are not the tokens {index.url} lists")
        dtype = dtype_of_width(file, head, width, options)
        shard = contiguous("olmo", StoredArray(file, dtype), file.size // width, head)
    if index is None:
        return shard
    documents = CsvIndex(index, shard.num_tokens)
    if total is not None:
        documents.check(total[1])
        documents.count = total[0]
    return replace(shard, documents=documents)


async def _open_mask(file: File, shard: ContiguousShard, probe: Probe) -> StoredArray:
    mask = StoredArray(file, np.dtype(np.uint8))
    if file.size != shard.num_tokens and npy.is_npy(head := await probe.head(file)):
        mask, _ = await npy.stored_array(file, head, probe, kinds="biu")
    if file.size != mask.offset_bytes + shard.num_tokens * mask.dtype.itemsize:
        raise DataError(
            f"{file.url} does not hold one value for each of the {shard.num_tokens:,} tokens of "
            f"{shard.url}, read as {shard.dtype}. Copy it again if it is damaged, or pass "
            "mask=False to train on every token."
        )
    count = min(shard.num_tokens, _CHECKED_VALUES)
    values, tokens = np.empty(count, np.int64), np.empty(count, np.int64)
    await probe.session.fill([mask.read_into(0, values), shard.tokens.read_into(0, tokens)])
    is_labels = file.name == shard.tokens.file.name.replace("input_ids", "labels")
    if is_labels and mask.dtype.itemsize > 1 and ((values == tokens) | (values < 0)).all():
        return StoredLabels(file, mask.dtype, mask.offset_bytes)
    if is_labels or not np.isin(values, (0, 1)).all():
        raise DataError(
            f"{file.url} holds values other than 0 and 1, and is not a labels.npy that copies the "
            "tokens, unshifted, with -100 where there is no loss. Save a mask of 0 and 1 as "
            "label_mask.npy, or pass mask=False to train on every token."
        )
    return mask


async def _read_ends(file: File, session: Session) -> NDArray[np.int64]:
    try:
        return await in_thread(partial(_parse, file, await session.read(file, 0, file.size)))
    except DataError:
        forget(file, 0, file.size)
        raise


def _parse(file: File, data: bytearray) -> NDArray[np.int64]:
    ends, last = array("q"), 0
    try:
        with gzip.open(io.BytesIO(data), "rt", encoding="latin-1", newline="") as text:
            for start, end, *_ in filter(None, csv.reader(text)):
                if int(start) != last or (last := int(end)) < int(start):
                    raise damaged(file, f"row {len(ends) + 1:,} does not follow the one before")
                ends.append(last)
    except (OSError, EOFError, zlib.error, csv.Error, ValueError, OverflowError) as error:
        raise damaged(file, f"it is not a gzip CSV of starts and ends ({error})") from error
    return np.array(ends, np.int64)
