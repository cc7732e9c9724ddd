"""Files that are numbered in turn: a hole among them, or an empty one, is a shard that was lost."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import NamedTuple

from streamtok.errors import DataError
from streamtok.formats.base import Probe
from streamtok.formats.shard import Shard
from streamtok.formats.splits import splits_in
from streamtok.storage import File, Match

_DIGITS = re.compile("[0-9]+")
_TOTAL = re.compile("[-_]of[-_]([0-9]+)")
_YEAR = re.compile("(?<![0-9])(19[0-9]{2}|20[0-3][0-9])(?![0-9])")
_DATE = re.compile(r"(19\d\d|20[0-3]\d)(\d\d){0,5}|[1-3]\d(0[1-9]|1[0-2])([0-3]\d)?")
_SPARK = re.compile(r"part-\d+-.*[-.]c\d{3}\.")  # It writes no file for an empty partition.
_LIST = "or pass a list of the files if these are all that you want"


class _Number(NamedTuple):
    """One run of digits in a file's path."""

    file: File
    start: int
    stop: int

    @property
    def text(self) -> str:
        return self.file.path[self.start : self.stop]

    def path_with(self, number: int, width: int) -> str:
        return f"{self.file.path[: self.start]}{number:0{width}}{self.file.path[self.stop :]}"


async def refuse_lost_shards(match: Match, shards: dict[File, Shard], probe: Probe) -> None:
    """Check the shards of a folder or pattern that no index lists."""
    files = [file for file in shards if not _SPARK.match(file.name)]
    for count in _counts(match.root, files):
        empty = [
            n.file for n in count.values() if not n.file.size and shards[n.file].dtype_is_given
        ]
        if 0 < len(empty) < len(count):  # If all are empty, they are markers.
            raise DataError(
                f"{empty[0].url} is empty, unlike the shards numbered next to it, so its copy or "
                f"write may have failed. Restore it, {_LIST}."
            )
        first = count[min(count)]
        width = min(len(own.text) for own in count.values())
        elsewhere = None
        for number in _missing(count):
            path = first.path_with(number, width)
            if match.kind == "glob" and not _is_asked_for(path, match.path):
                continue
            if elsewhere is None:
                elsewhere = await _of_other_splits(count, probe)
            if number not in elsewhere:
                raise DataError(
                    f"{match.store.url(path)} is missing from the numbered shards of {match.url}. "
                    f"Restore it, {_LIST}."
                )


def _counts(root: str, files: Iterable[File]) -> Iterator[dict[int, _Number]]:
    """Yield the numbers that stand in one place of similar paths, if they mostly go up by one."""
    places: defaultdict[tuple[str, str], dict[int, _Number]] = defaultdict(dict)
    for file in files:
        path = file.path
        for digits in _DIGITS.finditer(path, len(root)):
            start, stop = digits.span()
            place = places[path[:start], _DIGITS.sub("0", path[stop:])]
            place.setdefault(int(digits[0]), _Number(file, start, stop))
    for count in places.values():
        steps = [later - earlier for earlier, later in pairwise(sorted(count))]
        ones, num_missing = steps.count(1), sum(steps) - len(steps)
        is_steady = 4 * ones > 3 * len(steps) or (
            2 * ones >= len(steps) and num_missing < len(count)
        )
        if _total(count) or (steps and is_steady and not _are_dates(root, count)):
            yield count


def _total(count: dict[int, _Number]) -> int:
    """Return how many there should be by a name such as train-00001-of-00004, or else 0."""
    own = next(iter(count.values()))
    total = _TOTAL.match(own.file.path, own.stop)
    return int(total[1]) if total and max(count) <= int(total[1]) else 0


def _are_dates(root: str, count: dict[int, _Number]) -> bool:
    if all(_DATE.fullmatch(own.text) for own in count.values()):
        return True
    own = count[max(count)]
    is_day_week_or_month = min(count) >= 1 and max(count) <= 53 and len(own.text) <= 2
    return is_day_week_or_month and bool(_YEAR.search(own.file.path, root.rfind("/")))


def _missing(count: dict[int, _Number]) -> Iterator[int]:
    edges = sorted(count)
    if total := _total(count):
        first = 1 if total in count else 0
        edges = [first - 1, *edges, first + total]
    for earlier, later in pairwise(edges):
        yield from range(earlier + 1, min(later, earlier + 1000))


def _is_asked_for(path: str, pattern: str) -> bool:
    pattern = pattern.replace("**/", "*").rstrip("/")
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")


async def _of_other_splits(count: dict[int, _Number], probe: Probe) -> set[int]:
    """Return the numbers that went to other splits, where one count runs through them all."""
    own = next(iter(count.values()))
    file, splits = own.file, splits_in(own.file.name)
    nth = len(_DIGITS.findall(file.path, len(file.folder), own.start))
    names = await probe.listing.folder(file.store, file.folder) or ()
    others = (_DIGITS.findall(name) for name in names if splits_in(name) != splits)
    numbers = {int(digits[nth]) for digits in others if nth < len(digits)}
    return numbers if numbers.isdisjoint(count) else set()
