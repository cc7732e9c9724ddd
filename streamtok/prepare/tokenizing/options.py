"""The options of `st.tokenize`, checked before any work is done."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import DTypeLike

from streamtok.limits import MAX_SHARDS, MAX_TOKENS, checked_int

_CHOICES = {
    "format": (None, "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"),
    "special_tokens": ("text", "parse"),
    "train_on": ("assistant", "last", "all"),
}

PARTS = {
    "system": "a system prompt",
    "content": "words in a message",
    "reasoning": "reasoning",
    "tool_calls": "a tool call or its arguments",
    "tool_results": "a tool's result",
    "tools": "a tool",
    "images": "a picture",
    "attachments": "a sound, video or file",
}
"""What `ignore` may name, and what an error calls each."""


@dataclass(frozen=True, kw_only=True)
class Options:
    field: tuple[str, ...]
    keep: tuple[str, ...]
    per_line: bool
    format: str | None
    encoding: str
    skip_bad: bool
    special_tokens: str
    train_on: str
    chat_template: str | None
    ignore: tuple[str, ...]
    eos_id: int | None
    no_eos: bool
    bos_id: int | None
    no_bos: bool
    dtype: DTypeLike | None
    val_fraction: float
    name: str
    val_name: str
    splits: dict[str, tuple[str, ...]] | None
    one_split: bool
    check_files: bool
    shard_tokens: int
    overwrite: bool
    reference: bool
    ray: bool | str
    part: tuple[int, int] | None

    @property
    def is_shared(self) -> bool:
        """Whether other ranks may be making the same call."""
        return os.environ.get("WORLD_SIZE", "1") not in ("", "1") and not self.part

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                allowed = ", ".join(filter(None, choices))
                raise ValueError(f"{name} must be one of {allowed}, not {value!r}.")
        if unknown := sorted({*self.ignore} - PARTS.keys()):
            raise ValueError(f"ignore must be among {', '.join(PARTS)}, not {unknown[0]!r}.")
        if not 0 <= self.val_fraction < 1:
            raise ValueError(f"val_fraction must be from 0 to below 1, not {self.val_fraction}.")
        if self.val_fraction and self.name == self.val_name:
            raise ValueError("name= and val_name= must differ.")
        for edge in ("eos", "bos"):
            if (id := getattr(self, f"{edge}_id")) is not None:
                checked_int(f"{edge}_id", id, 0, (1 << 63) - 1)
                if getattr(self, f"no_{edge}"):
                    raise ValueError(f"Pass {edge}_id= or no_{edge}=True, not both.")
        if self.splits and self.one_split:
            raise ValueError("Pass splits= or one_split=True, not both.")
        if self.ray and self.part:
            raise ValueError("Pass ray= or part=, not both.")
        checked_int("shard_tokens", self.shard_tokens, 1, MAX_TOKENS)
        try:
            "a".encode(self.encoding)
        except LookupError as error:
            raise ValueError(f"encoding must be such as cp1252 or utf-16: {error}.") from None


def names_in(option: str, given: str | Sequence[str], *, commas: bool) -> tuple[str, ...]:
    """
    >>> names_in("keep", ["id, score", "url"], commas=True)
    ('id', 'score', 'url')
    """
    names = [given] if isinstance(given, str) else [*given]
    if commas:
        names = [name.strip() for each in names for name in each.split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise ValueError(f"{option} must name each field once, not {given!r}.")
    return tuple(names)


def part_of(given: str | tuple[int, int] | None) -> tuple[int, int] | None:
    if given is None:
        return None
    text = given if isinstance(given, str) else "/".join(map(str, given))
    numbers = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not numbers or not int(numbers[1]) < int(numbers[2]) <= MAX_SHARDS:
        raise ValueError(f"part must be I/N, with I from 0 to N - 1, such as 0/8, not {text!r}.")
    return int(numbers[1]), int(numbers[2])


def template_text(given: str | os.PathLike[str] | None) -> str | None:
    if given is None or (isinstance(given, str) and ("{{" in given or "{%" in given)):
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"chat_template must be Jinja, or a file of it: {error}.") from None
