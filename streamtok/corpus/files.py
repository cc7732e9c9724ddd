"""Which files belong: the one rule for `open_corpus`, `tokenize` and the command.

Where a name is plain it decides. Where it is not, the error names the file and the argument that
settles it. Nothing here reads a file. docs/formats.md gives the rule in words.
"""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import NamedTuple, TypeAlias

from streamtok.errors import DataError, name_some
from streamtok.storage import File, Match

_log = logging.getLogger("streamtok")

Splits: TypeAlias = Mapping[str, str | Sequence[str]]
"""For each split that the user names, the patterns of its files."""

_SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "vali", "valid", "validation", "validate"),
    "test": ("test", "testing"),
    "eval": ("eval", "evals", "evaluation", "evaluate"),
    "dev": ("dev", "devtest"),
    "holdout": ("holdout", "heldout"),
}
_SPLIT_OF = {
    word + ending: split
    for split, words in _SPELLINGS.items()
    for word in words
    for ending in ("", "set", "data", "dataset", "split")
}
_HELD_OUT = frozenset(_SPELLINGS) - {"train"}

_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/|__pycache__/)")
_ABOUT_THE_DATA = re.compile(
    r"^((README|LICEN[CS]E|COPYING|NOTICE|CHANGELOG|(MD5|SHA\d+)SUMS)([.-](md|txt|rst|MIT|APACHE))?"
    r"|Makefile|Thumbs\.db|_SUCCESS|dataset[_-](infos?|dict|metadata)\.json)$",
    re.IGNORECASE,
)
NEVER_DATA = re.compile(
    r"\.(py|pyc|ipynb|sh|ya?ml|toml|ini|cfg|lock|md5|sha1|sha256|crc|png|jpe?g|gif|svg|out|err"
    r"|log(\.\d+)?(\.gz|\.zstd?|\.bz2|\.xz)?)$|~$",
    re.IGNORECASE,
)
_BACKUP = re.compile(r"\.(bak|old|orig)$", re.IGNORECASE)
_UNFINISHED = re.compile(
    r"(\.(part|partial|tmp|temp|crdownload|download|incomplete|filepart|aria2)|_\.gstmp"
    r"|(?<=\.bin|\.npy)\.[0-9a-f]{8})$",
    re.IGNORECASE,
)
_COPY = re.compile(r"( ?\((\d+|copy)\)|( - |[ _-])copy( ?\d+| \(\d+\))?)(?=[./]|$)", re.IGNORECASE)

_COLUMN_WORDS = r"labels|(attention|loss) mask|(position|token type) ids"
_OTHER_WORDS = (
    rf"{_COLUMN_WORDS}|masks?|offsets|lengths|lens|sizes|index|indices|idx|scores|metadata|model"
    r"|weights|embeddings?|optimizer|scheduler|checkpoint|ckpt|tokenizer|vocab"
)
OTHER_NAME = re.compile(rf"^({_OTHER_WORDS}|meta|config|manifest|schema|state|stats)$")
OTHER_COLUMN = re.compile(rf"\b({_COLUMN_WORDS})$")
OTHER_ARRAY = re.compile(rf"\b({_OTHER_WORDS})$")

_SUFFIXES = re.compile(
    r"(\.(bin|npy|ds|mds|streamtok|txt|md|[ct]sv|(nd)?jsonl?|parquet|arrow|zstd?|snappy|gz))*\.\w+$"
)
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_HASH = rf"(?<![0-9a-z])({_UUID}|(?=\d*[a-f])[0-9a-f]{{8,}})(?![0-9a-z])"
_NUMBER_OR_HASH = re.compile(f"(?P<hash>{_HASH})|[0-9]+")
_TOTAL = re.compile("[-_]of[-_]([0-9]+)")
_UNIT = re.compile(r"[kmbgt](i?b|t)?(?![a-z0-9])", re.IGNORECASE)
_YEAR, _MONTH = r"(?<!\d)(19\d\d|20[0-3]\d)", "(0[1-9]|1[0-2])"
_DATE = re.compile(rf"{_YEAR}(\d\d){{0,5}}|\d\d{_MONTH}|([1-3]\d)?{_MONTH}[0-3]\d")
_DATE_AROUND = re.compile(
    rf"({_YEAR}{_MONTH}?([-_./= ]|(?<!\d)\d\d?|[twmd]|month|week|day|hour"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6})+"
    rf"|(?<!\d)[1-3]\d-{_MONTH}-)\0|\0([-_./]\w{{1,3}}[-_./]|[-./]){_YEAR}(?!\d)",
    re.IGNORECASE,
)
"""Matches a path in which a month, day or hour was replaced by a null character."""
_SPARK = re.compile(r"part-\d+-.*[-.]c\d{3}\.")  # It writes no file for an empty partition.
READ_AS_THEY_ARE = "pass check_files=False or a list of the files to read them as they are"


