"""Signs in a sample that a file with no header does not hold tokens of the given type.

The test of width rests on one fact: the high half of an id is far smaller than its low half, and
neighbouring ids are alike.
"""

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
    if sample.itemsize > 1 and _are_floats(sample.view("<u2")):
        raise DataError(
            f"{url} holds what look like floating-point numbers, such as a model's weights, and "
            f"not tokens. Choose the shards with a pattern or a list, {_OVERRIDE}"
        )
    if num_tokens % 2 == 0 and _are_halves(sample):
        how, bits = "wider", 16 * sample.itemsize
    elif options.vocab_size is None and _are_pairs(sample):  # A vocabulary is the better test.
        how, bits = "narrower", 4 * sample.itemsize
    else:
        return
    raise DataError(
        f"{url}, read as {sample.dtype}, holds ids such as {sample[:8].tolist()}, as happens when "
        f'the real tokens are {how}. Pass the dtype it was written with, probably "uint{bits}", '
        + _OVERRIDE
    )


def _are_halves(sample: NDArray[Any]) -> bool:
    """Whether every other token looks like the high half of a wider one."""
    if len(sample) < 32 or sample.itemsize == 8:
        return False
    lows, highs = sample[0::2], sample[1::2]
    # Vocabularies stay below 32 * 65,536, and common ids below 4 * 65,536. In a list of numbers
    # every second token is small too, but it is a comma or a line end.
    if highs.max() >= (32 if sample.itemsize == 2 else 1) or highs.min() >= 4:
        return False
    is_varied = len(np.unique(lows)) >= 3 * len(np.unique(highs))
    return is_varied and bool((lows > highs.max()).mean() > 0.25)


def _are_pairs(sample: NDArray[Any]) -> bool:
    """Whether the two halves of each id look alike."""
    if sample.itemsize == 1 or len(sample) < (128 if sample.itemsize == 2 else 8):
        return False
    halves = sample.view(f"<u{sample.itemsize // 2}")
    lows, highs = halves[0::2], halves[1::2]
    # Both bytes of a real id take most values, so only small ones are a sign.
    if (sample.itemsize == 2 and halves.max() >= 128) or lows.max() > 4 * int(highs.max()):
        return False
    # Large ids that count up keep their high half from one to the next.
    return len(np.unique(highs)) >= 3 and bool((np.diff(highs) != 0).mean() > 0.25)


def _are_floats(words: NDArray[np.uint16]) -> bool:
    """Whether the words that would hold signs and exponents have both signs, and a usual size."""
    if 16 * np.count_nonzero(words >= 0x8000) < len(words):  # As in most text.
        return False
    for tops in (words, words[1::2], words[3::4]):
        is_usual = (tops & 0x7FFF) - np.uint16(0x0800) < 0x4800
        plus, minus = tops[tops < 0x8000], tops[tops >= 0x8000] & 0x7FFF
        has_both_signs = len(tops) >= 64 and 4 * min(len(plus), len(minus)) > len(tops)
        if has_both_signs and is_usual.mean() >= 0.95 and len(np.unique(tops)) > 24:
            return bool(abs(np.median(plus) - np.median(minus)) < 0x400)
    return False
