"""Chooses which of the files that a source names are shards of the wanted split."""

import logging
import os
import re
from collections import defaultdict
from dataclasses import replace
from itertools import compress

from streamtok.errors import DataError, name_some
from streamtok.formats.splits import SPELLINGS, SPLIT_OF, has_word, splits_in
from streamtok.storage import File, Match

_log = logging.getLogger("streamtok")

_SHARD_SUFFIXES = (".bin", ".npy", ".tokens", ".tok", ".ds", ".parquet", ".arrow", ".mds")
_STRAY_SUFFIXES = re.compile(
    r"\.(md|rst|txt|html|pdf|png|jpe?g|jsonl?|ya?ml|toml|ini|cfg|[ct]sv|log|out|err|py|pyc|ipynb|sh"
    r"|pkl|pickle|model|vocab|tiktoken|lock|md5|sha1|sha256|crc)$|~$"
    r"|\.(txt|jsonl?|log)\.(gz|zstd?|bz2|xz)$|\.log\.\d+$",
    re.IGNORECASE,
)
_DOCUMENT_NAMES = re.compile(r"(README|LICEN[CS]E|NOTICE|Makefile)(\..*)?", re.IGNORECASE)
_STRAY_NAMES = re.compile(
    r"(Thumbs\.db|_SUCCESS|(MD5|SHA\d+)SUMS)(\..*)?"
    # Megatron and GPT-NeoX keep their shuffled orders beside the data, as arrays of integers.
    r"|.*(_(doc|sample|shuffle)_idx|-(document|sample|shuffle|dataset|dataset_sample)_index)\.npy",
    re.IGNORECASE,
)
_STRAY_PARTS = re.compile(r"(^|/)(\.|(__MACOSX|__pycache__)/)")
_UNFINISHED = re.compile(
    r"(\.(part|partial|tmp|temp|crdownload|download|incomplete|filepart|aria2)|_\.gstmp"
    r"|(?<=\.bin|\.npy)\.[0-9a-f]{8})$",
    re.IGNORECASE,
)
_BACKUP = re.compile(r"\.(bak|old|orig)$", re.IGNORECASE)
_OTHER_COLUMNS = re.compile(
    r"(^|[_.-])(attention_mask|loss_mask|labels|position_ids|token_type_ids)([_.-]\d+)*\.(npy|bin)$"
)


def select_files(matches: list[Match], split: str | None) -> list[File]:
    """Return the candidates for shards. Sidecars stay in, for the formats to claim."""
    kept = [replace(match, files=_without_strays(match)) for match in matches]
    if split is not None:
        wanted = _of_split(kept, split)
        kept = [replace(match, files=[f for f in match.files if f in wanted]) for match in kept]
    if split is None or split.lower() not in SPLIT_OF:
        for match, found in zip(kept, matches, strict=True):
            # A DatasetDict says what its splits are, so its reader has the better error.
            if split or "dataset_dict.json" not in map(found.relative, found.files):
                _refuse_mixed_splits(match)
    files = [file for match in kept for file in _without_doubtful(match)]
    _check_repeats(files)
    return files


def _check_repeats(files: list[File]) -> None:
    seen: set[tuple[str, str]] = set()
    for file in files:
        if (key := (file.store.protocol, file.path)) in seen:
            raise DataError(
                f"{file.url} is named twice, so its tokens would be trained on twice an epoch. "
                "Name it once, or use st.mix to give it more weight."
            )
        seen.add(key)


def _asks_for(match: Match, names: re.Pattern[str]) -> bool:
    """Whether the user asked for such files by name, as the pattern *.txt does."""
    return match.kind == "file" or (match.kind == "glob" and bool(names.search(match.path)))


def _without_strays(match: Match) -> list[File]:
    if match.kind == "file" and match.files:
        return match.files
    is_asked_for = _asks_for(match, _STRAY_SUFFIXES)
    documents = {file for file in match.files if _DOCUMENT_NAMES.fullmatch(file.name)}
    if documents:
        # A corpus of code has a makefile.bin beside its python.bin.
        suffixes = {_suffix(file.name) for file in match.files if file not in documents} - {""}
        documents = {f for f in documents if _suffix(f.name) not in (".bin", ".idx", *suffixes)}
    files, ignored = [], []
    for file in match.files:
        path, name = match.relative(file), file.name
        is_stray = file in documents or _STRAY_SUFFIXES.search(name) or _STRAY_NAMES.fullmatch(name)
        if _STRAY_PARTS.search(path) or (is_stray and not is_asked_for):
            ignored.append(path)
        else:
            files.append(file)
    if not files and ignored:
        raise DataError(
            f"{match.url} holds no token files, only {name_some(ignored)}. If those are shards, "
            f"name them or use a pattern such as *{_suffix(ignored[0])}."
        )
    if not files:
        raise DataError(
            f"No file matches {match.url}. Check the path, and that the data is there and can "
            "be seen from this machine."
        )
    if ignored:
        _log.debug("Not reading as shards, in %s: %s", match.url, name_some(ignored))
    return files


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1]


