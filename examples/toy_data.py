"""Made-up tokens with something to learn: each is 1 to 4 more than the last, a loss of ln 4."""

import numpy as np
from numpy.typing import NDArray

VOCAB_SIZE = 64
PAD_ID, EOS_ID = 0, 1


def walk(num_tokens: int, seed: int = 0) -> NDArray[np.uint16]:
    random = np.random.default_rng(seed)
    steps = random.integers(1, 5, num_tokens).cumsum() + random.integers(VOCAB_SIZE)
    return (2 + steps % (VOCAB_SIZE - 2)).astype(np.uint16)


def documents(count: int) -> list[list[int]]:
    """Return walks of 8 to 40 tokens, each ended by `EOS_ID`."""
    lengths = np.random.default_rng(0).integers(8, 41, count)
    return [[*walk(length, seed).tolist(), EOS_ID] for seed, length in enumerate(lengths)]
