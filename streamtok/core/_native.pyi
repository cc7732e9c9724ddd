from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from streamtok.core import Samples, Values

_Numbers: TypeAlias = NDArray[np.int64]

@final
class Block:
    """`count` tokens of `type`: their size in bytes, negative if they are signed.

    `mask` has a byte for each. `starts` lists those that start a document, if an index says so.
    """

    def __new__(
        cls,
        type: int,
        count: int,
        tokens: Values,
        mask: Values | None,
        starts: _Numbers | None,
        samples: Samples | None,
        /,
    ) -> Block: ...

def span_checksums(data: Any, span_bytes: int, plain: bool = False, /) -> bytes:
    """Return the little-endian CRC-32C of each `span_bytes` of a buffer, and of what is left."""

def is_on_local_disk(descriptor: int, /) -> bool: ...
def map_ranges(descriptor: int, path: bytes, ranges: list[tuple[int, int]], /) -> list[Any] | None:
    """Map `(start, stop)` ranges and ask the disk for them, or return None if that can't be.

    Only a `Block` can read them. They are unmapped when the last of a call is dropped.
    """

def assemble(
    blocks: list[Block | None],
    runs: _Numbers,
    edges: _Numbers,
    rules: _Numbers,
    filler_id: int,
    batches: tuple[tuple[Any, ...], ...],
    plain: bool = False,
    /,
) -> tuple[int, int, int, int] | None:
    """Write batches. Return None, or the first `(Problem, run, offset in its block, id)`.

    Args:
        blocks: Those that the batches' runs use must be loaded.
        runs: Rows of `(block, offset, length, rule, continues the span of the run before)`.
        edges: Line `i` is made of runs `edges[i]` to `edges[i + 1]`.
        rules: Rows of `(finds_documents, eos_id, bos_id, pad_id, vocab_size or 0)`.
        filler_id: The token in lines that only fill a batch up.
        batches: Each is `(first line, stop line, lines with the filler, width, inputs, targets,
            loss_mask, segment_ids, position_ids)`. Any output but the first may be None. With no
            targets, inputs has one more column. Lines outside `edges` are left as they are.
        plain: Leaves out the vector instructions, as other processors do.
    """
