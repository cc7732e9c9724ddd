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
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_HASH = rf"(?<![0-9a-z])({_UUID}|(?=\d*[a-f])[0-9a-f]{{8,}})(?![0-9a-z])"
_VARYING = re.compile(f"(?P<hash>{_HASH})|[0-9]+")
_YEAR, _MONTH = r"(?<!\d)(19\d\d|20[0-3]\d)", "(0[1-9]|1[0-2])"
_DATE = re.compile(rf"{_YEAR}(\d\d){{0,5}}|[1-3]\d{_MONTH}([0-3]\d)?|{_MONTH}([0-2]\d|3[01])")
_DATE_BEFORE = re.compile(
    rf"({_YEAR}{_MONTH}?([-_./= ]|(?<!\d)\d\d?|[twmd]|month|week|day|hour"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6})+"
    rf"|(?<!\d)[1-3]\d-{_MONTH}-)$",
    re.IGNORECASE,
)
_DATE_AFTER = re.compile(rf"([-_./]\w{{1,3}}[-_./]|[-./]){_YEAR}(?!\d)")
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
        rest = re.sub(_HASH, "*", self.file.path[self.stop :])
        return f"{self.file.path[: self.start]}{number:0{width}}{rest}"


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
                elsewhere = await _found_elsewhere(count, match, shards, probe)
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
        for digits in _VARYING.finditer(path, len(root)):
            if digits["hash"]:
                continue
            start, stop = digits.span()
            # A folder above a hash is often named after how that starts.
            rest = (_DIGITS if "/" in path[stop:] else _VARYING).sub("0", path[stop:])
            total = _TOTAL.match(path, stop)  # What follows it may differ in any way.
            place = places[path[:start], total[0] if total else rest]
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
    before, after = own.file.path[root.rfind("/") + 1 : own.start], own.file.path[own.stop :]
    first = 0 if before.endswith(("T", "hour=")) else 1
    could_be = min(count) >= first and max(count) <= 53 and len(own.text) <= 2
    return could_be and bool(_DATE_BEFORE.search(before) or _DATE_AFTER.match(after))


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


async def _found_elsewhere(
    count: dict[int, _Number], match: Match, shards: dict[File, Shard], probe: Probe
) -> set[int]:
    """Return the numbers of other splits, folders or names, if one count runs through all."""
    own = next(iter(count.values()))
    file = own.file
    if own.start < len(file.folder):
        return set()
    nth = len(_DIGITS.findall(file.path, len(file.folder), own.start))
    counted, shape = {number.file for number in count.values()}, _shape(file.name)
    names = [f.name for f in shards if f not in counted and f.size and _shape(f.name) == shape]
    beside = await probe.listing.folder(file.store, file.folder) or ()
    names += [name for name in beside if splits_in(name) != splits_in(file.name)]
    splits = splits_in(match.relative(file))
    names += [f.name for f in match.files if splits_in(match.relative(f)) - splits]
    numbers = {int(digits[nth]) for digits in map(_DIGITS.findall, names) if nth < len(digits)}
    return numbers if numbers.isdisjoint(count) else set()


def _shape(name: str) -> str:
    return re.sub("[A-Za-z]+", "a", _VARYING.sub("0", name))