class SeveralSplitsError(DataError):
    """Tells the command which `splits` to report on."""

    splits: Sequence[str] = ()


# Rule 5: which files could be data


def without_strays(match: Match, kinds: Iterable[re.Pattern[str]]) -> tuple[Match, dict[File, str]]:
    """Set aside what cannot be data, with the reason. `kinds` match the names of more such files.

    What the user asks for by name stays, as with the pattern `*.log`.
    """
    if match.kind == "file":
        return match, {}
    reasons = {_ABOUT_THE_DATA: "about the data", _BACKUP: "a backup"}
    reasons |= dict.fromkeys(kinds, "not data")
    asked_for = match.path.rpartition("/")[2] if match.kind == "glob" else ""
    strays = {file: "hidden" for file in match.files if _HIDDEN.search(match.relative(file))}
    for names, reason in reasons.items():
        if not names.search(asked_for):
            strays = {file: reason for file in match.files if names.search(file.name)} | strays
    if backups := [file.url for file, reason in strays.items() if reason == "a backup"]:
        _log.warning("Ignoring backups: %s.", name_some(backups))
    return only(match, set(match.files) - strays.keys()), strays


def without_temporary(match: Match) -> Match:
    """Drop temporary files, unless one is all that there is of a shard."""
    if match.kind == "file" or _UNFINISHED.search(match.path):
        return match
    finished = {file.path: file for file in match.files if not _UNFINISHED.search(file.name)}
    suffixes = {suffix(path) for path in finished} - {""}
    for file in (file for file in match.files if file.path not in finished):
        final = _UNFINISHED.sub("", file.path)
        # aria2 downloads under the final name, and keeps this file beside it until it is done.
        is_done = final in finished and not file.name.endswith(".aria2")
        if not finished or (not is_done and suffix(final) in suffixes):
            raise DataError(
                f"{file.url} looks like a shard that is still being copied or written. Wait for "
                "it or remove it, or choose the files with a pattern or a list."
            )
        _log.warning("Ignoring the temporary file %s.", file.url)
    return replace(match, files=[*finished.values()])


def only(match: Match, wanted: Collection[File]) -> Match:
    return replace(match, files=[file for file in match.files if file in wanted])


def suffix(path: str) -> str:
    return os.path.splitext(path)[1]


def refuse_repeats(files: Iterable[File]) -> None:
    seen: set[tuple[str, str]] = set()
    for file in files:
        if (key := (file.store.protocol, file.path)) in seen:
            raise DataError(
                f"{file.url} is named twice, so its tokens would be trained on twice an epoch. "
                "Name it once, or use st.mix to give it more weight."
            )
        seen.add(key)


def refuse_strangers(files: list[File], suspect: re.Pattern[str]) -> None:
    """Ask about names such as `labels`, unless all the files are named so."""
    subjects = {f: " ".join(w for w in _words(_stem(f.name)) if w not in _SPELLINGS) for f in files}
    _ask_about([file for file in files if suspect.search(subjects[file])], files)


def refuse_misfits(files: list[File]) -> None:
    """Ask about what breaks a numbering: `train_0_targets` or `lookup` beside `train_0`."""
    stems = {file: _stem(file.path) for file in files}
    numbered = {stem for file, stem in stems.items() if _NUMBER_OR_HASH.search(_stem(file.name))}
    training = {f.folder for f in files if stems[f] in numbered and "train" in splits_in(f.name)}

    def is_odd(file: File) -> bool:
        if extended := re.fullmatch(r"(.*[-_./]\d+)[-_.][A-Za-z][^/]*", stems[file]):
            return extended[1] in numbered
        return file.folder in training and stems[file] not in numbered and not splits_in(file.name)

    _ask_about([*filter(is_odd, files)], files)


