"""Work on many runs of a flat array at once.

Python for each run would hold the GIL, and an index for each value would cost more than the values.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.order import Indices

_CHUNK_WIDTHS = (128, 16, 1)


def copy_runs(
    source: NDArray[Any], starts: Indices, out: NDArray[Any], places: Indices, lengths: Indices
) -> None:
    """Copy runs between contiguous arrays of one dtype.

    >>> out = np.zeros(6, int)
    >>> copy_runs(np.arange(10), np.array([7, 1]), out, np.array([0, 4]), np.array([3, 2]))
    >>> out.tolist()
    [7, 8, 9, 0, 1, 2]
    """
    assert source.dtype == out.dtype
    for width in _CHUNK_WIDTHS:
        counts = (lengths >= width) * -(-lengths // width)
        owners = np.repeat(np.arange(len(counts)), counts)
        if len(owners) == 0:
            continue
        numbers = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        # A run's last chunk overlaps the one before, so that nothing outside the run is touched.
        offsets = np.minimum(numbers * width, lengths[owners] - width)
        chunks = runs_from(source, width)[starts[owners] + offsets]
        runs_from(out, width)[places[owners] + offsets] = chunks
        lengths = lengths * (lengths < width)


def runs_from(values: NDArray[Any], width: int) -> NDArray[np.void]:
    """View the `width` values from each offset on as one item, which NumPy moves in one step."""
    item = np.dtype((np.void, width * values.itemsize))
    return np.ndarray(len(values) - width + 1, item, values, strides=(values.itemsize,))


def find_true(flags: NDArray[np.bool_]) -> Indices:
    """`np.flatnonzero`, but several times as fast where few flags are set.

    >>> find_true(np.arange(20) % 9 == 1).tolist()
    [1, 10, 19]
    """
    octets = np.packbits(flags)
    occupied = np.flatnonzero(octets != 0)
    bits = np.flatnonzero(np.unpackbits(octets[occupied]).view(np.bool_))
    return occupied[bits >> 3] * 8 + (bits & 7)
