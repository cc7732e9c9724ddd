"""The words by which file names tell training data from held-out data."""

import re
from functools import lru_cache

SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "validate"),
    "test": ("test", "testing"),
    "eval": ("eval", "evals", "evaluation", "evaluate"),
    "dev": ("dev", "devtest"),
    "holdout": ("holdout", "heldout", "hold_out", "held_out", "hold-out", "held-out"),
}
SPLIT_OF = {word: split for split, words in SPELLINGS.items() for word in words}
_WORDS = tuple(SPLIT_OF)


def splits_in(name: str) -> frozenset[str]:
    """
    >>> [sorted(splits_in(name)) for name in ("web_valid0.bin", "myTestset.bin", "latest.bin")]
    [['val'], ['test'], []]
    """
    return frozenset(SPLIT_OF[word.lower()] for word in _any_of(_WORDS).findall(name))


def has_word(name: str, words: tuple[str, ...]) -> bool:
    return bool(_any_of(words).search(name))


@lru_cache(maxsize=32)
def _any_of(words: tuple[str, ...]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, words))
    edge = "[A-Za-z0-9]" if words[0][-1].isdigit() else "[A-Za-z]"
    start = "(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z][a-z]))"
    return re.compile(rf"{start}((?ai:{alternatives}))(?i:set|data|split)?(?!{edge})")
