"""Whether the tokenizers that manifests record give each id the same meaning.

Two files of one tokenizer often differ: an instruct model renames reserved ids and adds a few. So
a manifest describes the vocabulary itself, in a form that can be compared part by part.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any, TypeAlias

from streamtok.errors import DataError, printable

Record: TypeAlias = dict[str, Any]
"""A manifest's `tokenizer`: `name`, `vocab_size`, `sha256` and, in later ones, `vocabulary`."""

_GROUP_IDS = 1024
_RESERVED = re.compile(r"reserved|unused|placeholder|dummy|(control|extra|special)_?\d", re.I)


def describe_vocabulary(tokenizer_json: str | bytes) -> Record:
    """Return a record's `vocabulary`, given the text of a `tokenizer.json`.

    It has the added tokens by id. For each group of the other ids it has two short hashes: of
    which ids those are, and of their tokens.
    """
    fields = json.loads(tokenizer_json)
    added = {token["id"]: token["content"] for token in fields.get("added_tokens") or ()}
    vocab = fields["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {entry[0]: id for id, entry in enumerate(vocab)}
    groups: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for token, id in sorted(ids.items(), key=lambda item: item[1]):
        if id not in added:
            groups[id // _GROUP_IDS][id] = token
    return {
        "ordinary": " ".join(f"{_hash([*group])}:{_hash(group)}" for group in groups.values()),
        "added": {str(id): text for id, text in added.items() if not _RESERVED.search(text)},
    }


def require_one_vocabulary(recorded: Iterable[tuple[str, Record]]) -> None:
    """Raise if any two of these records disagree. Each comes with a name for its data."""
    distinct: dict[str, tuple[str, Record]] = {}
    for where, record in recorded:
        meaning = record.get("vocabulary") or record.get("sha256")
        distinct.setdefault(repr(meaning), (where, record))
    if len(distinct) < 2:
        return
    known = [(where, record, _vocabulary(record)) for where, record in distinct.values()]
    for (here, one, ours), (there, other, theirs) in combinations(known, 2):
        if one.get("sha256") != other.get("sha256") or (ours and theirs):
            how = _disagreement(ours, theirs) if ours and theirs else _doubt(one, other)
            if how:
                raise DataError(
                    printable(
                        f"{here} was tokenized with {one.get('name')!r} and {there} with "
                        f"{other.get('name')!r}, {how}. Use one tokenizer for both. If this is "
                        "meant, or to resume a run that began so, pass open_corpus "
                        "check_tokenizer=False."
                    )
                )


def _disagreement(one: Record, other: Record) -> str | None:
    ours, theirs = _hashes_by_group(one), _hashes_by_group(other)
    shared = ours.keys() & theirs.keys()
    if not shared or any(ours[ids] != theirs[ids] for ids in shared):
        return "whose ids mean different things"
    for id, text in one["added"].items():
        if other["added"].get(id, text) != text:
            return f"and id {id} means {text!r} in one but {other['added'][id]!r} in the other"
    return None


def _hashes_by_group(vocabulary: Record) -> dict[str, str]:
    return dict(group.split(":") for group in vocabulary["ordinary"].split())


def _doubt(one: Record, other: Record) -> str:
    if "bytes" in (one.get("name"), other.get("name")):
        return "whose ids mean different things"
    return "whose files differ, and are not both here to show that their ids mean the same"


def _vocabulary(record: Record) -> Record | None:
    """The first manifests have only the hash of the tokenizer's file, which may still be here."""
    if "vocabulary" in record:
        return record["vocabulary"]
    with suppress(OSError, ImportError, ValueError):
        path = Path(str(record.get("name"))).expanduser()
        if not path.exists():
            from huggingface_hub import try_to_load_from_cache

            path = Path(str(try_to_load_from_cache(str(path), "tokenizer.json")))
        path = path / "tokenizer.json" if path.is_dir() else path
        if path.is_file():
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == record.get("sha256"):
                    return describe_vocabulary(path.read_bytes())
    return None


def _hash(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=4).hexdigest()
