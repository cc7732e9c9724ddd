"""A read of a sealed file gives exactly its bytes, and checks exactly the spans that it uses."""

from itertools import combinations_with_replacement

import numpy as np
import pytest

from streamtok.storage.sealed import SPAN_BYTES, Sealed, checksums_of


@pytest.mark.parametrize("size", [3 * SPAN_BYTES, 2 * SPAN_BYTES + 5])
@pytest.mark.parametrize("damaged_part", ["bytes", "checksum"])
def test_only_reads_that_touch_a_damaged_span_fail(tmp_path, size, damaged_part):
    data, path = np.random.default_rng(0).bytes(size), tmp_path / "file"
    path.touch()
    sealed = Sealed(str(path), size, key=7)
    sealed.write(0, checksums_of(data), data)
    places = [0, 1, *(n * SPAN_BYTES + by for n in (1, 2) for by in (-1, 0, 1)), size - 1, size]
    ranges = list(combinations_with_replacement(places, 2))
    for start, stop in ranges:
        assert sealed.read(start, stop).tobytes() == data[start:stop]

    stored = bytearray(path.read_bytes())
    stored[SPAN_BYTES + 9 if damaged_part == "bytes" else size + 4] ^= 1
    path.write_bytes(stored)
    for start, stop in ranges:
        if start < 2 * SPAN_BYTES and stop > SPAN_BYTES:
            with pytest.raises(OSError, match="checksums"):
                sealed.read(start, stop)
        else:
            assert sealed.read(start, stop).tobytes() == data[start:stop]
    outer_spans = data[:SPAN_BYTES] + data[2 * SPAN_BYTES :]
    assert sealed.gather(np.array([0, 2])).tobytes() == outer_spans
    with pytest.raises(OSError, match="checksums"):
        sealed.gather(np.array([1, 2]))