def _ask_about(odd: list[File], files: list[File]) -> None:
    if 0 < len(odd) < len(files):
        raise DataError(
            f"By name, {name_some([file.url for file in odd])} may hold something other than what "
            f"the rest do. Choose the data with a pattern, or {READ_AS_THEY_ARE}."
        )


def refuse_doubles(files: list[File]) -> None:
    """Ask about two links to one file, and about what browsers and file managers name a copy."""
    by_path = {file.path: file for file in files}
    by_version: dict[tuple[str, int], File] = {}
    for file in (file for file in files if file.size):
        original = by_path.get(_COPY.sub("", file.path), file)
        first = by_version.setdefault((file.version, file.size), file)
        if original is not file and original.size == file.size:
            problem = f"By name and size, {file.url} is a copy of {original.url}"
        # Some mounts give many files one inode, so it takes a link to be sure.
        elif first is not file and file.store.is_local and _are_linked(first.path, file.path):
            problem = f"{first.url} and {file.url} are links to one file"
        else:
            continue
        raise DataError(
            f"{problem}, which would be trained on twice an epoch. Choose one with a pattern, or "
            f"{READ_AS_THEY_ARE}."
        )


def _are_linked(one: str, other: str) -> bool:
    is_hard = os.stat(one).st_nlink > 1 and os.path.samefile(one, other)
    return is_hard or os.path.realpath(one) == os.path.realpath(other)


# Rules 1 to 3: which split each file is in


def assign_splits(
    matches: list[Match],
    splits: Splits | None,
    recorded: Mapping[File, str] | None = None,
    doubted: frozenset[str] = _HELD_OUT,
) -> dict[File, str]:
    """Return each file's split. Only the words in `doubted` raise a question.

    `splits` comes first, then what the tool that wrote the files `recorded`, then their names.
    """
    paths = _paths(matches)
    if splits == {}:
        return dict.fromkeys(paths, "train")
    settled = {file: recorded[file] for file in paths if recorded and file in recorded}
    settled |= _saved_splits(matches) | _matched(paths, splits or {})
    words = {file: splits_in("/".join(path)) for file, path in paths.items()}
    # An empty file may only be a marker, such as DONE.
    distinct = {found for file, found in words.items() if file.size or found} or {frozenset()}
    in_all = frozenset.intersection(*distinct)
    if not settled and len(distinct) == 1 and len(in_all) <= 1:
        return dict.fromkeys(paths, min(in_all, default=_split_of_folder(matches)))

    plain = _plainly_held_out(paths, matches)
    settled = dict(plain) | settled
    # In test_data_train_0.bin beside test_data_val_0.bin, `test` tells no files apart.
    prefixes = in_all - {split for _, split in plain} - {*settled.values()}
    doubts = {
        file: found & (doubted - prefixes if "train" in found else doubted)
        for file, found in words.items()
    }
    if unclear := [file for file in paths if file not in settled and doubts[file]]:
        split, path = min(doubts[unclear[0]]), "/".join(paths[unclear[0]])
        raise DataError(
            f"By name, {name_some([file.url for file in unclear])} may or may not be held out. Say "
            f'which, as in splits={{"{split}": "{path}"}} or splits={{"train": "{path}"}}, where * '
            "matches anything. If no file is held out, pass splits={}."
        )
    return {file: settled.get(file, "train") for file in paths}


