"""Which files hold the data, in which format, and for which split. The rest are named."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from streamtok.errors import DataError
from streamtok.formats.layout import MANIFEST_SUFFIX, SHARD_FILE, SWAPPING_SUFFIX, UNFINISHED_SUFFIX
from streamtok.storage import File, Listing, Match, with_session
from streamtok.tokenizing.streams import COMPRESSIONS, opened

FORMATS = {
    **dict.fromkeys(("txt", "text", "md", "markdown", "rst"), "text"),
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "json"), "jsonl"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
}
SKIPPED_SUFFIX = ".skipped.jsonl"
_SUFFIXES = re.compile(rf"(?:\.(?P<format>\w+))??(?:\.(?P<compression>{'|'.join(COMPRESSIONS)}))?$")
_ABOUT = re.compile(r"(README|LICEN[CS]E|COPYING|NOTICE|_SUCCESS)(\.(md|txt|rst))?", re.IGNORECASE)
_NOTES = re.compile(r".*\.(md|markdown|rst)|(.*[\W_])?(notes?|about|info|changelog)\.txt", re.I)
_METADATA = re.compile(
    r"(state|(.*[._-])?(infos?|dataset_dict|meta|metadata|config|stats|manifest|schema))\.json",
    re.I,
)
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val")
SPLITS |= dict.fromkeys(("holdout", "heldout"), "val")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?:data)?(?:set|split)?(?![a-z])")
_EVERYDAY_WORDS = {"dev", "eval", "evaluation", "testing"}
"""Within a longer name, these name a split only beside a file that is named for another."""
_HUB_SHARD = re.compile(r"((?:train|test|validation)_\w+)-\d{5}-of-\d{5}.*")


@dataclass(frozen=True)
class Input:
    file: File
    format: str
    compression: str
    split: str | None = None
    """The split that its name or its folder gives it."""


def find_inputs(
    sources: list[Any], format: str | None, options: Mapping[str, Any] | None
) -> tuple[list[Input], dict[str, str]]:
    """Return the files to read, in the order given and then in natural order, and the others.

    The others come as a URL and why it is not read.
    """
    matches = with_session(lambda session: Listing(session, options).match_all(sources))
    inputs: list[Input] = []
    left_out: dict[str, str] = {}
    for match in matches:
        files = [file for file in match.files if match.kind == "file" or not _is_output(file)]
        reasons = _reasons_to_leave(match, files, format)
        left_out |= {file.url: reason for file, reason in reasons.items()}
        if not (wanted := [file for file in files if file not in reasons]):
            raise DataError(f"No file of text matches {match.url}. Check the path.")
        inputs += [_input(match, file, format) for file in wanted]
    seen: set[tuple[str, str]] = set()
    for file in (each.file for each in inputs):
        if (file.store.protocol, file.path) in seen:
            raise DataError(f"{file.url} is named twice. Name it once.")
        seen.add((file.store.protocol, file.path))
        left_out.pop(file.url, None)
    return _with_settled_splits(inputs), left_out


def _input(match: Match, file: File, format: str | None) -> Input:
    if (format := format or _format(file)) is None:
        raise DataError(
            f"The name of {file.url} does not say what it holds. Pass --format: jsonl for JSON, "
            "csv for a table with a header, parquet, arrow, or text to store it as it stands."
        )
    return Input(file, format, _suffix(file, "compression"), _split(match, file))


def _suffix(file: File, which: str) -> str:
    suffixes = _SUFFIXES.search(file.name.lower())
    return (suffixes and suffixes[which]) or ""


def _format(file: File) -> str | None:
    return FORMATS.get(_suffix(file, "format"))


def _is_output(file: File) -> bool:
    ours = (MANIFEST_SUFFIX, UNFINISHED_SUFFIX, SWAPPING_SUFFIX, SKIPPED_SUFFIX)
    return bool(SHARD_FILE.fullmatch(file.name)) or file.name.endswith(ours)


def _reasons_to_leave(match: Match, files: list[File], format: str | None) -> dict[File, str]:
    if match.kind == "file":
        return {}
    reasons: dict[File, str] = {}

    def leave(unwanted: list[File], reason: str) -> list[File]:
        reasons.update({file: reason for file in unwanted if file not in reasons})
        return [file for file in files if file not in reasons]

    leave([f for f in files if re.search(r"(^|/)(\.|~\$|__MACOSX/)", match.relative(f))], "hidden")
    leave(_not_in_saved_datasets(files), "not part of the saved dataset")
    rest = leave([f for f in files if _ABOUT.fullmatch(match.relative(f))], "about the data")
    metadata = [file for file in rest if _METADATA.fullmatch(file.name)]
    if any(map(_format, set(rest) - set(metadata))):
        rest = leave(metadata, "about the data")
    if match.kind == "glob" and not match.path.endswith(("*", "/")):  # It names a kind of file.
        return reasons
    if any(_format(file) == (format or _format(file) or "") for file in rest):
        rest = leave([f for f in rest if _format(f) != (format or _format(f) or "")], "other kind")

    if format is None and (records := [f for f in rest if _format(f) not in ("text", None)]):
        texts = [file for file in rest if _format(file) == "text"]
        notes = [f for f in texts if _NOTES.fullmatch(f.name) or _ABOUT.fullmatch(f.name)]
        is_minor = sum(f.size for f in texts) < sum(f.size for f in records) / 10
        # More than a few, and the text may well be the data, with a table that describes it.
        if is_minor or (notes == texts and len(notes) <= len(records) + 3):
            rest = leave(texts, "about the data")
    if format is None and len(kinds := {_format(file) or "" for file in rest}) > 1:
        raise DataError(
            f"{match.url} holds {' and '.join(sorted(kinds))} files. Choose with --format or a "
            "pattern, or name each kind."
        )
    return reasons


def _not_in_saved_datasets(files: list[File]) -> list[File]:
    """`save_to_disk` lists its files in state.json. Caches and older saves may lie beside them."""
    tables = {file.folder for file in files if file.name.endswith(".arrow")}
    listed: dict[str, set[str]] = {}
    for file in files:
        if file.name == "state.json" and file.folder in tables:
            with opened(file) as stream:
                saved = json.load(stream).get("_data_files", [])
            listed[file.folder] = {each["filename"] for each in saved}
    for folder, names in listed.items():
        if missing := names - {file.name for file in files if file.folder == folder}:
            raise DataError(f"{folder}/{min(missing)} is missing. Copy the dataset again.")
    return [file for file in files if file.name not in (listed.get(file.folder) or [file.name])]


def _split(match: Match, file: File) -> str | None:
    *folders, name = match.relative(file).split("/")
    if shard := _HUB_SHARD.fullmatch(name):
        return shard[1]
    if folders and any(each.name == "dataset_dict.json" for each in match.files[:64]):
        return SPLITS.get(folders[-1], re.sub(r"\W", "_", folders[-1]))
    if match.kind == "folder" and not folders and match.root.rpartition("/")[2] in SPLITS:
        folders = [match.root.rpartition("/")[2]]
    for part in [name, *reversed(folders)]:
        if word := _SPLIT_WORD.search(re.sub("(?<=[a-z])(?=[A-Z])", " ", part).lower()):
            return word[1]
    return None


def _with_settled_splits(inputs: list[Input]) -> list[Input]:
    """Keep the names of splits only where they are that, unlike a manual's page on testing."""
    words = [each.split for each in inputs if each.split]
    splits = {SPLITS.get(word, word) for word in words}
    # Those that are a file's whole name. Pages of a manual are not .txt files.
    names = (each.file.name.lower().split(".") for each in inputs)
    whole = {name[0] for name in names if name[0] in SPLITS and {"md", "rst"}.isdisjoint(name)}
    if all(each.format == "text" for each in inputs):
        is_split = len(splits) > 1 and (len(words) >= 0.6 * len(inputs) or "train" in whole)
    else:
        is_plain = (whole or {*words} - _EVERYDAY_WORDS) and len(words) < len(inputs)
        is_split = len(splits) > 1 or bool(is_plain)
    return [
        replace(each, split=SPLITS.get(each.split, each.split) if is_split and each.split else None)
        for each in inputs
    ]
