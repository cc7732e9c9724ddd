"""What `unseen` gives for a state of version 1: the blocks that had not been begun.

Checkpoints of the stages that followed depend on every token of that, and on the fingerprint.
"""

from typing import cast

from streamtok.corpus.corpus import Corpus
from streamtok.mixing.weighted_order import MixtureOrder
from streamtok.order import Order
from streamtok.order.orders import Blocks, SingleOrder
from streamtok.rows import Rows
from streamtok.rows.base import SavedRun, unsliced
from streamtok.rows.windows import Windows
from streamtok.subsets.stitched import Computed, stitched


def applies(rows: Rows, saved: SavedRun) -> bool:
    """Whether version 1 had an answer for this run. Others get today's."""
    are_windows = all(isinstance(unsliced(part.rows)[0], Windows) for part in rows.parts)
    return are_windows and "began" not in saved.rows


def leftovers(rows: Rows, source: int, order: Order, saved: SavedRun) -> tuple[Corpus | None, int]:
    """Return what is left of one source's windows, and how many tokens are lost."""
    name, rows = rows.parts[source].label, rows.parts[source].rows
    if isinstance(order, MixtureOrder):
        progress = order.progress(saved.position)
        served = int(progress.served[source])
        blocks = _unbegun(order, source, progress.reach(source))
    else:
        served = saved.position
        blocks = cast(SingleOrder, order).begun(served, len(rows)) if served < len(rows) else []
    windows, first_row = cast(tuple[Windows, int], unsliced(rows))
    cutting = (windows.seq_len, windows.stride, first_row, len(rows))
    recipe = (name, saved.seed, saved.shuffle, *cutting)
    left: Corpus | None = windows.corpus
    if served or rows is not windows:
        left = _joined(windows, first_row, blocks if served else [Blocks.run(0, len(rows))], recipe)
    unserved_tokens = max(0, len(rows) - served) * min(windows.stride, windows.seq_len + 1)
    return left, max(0, unserved_tokens - len(left or ()))


def _unbegun(order: MixtureOrder, source: int, reach: int) -> list[Blocks]:
    size = int(order.sequences.sizes[source])
    if order.sequences.seed is None:
        return [Blocks.run(min(reach, size), size)]
    places, blocks = order.sequences.blocks_in(source, reach, size)
    return [*blocks, Blocks.run(places.stop, size)] if places.start <= places.stop else []


def _joined(windows: Windows, first_row: int, left: list[Blocks], recipe: object) -> Corpus | None:
    overlap = windows.seq_len + 1 - windows.stride
    offset = first_row * windows.stride + max(0, overlap)
    places = [
        Computed(blocks, windows.stride, offset, length)
        for blocks in left
        if (length := blocks.rows * windows.stride - abs(overlap)) > 0 and blocks.numbers
    ]
    if len(places) == 1 and len(places[0].blocks.numbers) == 1:
        start = int(places[0].around(0, 1)[0][0])
        return windows.corpus[start : start + places[0].length]
    numbers = [(group.blocks.numbers.start, group.blocks.numbers.stop) for group in places]
    # To cut documents at the seams would change which rows are packed from them.
    return stitched(windows.corpus, places, (recipe, numbers), cuts_documents=False)
