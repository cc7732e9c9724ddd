"""Chooses which of the files that a source names are shards of the wanted split."""

import logging
import re
from pathlib import PurePosixPath

from streamtok.errors import DataError, name_some
from streamtok.storage import File, Match

_log = logging.getLogger("streamtok")

_VALIDATION = ("val", "valid", "validation")
_HELD_OUT = (*_VALIDATION, "test")
_SPLITS = ("train", *_HELD_OUT)
_STRAY_SUFFIXES = re.compile(
    r"\.(md|rst|txt|html|pdf|png|jpe?g|jsonl?|ya?ml|toml|ini|cfg|[ct]sv|log|out|err|py|pyc|ipynb|sh"
    r"|pkl|pickle|model|vocab|tiktoken|lock|md5|sha1|sha256|crc)$|~$",
    re.IGNORECASE,
)
_STRAY_NAMES = re.compile(
    r"(README|LICEN[CS]E|NOTICE|Makefile|Thumbs\.db|_SUCCESS|(MD5|SHA\d+)SUMS)(\..*)?",
    re.IGNORECASE,
)


def select_files(matches: list[Match], split: str | None) -> list[File]:
    """Return the candidates for shards. Sidecars stay in, for the formats to claim."""
    found = [(match, file) for match in matches for file in _without_strays(match)]
    if split is None:
        for match in matches:
            _refuse_mixed_splits(match)
        files = [file for _, file in found]
    else:
        files = _of_split(found, split)
    seen: set[tuple[str, str]] = set()
    for file in files:
        if (key := (file.store.protocol, file.path)) in seen:
            raise DataError(
                f"{file.url} is named twice, so its tokens would be trained on twice an epoch. "
                "Name it once, or use st.mix to give it more weight."
            )
        seen.add(key)
    return files


def _is_stray(match: Match, file: File) -> bool:
    if match.kind == "file":
        return False
    names = match.relative(file).split("/")
    if any(name.startswith(".") or name in ("__MACOSX", "__pycache__") for name in names):
        return True
    # A pattern such as *.txt asks for such files by name.
    if match.kind == "glob" and _STRAY_SUFFIXES.search(match.path):
        return False
    return bool(_STRAY_SUFFIXES.search(file.name) or _STRAY_NAMES.fullmatch(file.name))


def _without_strays(match: Match) -> list[File]:
    files = [file for file in match.files if not _is_stray(match, file)]
    ignored = [match.relative(file) for file in match.files if _is_stray(match, file)]
    if not files and ignored:
        raise DataError(
            f"{match.url} holds no token files, only {name_some(ignored)}. If those are shards, "
            f"name them or use a pattern such as *{PurePosixPath(ignored[0]).suffix}."
        )
    if not files:
        raise DataError(
            f"No file matches {match.url}. Check the path, and that the data is there and can "
            "be seen from this machine."
        )
    if ignored:
        _log.debug("Not reading as shards, in %s: %s", match.url, name_some(ignored))
    return files


def _has_word(name: str, words: tuple[str, ...]) -> bool:
    alternatives = "|".join(map(re.escape, words))
    edge = "[a-z0-9]" if words[0][-1].isdigit() else "[a-z]"
    return bool(re.search(rf"(?<![a-z])({alternatives})(?!{edge})", name, re.IGNORECASE))


def _deciding_name(relative_path: str) -> str:
    """The innermost name that speaks of a split: test_run/train.bin is training data."""
    names = reversed(relative_path.split("/"))
    return next((name for name in names if _has_word(name, _SPLITS)), "")


def _refuse_mixed_splits(match: Match) -> None:
    paths = [match.relative(file) for file in match.files if not _is_stray(match, file)]
    names = {path: _deciding_name(path) for path in paths}
    held_out = [path for path in paths if _has_word(names[path], _HELD_OUT)]
    train = [path for path in paths if _has_word(names[path], ("train",))]
    if held_out and train and set(held_out) != set(train):
        raise DataError(
            f"{match.url} mixes training files ({name_some(train)}) with held-out ones "
            f'({name_some(held_out)}). Choose with split="train", or the word for the other part.'
        )


def _of_split(found: list[tuple[Match, File]], split: str) -> list[File]:
    paths = [match.relative(file) for match, file in found]
    # Failing all else, the folder that the user named may itself be the split.
    in_root = [f"{m.root.rpartition('/')[2]}/{p}" for (m, _), p in zip(found, paths, strict=True)]
    spellings = [(split,), _VALIDATION] if split.lower() in _VALIDATION else [(split,)]
    for names in (paths, in_root):
        for words in spellings:
            chosen = [index for index, name in enumerate(names) if _has_word(name, words)]
            if chosen:
                _refuse_ambiguous([names[index] for index in chosen], words)
                return [found[index][1] for index in chosen]
    raise DataError(
        f"No file or subfolder has the word {split!r} in its name. There are {name_some(paths)}. "
        "Pass a word from these as split, or leave it out."
    )


def _refuse_ambiguous(paths: list[str], words: tuple[str, ...]) -> None:
    if words[0].lower() not in _SPLITS:
        return
    others = tuple(word for word in _SPLITS if word not in (*words, words[0].lower()))
    rivals = [path for path in paths if _has_word(_deciding_name(path), others)]
    # A word in every name, as in test_data_train_0.bin, is a prefix and tells no files apart.
    in_prefix = len(rivals) == len(paths) and all(
        _has_word(_deciding_name(path), words) for path in paths
    )
    if rivals and not in_prefix:
        raise DataError(
            f"split={words[0]!r} is ambiguous: the path of {name_some(rivals)} names another split "
            "too. Choose the files with a pattern or a list instead."
        )
