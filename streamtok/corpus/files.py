"""Which files belong: the one rule for `open_corpus`, `tokenize` and the command.

Where a name is plain it decides. Where it is not, the error names the file and the argument that
settles it. Nothing here reads a file. docs/formats.md gives the rule in words.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import TypeAlias

from streamtok.errors import DataError, name_some
from streamtok.storage import File, Match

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

_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/|__pycache__/)")
_ABOUT_THE_DATA = re.compile(
    r"(?i)^((README|LICEN[CS]E|COPYING|NOTICE|CHANGELOG|(MD5|SHA\d+)SUMS)([.-](md|txt|rst|MIT|APACHE))?"
    r"|Makefile|Thumbs\.db|_SUCCESS|_(started|committed)_\w+"
    r"|dataset[_-](infos?|dict|metadata)\.json)$"
)
NEVER_DATA = re.compile(
    r"(?i)\.(py|pyc|ipynb|sh|ya?ml|toml|ini|cfg|lock|md5|sha1|sha256|crc|png|jpe?g|gif|svg|out|err"
    r"|log(\.\d+)?(\.gz|\.zstd?|\.bz2|\.xz)?)$|~$"
)
_BACKUP = re.compile(r"(?i)\.(bak|old|orig)$")
_UNFINISHED = re.compile(
    r"(?i)(\.(part|partial|tmp|temp|crdownload|download|incomplete|filepart|aria2)"
    r"|_\.gstmp|(?<=\.bin|\.npy)\.[0-9a-f]{8})$|(^|/)_temporary/"
)
_COPY = re.compile(r"(?i)( ?\((\d+|copy)\)|( - |[ _-])copy( ?\d+| \(\d+\))?)(?=[./]|$)")
OTHER_ENDING = re.compile(
    r"\b(labels|targets|(attention |loss )?masks?|(position|token type) ids|offsets|lengths|lens"
    r"|sizes|index|indices|idx|scores|metadata|model|weights|embeddings?"
    r"|optimizer|scheduler|checkpoint|ckpt|tokenizer|vocab|^(meta|config|manifest|schema|state|stats))$"
)
"""Matches the words of a name that ends by saying that the file holds something else."""
OTHER_NAME = re.compile(f"^{OTHER_ENDING.pattern}")

_SUFFIXES = re.compile(
    r"(\.(bin|npy|ds|mds|streamtok|txt|md|[ct]sv|(nd)?jsonl?|parquet|arrow|zstd?|snappy|gz))*\.\w+$"
)
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_HASH = rf"(?<![0-9a-z])({_UUID}|(?=\d*[a-f])[0-9a-f]{{8,}})(?![0-9a-z])"
_NUMBER_OR_HASH = re.compile(f"(?P<hash>{_HASH})|[0-9]+")
_TOTAL = re.compile("[-_]of[-_]([0-9]+)")
_YEAR, _MONTH = r"(?<!\d)(19\d\d|20[0-3]\d)", "(0[1-9]|1[0-2])"
_DATE = re.compile(rf"{_YEAR}(\d\d){{0,5}}|\d\d{_MONTH}|([1-3]\d)?{_MONTH}[0-3]\d")
# These two match a path with # for each digit of its number.
_NO_COUNT = re.compile(
    r"(?i)(?<![a-z])v#|#[kmbgt](i?b|t)?(?![a-z0-9])|hour=#"  # A version, a unit or an hour.
    r"|part-#+-.*[-.]c\d{3}\."  # Spark writes no file for an empty partition.
)
_AFTER_A_YEAR = re.compile(rf"{_YEAR}([-_./=]|\d\d|month|day)+##?(?!#)")
READ_AS_THEY_ARE = "pass check_files=False or a list of the files to read them as they are"


class SeveralSplitsError(DataError):
    """Tells the command which `splits` to report on."""

    splits: Sequence[str] = ()


# Which files could be data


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
    return only(match, set(match.files) - strays.keys()), strays


def refuse_unfinished(match: Match) -> None:
    """Ask about a file that is still being copied, unless the user asked for such files."""
    unfinished = [file.url for file in match.files if _UNFINISHED.search(match.relative(file))]
    if unfinished and not _UNFINISHED.search(match.path):
        advice = "Wait for it or remove it, or choose the files with a pattern or a list"
        raise DataError(f"By name, {name_some(unfinished)} is still being copied. {advice}.")


def only(match: Match, wanted: Collection[File]) -> Match:
    return replace(match, files=[file for file in match.files if file in wanted])


def refuse_repeats(files: list[File]) -> None:
    for (_, path), count in Counter((file.store.protocol, file.path) for file in files).items():
        if count > 1:
            url = next(file.url for file in files if file.path == path)
            raise DataError(f"{url} is named twice. Name it once, or use st.mix to weight it.")


def refuse_doubles(files: list[File]) -> None:
    """Ask about two links to one file, and about what browsers and file managers name a copy."""
    seen: dict[tuple[str, int], File] = {}
    for file in (file for file in files if file.size):
        inode = [file.version] if file.store.is_local else []
        for mark in (_COPY.sub("", file.path), *inode):
            if (first := seen.setdefault((mark, file.size), file)) is not file:
                raise DataError(
                    f"{first.url} and {file.url} are copies of or links to one file, which would "
                    f"be trained on twice. Choose one with a pattern, or {READ_AS_THEY_ARE}."
                )


def refuse_strangers(
    files: list[File], suspect: re.Pattern[str], bare: Collection[File] = ()
) -> None:
    """Ask about names such as `labels`, unless all the files have that same one.

    Any integers pass for tokens. So of files that are `bare` of an index, ask also about those that
    break a numbering, as `lookup` or `train_0_extra` does beside `train_0`.
    """
    numbered = {_stem(f.path): f for f in bare if _NUMBER_OR_HASH.search(_stem(f.name))}
    training = {file.folder for file in numbered.values() if "train" in splits_in(file.name)}
    doubts = {}
    for file in files:
        stem = _stem(file.path)
        subject = " ".join(word for word in _words(_stem(file.name)) if word not in _SPELLINGS)
        extended = re.fullmatch(r"(.*[-_./]\d+)[-_.][A-Za-z][^/]*", stem)
        is_apart = file.folder in training and stem not in numbered and not splits_in(file.name)
        is_misfit = file in bare and (is_apart or (extended and extended[1] in numbered))
        if (found := suspect.search(subject)) or is_misfit:
            doubts[file.url] = found[0] if found else stem
    if len({doubts.get(file.url) for file in files}) > 1:
        raise DataError(
            f"By name, {name_some([*doubts])} may hold something other than what the rest do. "
            f"Choose the data with a pattern, or {READ_AS_THEY_ARE}."
        )


# Which split each file is in


def assign_splits(
    matches: list[Match], splits: Splits | None, recorded: Mapping[File, str] | None = None
) -> dict[File, str]:
    """Return each file's split: by `splits`, or as its writer `recorded`, or else by its name."""
    paths = _paths(matches)
    if splits == {}:
        return dict.fromkeys(paths, "train")
    settled = {file: recorded[file] for file in paths if recorded and file in recorded}
    settled |= _saved_splits(matches) | _matched(paths, splits or {})
    words = {file: splits_in(path) for file, path in paths.items()}
    # An empty file may only be a marker, such as DONE.
    distinct = {found for file, found in words.items() if file.size or found} or {frozenset()}
    in_all = frozenset.intersection(*distinct)
    if not settled and len(distinct) == 1 and len(in_all) <= 1:
        return dict.fromkeys(paths, min(in_all, default=_split_of_folder(matches)))

    plain = _plainly_held_out(paths, matches)
    settled = dict(plain) | settled
    # In test_data_train_0.bin beside test_data_val_0.bin, `test` tells no files apart.
    prefixes = in_all - {split for _, split in plain} - {*settled.values()}
    for file, found in words.items():
        doubts = found - {"train", *prefixes} if "train" in found else found
        if doubts and file not in settled:
            raise DataError(
                f'By name, {file.url} may or may not be held out. Say which, as in splits={{"'
                f'{min(doubts)}": "{paths[file]}"}} or splits={{"train": "{paths[file]}"}}, where '
                "* matches anything. If no file is held out, pass splits={}."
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
    wanted, split_of = split_called(split), assign_splits(matches, splits, recorded)
    # `train` takes in a split such as `web_train`, unless the two were set apart on purpose.
    written = {*recorded.values()}
    names = {*split_of.values()} - {*(splits or ()), *(written if wanted in written else ())}
    names = {wanted, *(name for name in names if splits_in(name) == {wanted})}
    chosen = {file for file, name in split_of.items() if name in names}
    if not chosen and wanted not in _SPELLINGS:  # Any word may choose, such as `fold1`.
        edge = "[a-z0-9]" if split[-1].isdigit() else "[a-z]"
        word = re.compile(rf"(?i)(?<![a-z]){re.escape(split)}(?!{edge})")
        chosen = {file for file, path in _paths(matches).items() if word.search(path)}
        _refuse_several({file: name for file, name in split_of.items() if file in chosen})
    if not chosen:
        raise DataError(
            f"No file is in the split {split!r}. The choices are {_describe(split_of)}."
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


def _paths(matches: list[Match]) -> dict[File, str]:
    """Return each file's path below the folder that holds them all."""
    folders = {file: file.folder.split("/") for match in matches for file in match.files}
    levels = zip(*folders.values(), strict=False)
    num_shared = len([*takewhile(lambda names: len(set(names)) == 1, levels)])
    return {file: "/".join([*names[num_shared:], file.name]) for file, names in folders.items()}


def _split_of_folder(matches: list[Match]) -> str:
    """Where no name tells the files apart, a folder that holds them all may be a split."""
    match = next(match for match in matches if match.files)
    root, below = match.root.rpartition("/")[2], match.relative(match.files[0])
    found = splits_in(f"{root}/{below}" if len(_words(root)) == 1 else below)
    return min(found) if len(found) == 1 else "train"


def _plainly_held_out(paths: dict[File, str], matches: list[Match]) -> list[tuple[File, str]]:
    """Find the held-out words that stand alone, or where a sibling has another split's word.

    A path may have several. The innermost comes last, and so wins.
    """
    siblings: defaultdict[tuple[object, ...], set[str]] = defaultdict(set)
    candidates = []
    for match in matches:
        for file in match.files:
            names = _stem(paths[file]).split("/")
            # Further up than the folder that was named, as in /home/dev, a word is never plain.
            root_level = len(names) - match.relative(file).count("/") - 2
            for level, words in enumerate(map(_words, names)):
                for at in (at for at, word in enumerate(words) if word in _SPELLINGS):
                    family = siblings[(*names[:level], words[:at], words[at + 1 :])]
                    family.add(words[at])
                    is_alone = len(words) == 1 and level >= root_level
                    candidates.append((file, words[at], is_alone, family))
    return [
        (file, split)
        for file, split, is_alone, family in candidates
        if split != "train" and (is_alone or len(family) > 1)
    ]


def _saved_splits(matches: list[Match]) -> dict[File, str]:
    """Each folder of a saved `DatasetDict` is a split, whatever it is called."""
    saved = {f.folder for match in matches for f in match.nearby if f.name == "dataset_dict.json"}
    folders = ((file, *os.path.split(file.folder)) for match in matches for file in match.files)
    return {file: split_called(name) for file, parent, name in folders if parent in saved}


def _matched(paths: dict[File, str], splits: Splits) -> dict[File, str]:
    """Return the files whose name, or whose folder's, fits one of the user's patterns."""
    split_of: dict[str, str] = {}
    for split, pattern in ((name, pattern) for name in splits for pattern in splits[name]):
        wanted = f"*/{pattern.strip('/')}/*"
        files = [f for f in paths if f.path == pattern or fnmatchcase(f"/{paths[f]}/", wanted)]
        if not files:
            names = name_some([*paths.values()])
            raise DataError(f"In splits=, {pattern!r} matches none of {names}.")
        for file in files:
            has_sidecars = file.name.endswith((".bin", ".idx", ".npy", ".ds"))  # They go with it.
            key = _stem(file.path) if has_sidecars else file.path
            if (other := split_of.setdefault(key, split)) != split:
                raise DataError(f"splits= puts {file.url} in both {other!r} and {split!r}.")
    keys = ((file, key) for file in paths if splits for key in (_stem(file.path), file.path))
    return {file: split_of[key] for file, key in keys if key in split_of}


def _refuse_several(split_of: dict[File, str]) -> None:
    filled = {file: split for file, split in split_of.items() if file.size or split != "train"}
    if len(splits := {*filled.values()}) > 1:
        error = SeveralSplitsError(
            f"The files are of several splits: {_describe(filled)}. Choose one with split=. If no "
            "file is held out, pass splits={} or a list of the files."
        )
        error.splits = sorted(splits, key=lambda split: (split != "train", split))
        raise error


def _describe(split_of: dict[File, str]) -> str:
    examples = {split: file.url for file, split in split_of.items()}
    return name_some([f"{split} (such as {url})" for split, url in examples.items()])


# Whether the files are all there


def refuse_holes(match: Match, files: list[File], hollow: Collection[File] = ()) -> None:
    """Ask about a series that lacks a number, has a file that is `hollow`, or is there twice."""
    holders: dict[object, list[File]] = {}
    by_path, with_total = {file.path: file for file in files}, dict[str, File]()
    advice = f"Restore it, or {READ_AS_THEY_ARE}."
    pattern = match.path.replace("**/", "*").rstrip("/") if match.kind == "glob" else "*"
    for (before, _), series in _series(match, files).items():
        first = next(iter(series.values()))
        numbered = first.path.removeprefix(before)
        after = numbered.lstrip("0123456789")
        width = len(numbered) - len(after)
        path = f"{before[match.root.rfind('/') + 1 :]}{'#' * width}{after}"
        if not (expected := _expected_numbers(sorted(series), path, width)):
            continue
        other = by_path.get(before.rstrip("-_./") + after)  # What the parts were merged into.
        if other is None or other.size != sum(file.size for file in series.values()):
            other = with_total.setdefault(before, first) if _TOTAL.match(after) else first
        if other is not first:
            doubt = f"{first.url} and {other.url} may be the same data, cut in two ways"
            raise DataError(f"{doubt}. Choose one set with a pattern, or {READ_AS_THEY_ARE}.")
        empty = [file.url for file in series.values() if file in hollow]
        if 0 < len(empty) < len(series):  # If all are empty, they are markers.
            raise DataError(f"{empty[0]} is empty, unlike the shards numbered next to it. {advice}")
        end = re.sub(_HASH, "*", after)
        lost = (f"{before}{number:0{width}}{end}" for number in expected if number not in series)
        holes = (p for p in lost if fnmatchcase(p, pattern) or fnmatchcase(p, f"{pattern}/*"))
        for nth, hole in enumerate(holes):
            holders = holders or _by_slot(match.nearby)
            # Other files fill a hole only if one count runs through them and the series.
            are_apart = nth == 0 and any(len(holders[_slot(f.path)]) > 1 for f in series.values())
            is_filled = any(
                file.folder == os.path.dirname(hole) or splits_in(match.relative(file))
                for file in holders[_slot(hole)]
            )
            if are_apart or not is_filled:
                url = match.store.url(hole)
                raise DataError(f"{url} is missing from the numbered files. {advice}")


def _series(match: Match, files: list[File]) -> dict[tuple[str, str], dict[int, File]]:
    """Group files by the path before a number and the shape of what follows, then by the number."""
    found: defaultdict[tuple[str, str], dict[int, File]] = defaultdict(dict)
    for file in files:
        for digits in _NUMBER_OR_HASH.finditer(file.path, len(match.root)):
            if not digits["hash"]:
                before, after = file.path[: digits.start()], file.path[digits.end() :]
                total = _TOTAL.match(after)  # What follows that may differ in any way.
                key = before, total[0] if total else _NUMBER_OR_HASH.sub("0", after)
                found[key].setdefault(int(digits[0]), file)
    return found


def _expected_numbers(numbers: list[int], path: str, width: int) -> range:
    """Return the numbers that a whole series would have, or none if these are no count."""
    total = _TOTAL.match(path.rpartition("#")[2])
    if total and numbers[-1] <= (count := int(total[1])):
        return range(1, count + 1) if numbers[-1] == count else range(count)
    steps = [later - earlier for earlier, later in pairwise(numbers)]
    is_dense = 2 * len(numbers) > sum(steps) + 1 or 4 * steps.count(1) > 3 * len(steps)
    if numbers[-1] > 100:
        are_dates = all(_DATE.fullmatch(f"{number:0{width}}") for number in numbers)
    else:
        are_dates = numbers[0] >= 1 and numbers[-1] <= 53 and bool(_AFTER_A_YEAR.search(path))
    is_count = steps and is_dense and not are_dates and not _NO_COUNT.search(path)
    return range(numbers[0], numbers[-1] + 1) if is_count else range(0)


def _by_slot(files: list[File]) -> dict[object, list[File]]:
    holders = defaultdict(list)
    for file in (file for file in files if file.size):
        holders[_slot(file.path)].append(file)
    return holders


def _slot(path: str) -> object:
    """Return what `web/train_1.bin` shares with `web/val_1.bin` and `web/val/1.bin`."""
    *folders, name = (name for name in path.split("/") if split_called(name) not in _SPELLINGS)
    return *folders, re.sub("[A-Za-z]+[-_.]", "", name)
