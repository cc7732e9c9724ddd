"""Narrow groups whose values say where they came from, and what they should be delivered as."""

import numpy as np

from streamtok.batch import Field, Group


def group_of(**arrays):
    """Make a group of one batch."""
    memory, fields, start = np.zeros(sum(a.nbytes + 8 for a in arrays.values()), np.uint8), {}, 0
    for key, array in arrays.items():
        values = memory[start : start + array.nbytes].view(array.dtype)
        values[:] = array.ravel()
        fields[key] = Field(start, values, [(1, *array.shape)])
        start += -(-array.nbytes // 8) * 8
    return Group(memory, fields, [arrays["tokens"][:, 1:].size], width_varies=False)


def counting_batch(step, *, rows=4, seq_len=8, dtype="uint16"):
    size = rows * (seq_len + 1)
    tokens = (np.arange(size) + step * size).astype(dtype)
    return group_of(tokens=tokens.reshape(rows, seq_len + 1))


def batch_with_every_key():
    columns = np.arange(32).reshape(4, 8)
    return group_of(
        tokens=(65_500 + np.arange(36).reshape(4, 9)).astype(np.uint16),
        loss_mask=columns % 3 == 0,
        segment_ids=(columns // 5).astype(np.uint8),
        position_ids=(columns % 5).astype(np.uint16),
        source=np.arange(4, dtype=np.uint8),
    )


def expected(group):
    values = {key: f.values.reshape(f.stacks[0][1:]).tolist() for key, f in group.fields.items()}
    tokens = values.pop("tokens")
    return {"inputs": [row[:-1] for row in tokens], "targets": [row[1:] for row in tokens]} | values


def as_lists(batch):
    return {key: leaf if isinstance(leaf, int) else leaf.tolist() for key, leaf in batch.items()}


def deliver(output, host):
    (batch,) = output.prepare_group(host) if isinstance(host, Group) else output.prepare_batch(host)
    return batch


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