def files_of_split(
    matches: list[Match], split: str | None, splits: Splits | None, recorded: Mapping[File, str]
) -> list[Match]:
    """Narrow the matches to `split`. With none, each folder or pattern must hold only one."""
    if split is None:
        # A list says that its entries go together, unless `splits` says otherwise.
        groups = [matches] if splits else [[match] for match in matches if match.kind != "file"]
        for group in groups:
            _refuse_several(assign_splits(group, splits, recorded))
        return matches
    wanted = split_called(split)
    doubted = _HELD_OUT if wanted == "train" else _HELD_OUT & {wanted}
    split_of = assign_splits(matches, splits, recorded, doubted)
    # `train` takes in a split such as `web_train`, unless the two were set apart on purpose.
    written = {*recorded.values()}
    names = {*split_of.values()} - {*(splits or ()), *(written if wanted in written else ())}
    names = {wanted, *(name for name in names if splits_in(name) == {wanted})}
    chosen = {file for file, name in split_of.items() if name in names}
    if not chosen and (wanted not in _SPELLINGS or {*split_of.values()} == {"train"}):
        chosen = _having_word(matches, split)
        if chosen and splits is None:  # Questions that did not bear on the word may bear on these.
            split_of |= assign_splits([only(match, chosen) for match in matches], None, recorded)
        _refuse_several({file: split for file, split in split_of.items() if file in chosen})
    if not chosen:
        raise DataError(
            f"No file is in the split {split!r}. There are {_describe(split_of)}. Pass one of "
            "these as split=, or leave it out."
        )
    return [only(match, chosen) for match in matches]


def checked_splits(splits: object) -> dict[str, tuple[str, ...]] | None:
    """Give each split its usual name, and a tuple of patterns."""
    if splits is None:
        return None
    checked: dict[str, tuple[str, ...]] = {}
    for name, given in splits.items() if isinstance(splits, Mapping) else [("", "")]:
        patterns = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not patterns or not all(isinstance(text, str) and text for text in (name, *patterns)):
            raise ValueError(f'splits must be like {{"test": "*_test.*"}}, not {splits!r}.')
        checked[split_called(name)] = checked.get(split_called(name), ()) + patterns
    return checked


def split_called(name: str) -> str:
    """Return the usual spelling, such as `val` for `Validation`. Other names stay as they are."""
    return _SPLIT_OF.get(re.sub("[-_]", "", name.lower()), name)


def splits_in(name: str) -> frozenset[str]:
    """
    >>> [sorted(splits_in(name)) for name in ("web_valid0.bin", "myTestset.bin", "latest.bin")]
    [['val'], ['test'], []]
    """
    return frozenset(_SPELLINGS.keys() & _words(name))


def _words(name: str) -> tuple[str, ...]:
    return _words_of_unnumbered(_NUMBER_OR_HASH.sub(" ", _TOTAL.sub(" ", name)))


@lru_cache(maxsize=4096)  # Without their numbers, a million shards have a few names.
def _words_of_unnumbered(name: str) -> tuple[str, ...]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()
    words = re.findall(r"[^\W_]+", re.sub("(hold|held)[-_ ]out", r"\1out", spaced))
    return tuple(_SPLIT_OF.get(word, word) for word in words)


def _stem(name: str) -> str:
    return _SUFFIXES.sub("", name)


def _paths(matches: list[Match]) -> dict[File, list[str]]:
    """Return the names on each file's path, below the folders that hold all the files."""
    folders = {file: file.folder.split("/") for match in matches for file in match.files}
    levels = zip(*folders.values(), strict=False)
    num_shared = len([*takewhile(lambda names: len(set(names)) == 1, levels)])
    return {file: [*names[num_shared:], file.name] for file, names in folders.items()}


def _from_root(match: Match, file: File) -> list[str]:
    return [match.root.rpartition("/")[2], *match.relative(file).split("/")]


def _split_of_folder(matches: list[Match]) -> str:
    """Where no name tells the files apart, a folder that holds them all may be a split."""
    root, *below = next(_from_root(match, file) for match in matches for file in match.files)
    found = splits_in("/".join([root, *below] if len(_words(root)) == 1 else below))
    return min(found) if len(found) == 1 else "train"


def _plainly_held_out(paths: dict[File, list[str]], matches: list[Match]) -> list[tuple[File, str]]:
    """Apply rule 2 to each name on a path. The innermost comes last, and so wins."""
    siblings: defaultdict[tuple[object, ...], set[str]] = defaultdict(set)
    candidates = []
    for match in matches:
        for file in match.files:
            path = [*paths[file][:-1], _stem(file.name)]
            # Further up than the folder that was named, as in /home/dev, a word is never plain.
            root_level = len(path) - len(_from_root(match, file))
            for level, words in enumerate(map(_words, path)):
                for at in (at for at, word in enumerate(words) if word in _SPELLINGS):
                    family = siblings[(*path[:level], words[:at], words[at + 1 :])]
                    family.add(words[at])
                    is_alone = len(words) == 1 and level >= root_level
                    candidates.append((file, words[at], is_alone, family))
    return [
        (file, split)
        for file, split, is_alone, family in candidates
        if split in _HELD_OUT and (is_alone or len(family) > 1)
    ]