def _without_doubtful(match: Match) -> list[File]:
    """Drop backups and temporary files, unless one is all that there is of a shard."""
    file_names = [file.name for file in match.files]

    def having(names: re.Pattern[str]) -> list[File]:
        if _asks_for(match, names):
            return []
        return list(compress(match.files, map(names.search, file_names)))

    if (columns := having(_OTHER_COLUMNS)) and len(columns) < len(match.files):
        raise DataError(
            f"By its name, {columns[0].url} holds something other than tokens. Choose the token "
            "files with a pattern or a list."
        )
    unfinished = having(_UNFINISHED)
    dropped = {*unfinished, *having(_BACKUP)}
    if not dropped:
        return match.files
    files = [file for file in match.files if file not in dropped]
    paths, suffixes = {file.path for file in files}, {_suffix(f.name) for f in files}
    for file in unfinished:
        final = _UNFINISHED.sub("", file.path)
        # aria2 downloads under the final name, and keeps this file beside it until it is done.
        is_done = final in paths and not file.name.endswith(".aria2")
        if not files or (not is_done and _suffix(final) in suffixes - {""}):
            raise DataError(
                f"{file.url} looks like a shard that is still being copied or written. Wait for "
                "it or remove it, or choose the files with a pattern or a list."
            )
    names = name_some([match.relative(file) for file in match.files if file in dropped])
    _log.warning("Ignoring backups and temporary files in %s: %s.", match.url, names)
    return files


def _deciding_name(relative_path: str) -> str:
    """The innermost name that speaks of a split: test_run/train.bin is training data."""
    names = reversed(relative_path.split("/"))
    return next((name for name in names if splits_in(name)), "")


def _refuse_mixed_splits(match: Match) -> None:
    """Held-out files may be joined only with others of the same split."""
    if not splits_in("/".join(map(match.relative, match.files))) - {"train"}:
        return
    named = {file: splits_in(_deciding_name(match.relative(file))) for file in match.files}
    suffixes = {*_SHARD_SUFFIXES, *(_suffix(file.name) for file in named if named[file])}
    groups: defaultdict[frozenset[str], list[str]] = defaultdict(list)
    for file, splits in named.items():
        if splits or (file.size and _suffix(file.name) in suffixes and file.name[:6] != "cache-"):
            groups[splits].append(match.relative(file))
    *others, held_out = sorted(groups, key=lambda splits: ("train" not in splits, len(splits)))
    if others and held_out - {"train"}:
        is_named = "train" in others[0]
        raise DataError(
            f"{match.url} mixes {'training' if is_named else 'other'} files "
            f"({name_some(groups[others[0]])}) with held-out ones ({name_some(groups[held_out])}). "
            f"Choose with split= and a word from the names you want, or with a pattern. To read "
            "them all, pass a list of the files."
        )


def _of_split(matches: list[Match], split: str) -> set[File]:
    """Choose in each source by itself, or one that names its splits another way would be lost."""
    # Files that were named one by one count as their folder.
    sources: defaultdict[tuple[str, str], dict[File, str]] = defaultdict(dict)
    for match in matches:
        paths = sources[match.store.url(match.root), match.root.rpartition("/")[2]]
        paths.update((file, match.relative(file)) for file in match.files)
    chosen = {source: _having_word(paths, source[1], split) for source, paths in sources.items()}
    if not any(chosen.values()):
        every = [path for paths in sources.values() for path in paths.values()]
        raise DataError(
            f"No file or subfolder has the word {split!r} in its name. There are "
            f"{name_some(every)}. Pass a word from these as split, or leave it out."
        )
    for (url, folder), paths in sources.items():
        is_left_out = split.lower() in SPLIT_OF and not chosen[url, folder]
        if is_left_out and not splits_in("/".join([folder, *paths.values()])):
            raise DataError(
                f"{url} names no split, so split={split!r} would leave all of it out. Remove it "
                "from the list, or choose the files with patterns and pass no split."
            )
    return {file for files in chosen.values() for file in files}


def _spellings(split: str) -> tuple[str, ...]:
    return SPELLINGS.get(SPLIT_OF.get(split.lower(), ""), (split,))


def _having_word(paths: dict[File, str], folder: str, split: str) -> list[File]:
    # Failing all else, the folder that the user named may itself be the split.
    for names in (paths, {file: f"{folder}/{path}" for file, path in paths.items()}):
        for words in ((split,), _spellings(split)):
            if chosen := [file for file, name in names.items() if has_word(name, words)]:
                _refuse_ambiguous([names[file] for file in chosen], split, words)
                return chosen
    return []


def _refuse_ambiguous(paths: list[str], split: str, words: tuple[str, ...]) -> None:
    if split.lower() not in SPLIT_OF:
        return
    others = tuple(word for word in SPLIT_OF if word not in _spellings(split.lower()))
    rivals = [path for path in paths if has_word(_deciding_name(path), others)]
    # A word in every name, as in test_data_train_0.bin, is a prefix and tells no files apart.
    in_prefix = len(rivals) == len(paths) and all(
        has_word(_deciding_name(path), words) for path in paths
    )
    if rivals and not in_prefix:
        raise DataError(
            f"split={split!r} is ambiguous: the path of {name_some(rivals)} names another split "
            "too. Choose the files with a pattern or a list instead."
        )
