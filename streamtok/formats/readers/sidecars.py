"""Raw tokens that small files beside them describe. Each of those is optional.

datatrove, nanotron   X.ds, with X.ds.index, X.ds.metadata and X.ds.loss
OLMo, Dolma           X.npy, mostly with no header, with X.csv.gz and a mask
"""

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
from streamtok.formats.base import Claim, Probe, check_size, contiguous, damaged
from streamtok.formats.raw import dtype_of_width, open_raw
from streamtok.formats.readers.headers import is_npy, npy_array, open_npy
from streamtok.formats.shard import BYTE, Array, AtLeast, Shard, StoredArray
from streamtok.formats.support.indexes import StoredEnds, read_array, table
from streamtok.storage import File, Session, with_session
from streamtok.storage.kept import forget

_DS_SIDECARS = (".ds.index", ".ds.loss", ".ds.metadata")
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


async def claim_datatrove(files: list[File], probe: Probe) -> Claim:
    shards = [file for file in files if file.name.endswith(".ds")]
    paths = {(file.folder, file.name) for file in shards}
    claimed: Claim = {file: [] for file in files if file.name.endswith(_DS_SIDECARS)}
    for file in claimed:
        name, _, kind = file.name.rpartition(".")
        # The merger writes a total in a .metadata that has no shard.
        if (file.folder, name) not in paths and kind != "metadata":
            raise _orphaned(file)
    opened = await for_each(lambda file: _open_ds(file, probe), shards)
    return claimed | {file: [shard] for file, shard in zip(shards, opened, strict=True)}


async def _open_ds(file: File, probe: Probe) -> Shard:
    index, loss, metadata = [await probe.beside(file, file.name[:-3] + s) for s in _DS_SIDECARS]

    async def read(part: File | None) -> bytes:
        if part is not None and part is index:
            return bytes(await probe.session.read(part, max(0, part.size - 8), part.size))
        return await probe.head(part) if part else b""

    head, text, last_end = await for_each(read, [file, metadata, index])
    width, counts = None, {}
    if metadata is not None:
        width, counts[metadata] = _parse_metadata(metadata, text)
    if index is not None:
        check_size(index, index.size // 8 * 8, "its format")
        counts[index] = int.from_bytes(last_end, "little", signed=True)
    for sidecar, count in counts.items():
        width = width or (4 if count and file.size == 4 * count else 2)
        check_size(file, count * width, sidecar.url)
    if width is None:
        shard = replace(open_raw(file, head, probe), format="datatrove")
    else:
        dtype = dtype_of_width(file, head, width if file.size else 2, probe.options)
        shard = contiguous("datatrove", StoredArray(file, dtype), file.size // width, head)
    if loss is not None and probe.options.mask is not False:
        check_size(loss, shard.num_tokens, file.url)
        shard = replace(shard, mask=StoredArray(loss, BYTE))
    if index is None:
        return shard
    ends = StoredArray(index, np.dtype("<i8"))
    return replace(shard, documents=StoredEnds(index, ends, index.size // 8, shard.num_tokens))


def _parse_metadata(file: File, text: bytes) -> tuple[int | None, int]:
    """Return the bytes per token, if they are given, and the number of tokens."""
    name, count, *_ = [line.strip() for line in text.splitlines()] + [b"", b""]
    _, bar, width = name.rpartition(b"|")
    if not count.isdigit() or (bar and width not in (b"2", b"4")):
        raise damaged(file, "its lines do not give a token size of 2 or 4, and a number of tokens")
    return int(width) if bar else None, int(count)


async def claim_olmo(files: list[File], probe: Probe) -> Claim:
    """Take the `.npy` files that have a sidecar. The others are plain `.npy` or raw files."""
    arrays = [file for file in files if file.name.endswith(".npy") and not _MASK.search(file.name)]
    found = dict(zip(arrays, await for_each(partial(_sidecars, probe), arrays), strict=True))
    claimed: Claim = {
        part: [] for index, masks in found.values() for part in (index, *masks) if part
    }
    indexes = {file: CsvIndex(index) for file, (index, _) in found.items() if index}
    indexed = {file.folder for file in indexes}
    for file in files:
        is_table = file.name.endswith(".csv.gz")
        if (is_table or _MASK.search(file.name)) and file not in claimed:
            if not is_table or file.folder in indexed or file in probe.named:
                raise _orphaned(file)
            claimed[file] = []
    widths = await _learn_widths(indexes, probe)

    async def take(file: File) -> None:
        shard = await _open_olmo(file, indexes.get(file), widths.get(file.folder, set()), probe)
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


async def _open_olmo(file: File, index: CsvIndex | None, widths: set[int], probe: Probe) -> Shard:
    head, given = await probe.head(file), probe.options.dtype
    is_settled = len(widths) == 1 if given is None else widths <= {given.itemsize}
    if index is not None and index.count is None and not is_settled:
        await index.load(probe.session)
    if is_npy(head):
        shard = await open_npy(file, head, probe)
    elif index is None or (index.count is None and given is not None):
        shard = open_raw(file, head, probe)
    elif index.num_tokens == 0 and not any(head):  # Its writer set it aside, and never filled it.
        shard = contiguous("olmo", StoredArray(file, BYTE), 0, b"")
    else:
        width = file.size // index.num_tokens if index.num_tokens else min(widths, default=0)
        if width not in (1, 2, 4, 8) or file.size % width:
            raise damaged(file, f"its {file.size:,} bytes are not what {index.file.url} lists")
        dtype = dtype_of_width(file, head, width, probe.options)
        shard = contiguous("olmo", StoredArray(file, dtype), file.size // width, head)
    if index is not None:
        index.agree(shard.num_tokens)
    return replace(shard, documents=index)


async def _open_mask(file: File, shard: Shard, probe: Probe) -> Array:
    mask, count = StoredArray(file, BYTE), shard.num_tokens
    if file.size != count and is_npy(head := await probe.head(file)):
        mask, _ = await npy_array(file, head, probe, kinds="biu")
    if _MASK.search(file.name) and file.size == mask.offset_bytes + count * mask.dtype.itemsize:
        count = min(count, _CHECKED_VALUES)
        values = await read_array(probe.session, file, mask.dtype, mask.offset_bytes, count)
        if np.isin(values, (0, 1)).all():
            return mask if mask.dtype.itemsize == 1 else AtLeast(mask, 1)
    raise DataError(
        f"{file.url} may say which tokens of {shard.url} to train on, but only a label_mask.npy "
        f"is read, with a 0 or 1 for each of the {shard.num_tokens:,} tokens, read as "
        f"{shard.dtype}. Save or copy that, or pass mask=False to train on every token."
    )


def _orphaned(sidecar: File) -> DataError:
    return DataError(
        f"{sidecar.url} is a sidecar, and the tokens that it belongs to are missing or were not "
        "chosen. Pass the token files, whose sidecars are found beside them."
    )
