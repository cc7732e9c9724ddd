"""Host batches whose values say where they came from, and what they should expand to."""

import numpy as np

from streamtok.batch import CompactBatch


def counting_batch(step, *, rows=4, seq_len=8, dtype="uint16"):
    size = rows * (seq_len + 1)
    tokens = (np.arange(size) + step * size).astype(dtype)
    return CompactBatch({"tokens": tokens.reshape(rows, seq_len + 1)})


def batch_with_every_key():
    columns = np.arange(32).reshape(4, 8)
    return CompactBatch(
        {
            "tokens": (65_500 + np.arange(36).reshape(4, 9)).astype(np.uint16),
            "loss_mask": columns % 3 == 0,
            "segment_ids": (columns // 5).astype(np.uint8),
            "position_ids": (columns % 5).astype(np.uint16),
            "source": np.arange(4, dtype=np.uint8),
        }
    )


def expected(batch):
    values = {key: array.tolist() for key, array in batch.compact.items()}
    tokens = values.pop("tokens")
    return {"inputs": [row[:-1] for row in tokens], "targets": [row[1:] for row in tokens]} | values


def as_lists(batch):
    return {key: array.tolist() for key, array in batch.items()}


def deliver(output, batch):
    return output.hand_over(output.prepare(batch))


_GRID = np.arange(12, dtype=np.int32).reshape(3, 4)
AWKWARD_ARRAYS = {
    "read-only": np.frombuffer(_GRID.tobytes(), np.int32),
    "strided": _GRID[:, 1:],
    "transposed": _GRID.T,
    "reversed single row": _GRID[:1][::-1],
    "broadcast": np.broadcast_to(_GRID[0], (2, 4)),
    "big-endian": _GRID.astype(">i4"),
    "no axes": np.array(7, np.int32),
    "empty": _GRID[:0],
    "half": _GRID.astype(np.float16),
}
NOT_NUMERIC_ARRAYS = [3, 2.5, "text", None, np.array(["a", "bc"]), np.array([{}], object)]