def _saved_splits(matches: list[Match]) -> dict[File, str]:
    """Each folder of a saved `DatasetDict` is a split, whatever it is called."""
    saved = {f.folder for match in matches for f in match.nearby if f.name == "dataset_dict.json"}
    folders = ((file, *os.path.split(file.folder)) for match in matches for file in match.files)
    return {file: split_called(name) for file, parent, name in folders if parent in saved}


def _matched(paths: dict[File, list[str]], splits: Splits) -> dict[File, str]:
    """Return the files that the user's patterns name. Sidecars go with their shard."""
    split_of: dict[str, str] = {}
    for split, patterns in splits.items():
        for pattern in patterns:
            files = [file for file, path in paths.items() if _fits(file, path, pattern)]
            if not files:
                names = name_some(["/".join(path) for path in paths.values()])
                raise DataError(f"In splits=, {pattern!r} matches none of {names}.")
            for file in files:
                has_sidecars = suffix(file.name) in (".bin", ".idx", ".npy", ".ds")
                key = _stem(file.path) if has_sidecars else file.path
                if (other := split_of.setdefault(key, split)) != split:
                    raise DataError(f"splits= puts {file.url} in both {other!r} and {split!r}.")
    keys = ((file, key) for file in paths if splits for key in (_stem(file.path), file.path))
    return {file: split_of[key] for file, key in keys if key in split_of}


def _fits(file: File, path: list[str], pattern: str) -> bool:
    """Whether a pattern matches the file's name or a folder's, or the end of its whole path."""
    is_name = fnmatchcase(f"/{'/'.join(path)}/", f"*/{pattern.strip('/')}/*")
    return is_name or f"/{file.path}".endswith(f"/{pattern}")


def _having_word(matches: list[Match], word: str) -> set[File]:
    """Choose by any word, such as `fold1`. Failing all else it may be in the folder's own name."""
    edge = "[a-z0-9]" if word[-1].isdigit() else "[a-z]"
    whole = re.compile(rf"((?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{re.escape(word)}(?!{edge}))")
    paths = {file: _from_root(match, file) for match in matches for file in match.files}
    below = {file for file, path in paths.items() if whole.search("/".join(path[1:]))}
    return below or {file for file, path in paths.items() if whole.search(path[0])}


def _refuse_several(split_of: dict[File, str]) -> None:
    filled = {file: split for file, split in split_of.items() if file.size or split != "train"}
    if len(splits := _in_order(filled.values())) > 1:
        error = SeveralSplitsError(
            f"The files are of several splits: {_describe(filled)}. Choose one with split=. If no "
            "file is held out, pass splits={} or a list of the files."
        )
        error.splits = splits
        raise error


def _in_order(splits: Iterable[str]) -> list[str]:
    return sorted({*splits}, key=lambda split: (split != "train", split))


def _describe(split_of: dict[File, str]) -> str:
    examples = {split: file.url for file, split in reversed(split_of.items())}
    return name_some([f"{split} (such as {examples[split]})" for split in _in_order(examples)])


# Rule 4: whether the files are all there


def refuse_holes(match: Match, files: list[File], hollow: Collection[File] = ()) -> None:
    """Ask about a number that a series lacks, or whose file is among the `hollow` ones."""
    uses: Counter[tuple[str, str, int]] | None = None
    for series in (each for each in _series(match.root, files) if each.is_a_count(match.root)):
        empty = [file.url for file in series.files.values() if file in hollow]
        if 0 < len(empty) < len(series.files):  # If all are empty, they are markers.
            raise DataError(
                f"{empty[0]} is empty, unlike the shards numbered next to it, so its copy or "
                f"write may have failed. Restore it, or {READ_AS_THEY_ARE}."
            )
        holes = [number for number in series.holes() if _is_asked_for(series.path(number), match)]
        # Other splits, names or folders fill a hole if one count runs through them all.
        for scope, shape in series.scopes() if holes else ():
            uses = _count_uses(match) if uses is None else uses
            if all(uses[scope, shape, number] == 1 for number in series.files):
                holes = [number for number in holes if not uses[scope, shape, number]]
        if holes:
            raise DataError(
                f"{match.store.url(series.path(holes[0]))} is missing from the numbered files of "
                f"{match.url}. Restore it, or {READ_AS_THEY_ARE}."
            )


