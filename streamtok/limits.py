"""The sizes streamtok accepts, and the checks of arguments that are integers or flags."""

import operator
from typing import SupportsIndex

MAX_SHARDS = 1_000_000
MAX_TOKENS = 1 << 50
MAX_SEQ_LEN = 1 << 26
MAX_BATCH_BYTES = 16 << 30
MAX_BATCH_ROWS = 1 << 22
MAX_WORLD_SIZE = 1 << 20
MAX_POSITION = 1 << 60
MAX_MANIFEST_BYTES = 512 << 20
MAX_STATE_BYTES = 16 << 20


def checked_int(name: str, value: SupportsIndex, low: int, high: int = MAX_POSITION) -> int:
    """Return `value` as a plain int, if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < low:
        raise ValueError(f"{name} must be at least {low:,}, not {number:,}.")
    if number > high:
        raise ValueError(f"{name} is {number:,}, above the limit of {high:,}.")
    return number


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
