"""Signs in a sample that a file with no header does not hold tokens of the given type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError
from streamtok.formats.options import OpenOptions

_OVERRIDE = "or check_dtype=False if the data really looks like this."


def check_sample(url: str, sample: NDArray[Any], num_tokens: int, options: OpenOptions) -> None:
    """Check some tokens from an even offset in a file of `num_tokens`."""
    if not options.check_dtype:
        return
    sample = np.ascontiguousarray(sample)
    name, bits = sample.dtype, 8 * sample.itemsize
    if sample.itemsize > 1 and _are_floats(sample.view("<u2")):
        raise DataError(
            f"{url} holds what look like floating-point numbers, such as a model's weights, and "
            f"not tokens. Choose the shards with a pattern or a list, {_OVERRIDE}"
        )
    if num_tokens % 2 == 0 and _are_halves(sample):
        raise DataError(
            f"{url} was opened as {name}, but every second token is at most {sample[1::2].max()} "
            f"(it starts {sample[:8].tolist()}), as happens when the real tokens are wider. Pass "
            f'the dtype it was written with, probably "uint{2 * bits}" or "int{2 * bits}", '
            + _OVERRIDE
        )
    # A known vocabulary is the better test of large ids.
    if options.vocab_size is None and _are_pairs(sample):
        raise DataError(
            f"{url}, read as {name}, holds ids such as {sample.max():,} that are two smaller ones "
            "side by side, as happens when the real tokens are narrower. Pass the dtype it was "
            f'written with, probably "uint{bits // 2}", {_OVERRIDE}'
        )


def _are_halves(sample: NDArray[Any]) -> bool:
    """Whether every other token looks like the high half of a wider one."""
    # Vocabularies stay below 32 * 65,536, so the high half of a 4-byte token is below 32.
    ceiling = 32 if sample.itemsize == 2 else 1
    if len(sample) < 32 or sample.itemsize == 8 or sample.item(1) >= ceiling:
        return False
    lows, highs = sample[0::2], sample[1::2]
    # Common ids are below 4 * 65,536. In a list of numbers every second token is small too, but
    # it is a comma or a line end.
    if highs.max() >= ceiling or highs.min() >= 4:
        return False
    is_dense = not highs.any() and 2 * np.count_nonzero(lows) > len(lows)
    varied = len(np.unique(lows)) >= (3 if is_dense else max(8, 4 * len(np.unique(highs))))
    return bool(varied and lows.max() > highs.max())


def _are_pairs(sample: NDArray[Any]) -> bool:
    """Whether the two halves of each id look alike. In real ids the high one is far smaller."""
    if len(sample) < 8 or sample.itemsize == 1:
        return False
    halves = sample.view(f"<u{sample.itemsize // 2}")
    lows, highs = halves[0::2], halves[1::2]
    top = int(highs.max())
    if top < 2 or int(lows.max()) > 4 * top or 3 * np.count_nonzero(highs) < np.count_nonzero(lows):
        return False
    if sample.itemsize == 2:
        # Both bytes of a real id take most values, so only small ones are a sign.
        if halves.max() >= 128 or len(np.unique(lows)) < 4 or len(np.unique(sample)) < 16:
            return False
        return len(sample) >= 128 and bool(np.isin(highs, lows).mean() > 0.9) and _varies(highs)
    return _varies(highs)


def _varies(highs: NDArray[Any]) -> bool:
    """Large ids that count up keep their high half from one to the next."""
    highs = highs[highs != 0]
    changes = int(np.count_nonzero(highs[1:] != highs[:-1]))
    return len(np.unique(highs)) >= 3 and 3 * changes > len(highs)


def _are_floats(words: NDArray[np.uint16]) -> bool:
    """Whether the words that would hold signs and exponents have both signs, and a usual size."""
    if 16 * np.count_nonzero(words >= 0x8000) < len(words):  # As in most text.
        return False
    for width in (1, 2, 4):
        tops = words[width - 1 :: width]
        if len(tops) < 64:
            break
        is_usual = (tops & 0x7FFF) - np.uint16(0x0800) < 0x4800
        if np.count_nonzero(is_usual) < 0.95 * len(tops):
            continue
        plus, minus = tops[tops < 0x8000], tops[tops >= 0x8000] & 0x7FFF
        if 4 * min(len(plus), len(minus)) > len(tops) and len(np.unique(tops)) > 24:
            return bool(abs(np.median(plus) - np.median(minus)) < 0x400)
    return False