class _Series(NamedTuple):
    """Files whose paths are `before`, a number, and something like `after`."""

    before: str
    after: str
    width: int
    files: dict[int, File]

    def scopes(self) -> set[tuple[str, str]]:
        """Its folder and "" for all, each with a shape that `val_2.bin` shares but not `c4.bin`."""
        middle = re.sub("[A-Za-z]+", "a", _NUMBER_OR_HASH.sub("0", _stem(self.after)))
        shape = ("a0" if self.before[-1:].isalpha() else "0") + middle + suffix(f"0{self.after}")
        return {(self.before.rpartition("/")[0], shape), ("", shape)}

    @property
    def total(self) -> int:
        """How many there should be by a name such as train-00001-of-00004, or else 0."""
        total = _TOTAL.match(self.after)
        return int(total[1]) if total and max(self.files) <= int(total[1]) else 0

    def path(self, number: int) -> str:
        return f"{self.before}{number:0{self.width}}{re.sub(_HASH, '*', self.after)}"

    def is_a_count(self, root: str) -> bool:
        numbers = sorted(self.files)
        if self.total or len(numbers) == 1:
            return bool(self.total)
        steps = [later - earlier for earlier, later in pairwise(numbers)]
        is_dense = 2 * len(numbers) > sum(steps) + 1 or 4 * steps.count(1) > 3 * len(steps)
        is_version = re.search("(?<![a-z])v$", self.before, re.IGNORECASE)
        return is_dense and not (is_version or _UNIT.match(self.after) or self._are_dates(root))

    def _are_dates(self, root: str) -> bool:
        low, high = min(self.files), max(self.files)
        if high > 100:
            return all(_DATE.fullmatch(f"{number:0{self.width}}") for number in self.files)
        could_be = low >= (0 if self.before.endswith(("T", "hour=")) else 1) and high <= 53
        around = f"{self.before[root.rfind('/') + 1 :]}\0{self.after}"
        return could_be and self.width <= 2 and bool(_DATE_AROUND.search(around))

    def holes(self) -> Iterator[int]:
        edges = sorted(self.files)
        if self.total:
            first = 1 if self.total in self.files else 0
            edges = [first - 1, *edges, first + self.total]
        for earlier, later in pairwise(edges):
            yield from range(earlier + 1, min(later, earlier + 1000))


def _series(root: str, files: Iterable[File]) -> Iterable[_Series]:
    found: dict[tuple[str, str], _Series] = {}
    for file in (file for file in files if not _SPARK.match(file.name)):
        for digits in _NUMBER_OR_HASH.finditer(file.path, len(root)):
            if digits["hash"]:
                continue
            before, after = file.path[: digits.start()], file.path[digits.end() :]
            if total := _TOTAL.match(after):
                alike = total[0]  # What follows it may differ in any way.
            elif "/" in after:
                alike = re.sub("[0-9]+", "0", after)  # A folder may be named after a hash in it.
            else:
                alike = _NUMBER_OR_HASH.sub("0", after)
            if (before, alike) not in found:
                found[before, alike] = _Series(before, after, len(digits[0]), {})
            found[before, alike].files.setdefault(int(digits[0]), file)
    return found.values()


def _count_uses(match: Match) -> Counter[tuple[str, str, int]]:
    """Count the series that have each number, in each scope."""
    visible = [f for f in match.nearby if f.size and not _HIDDEN.search(match.relative(f))]
    found = _series(match.root, visible)
    return Counter((*scope, n) for each in found for scope in each.scopes() for n in each.files)


def _is_asked_for(path: str, match: Match) -> bool:
    pattern = match.path.replace("**/", "*").rstrip("/")
    return match.kind != "glob" or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
