"""What a recipe may say, and the arithmetic that needs no data."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from streamtok.corpus import open_corpus
from streamtok.errors import StreamtokError, printable
from streamtok.order import Lanes, Shuffle
from streamtok.rows import Rows, documents, packed, pairs, windows
from streamtok.subsets.conditions import Comparison

MAKERS: dict[str, Callable[..., Rows]] = {
    "windows": windows,
    "masked_windows": partial(windows, document_masks=True),
    "packed": packed,
    "documents": documents,
    "pairs": pairs,
}
_CONVERTED = {int: int, int | None: int, bool: bool, float: float}
"""A file's words become these types. Any other is left to the function that takes it."""
_COUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbgt]?)", re.IGNORECASE)
_EXPONENTS = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}


def count_of(text: object) -> int:
    """Read a whole number as people write token counts.

    >>> count_of("1.5T"), count_of("2e3"), count_of("1_000")
    (1500000000000, 2000, 1000)
    """
    found = _COUNT.fullmatch(str(text))
    count = Fraction(found[1]) * 10 ** _EXPONENTS[found[2].upper()] if found else None
    # In much of the world, 300.000 is three hundred thousand.
    if count is None or count.denominator > 1 or re.fullmatch(r"\d+\.000", str(text)):
        raise ValueError(f"must be a whole number such as 300B, 1e9 or 300_000, not {text!r:.60}")
    return int(count)


Count = Annotated[int, BeforeValidator(count_of)]
Size = Annotated[Count, Field(gt=0)]
Sizes = Annotated[
    dict[Count, Size], BeforeValidator(lambda size: size if isinstance(size, dict) else {0: size})
]
Weights = dict[str, Annotated[Fraction, BeforeValidator(str), Field(ge=0)]]
Paths = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda path: path if isinstance(path, list) else [path]),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    def given(self, *without: str) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude=set(without))


def _keywords_of(*functions: Callable[..., Any]) -> Any:
    """Make a section whose keys are the functions' keywords. They keep their own defaults."""
    fields: dict[str, Any] = {
        name: (_CONVERTED.get(parameter.annotation, Any), None)
        for function in functions
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    return create_model("Keywords", __base__=Section, **fields)


class RowOptions(_keywords_of(*MAKERS.values())):  # type: ignore[misc]
    pass


class Source(_keywords_of(open_corpus)):  # type: ignore[misc]
    path: Paths
    val: Annotated[Paths | None, BeforeValidator(lambda path: [] if path is False else path)] = None
    where: list[tuple[str, Comparison, Any]] = Field(default_factory=list)
    mute: list[Count] = Field(default_factory=list)
    storage_options: dict[str, Any] | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.given("path", "val", "where", "mute")


class Phase(Section):
    tokens: Size
    weights: Weights | None = None


class Recipe(Section):
    seq_len: Size
    rows: Literal["windows", "masked_windows", "packed", "documents", "pairs"] | None = None
    row_options: RowOptions = Field(default_factory=RowOptions)
    seed: Annotated[int, BeforeValidator(str)] = 0
    shuffle: Literal[True, False, "exact"] = True
    global_batch_size: Sizes | None = None
    max_passes: Annotated[float, Field(gt=0)] | None = None
    sources: Annotated[dict[str, Source], Field(min_length=1)]
    groups: dict[str, Weights] = {}
    phases: Annotated[list[Phase], Field(min_length=1)]
    skip: list[tuple[Count, Count]] = []
    after: Annotated[str, Field(min_length=1)] | None = None

    _file: Path | None = None
    _earlier: "Recipe | None" = None

    @property
    def edges(self) -> list[int]:
        """The position at which each phase starts, and that at which the last ends."""
        return [0, *accumulate(phase.tokens // self.seq_len for phase in self.phases)]

    @property
    def num_rows(self) -> int:
        return self.edges[-1]

    @property
    def skipped_steps(self) -> list[range]:
        return [range(start, stop) for start, stop in self.skip]

    @property
    def shuffling(self) -> Shuffle:
        return Lanes() if self.shuffle is True else self.shuffle

    def settings_with(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords of `Pipeline`. `after` works from the file alone, so that decides."""
        decided: dict[str, Any] = {"seed": self.seed, "shuffle": self.shuffle}
        decided |= {"repeat": False, "last_batch": "drop"}
        if sizes := self.global_batch_size:
            decided["global_batch_size"] = sizes[0] if sizes.keys() == {0} else sizes
        for key, value in decided.items():
            with self.at(key):
                if options.get(key) not in (None, value):
                    raise ValueError(f"The recipe makes it {value}, so leave out {key}=.")
        return options | decided | {"shuffle": self.shuffling}

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Put the file and the key in front of what goes wrong, if there is a file."""
        try:
            yield
        except (StreamtokError, ValueError, TypeError) as error:
            if self._file:
                error.args = (printable(f"{self._file}: {key}: {error}"),)
            raise
