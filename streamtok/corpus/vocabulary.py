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
    distinct = {repr(item[1].get("vocabulary") or item[1].get("sha256")): item for item in recorded}
    for (here, one), (there, other) in combinations(distinct.values(), 2):
        if how := _disagreement(one, other):
            names = f"{one.get('name')!r} and {there} with {other.get('name')!r}"
            raise DataError(
                f"{printable(f'{here} was tokenized with {names}, {how}')}. Use one tokenizer, "
                "or to go on all the same, pass open_corpus check_tokenizer=False."
            )


def _from_its_file(record: Record) -> Record | None:
    """The first manifests have only the hash of the tokenizer's file, which may still be here."""
    with suppress(OSError, ImportError, RuntimeError, ValueError):
        if not (path := Path(str(record.get("name"))).expanduser()).exists():
            from huggingface_hub import try_to_load_from_cache

            path = Path(str(try_to_load_from_cache(str(path), "tokenizer.json")))
        path = path / "tokenizer.json" if path.is_dir() else path
        text = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(text).hexdigest() == record.get("sha256"):
            return describe_vocabulary(text)
    return None


def _disagreement(one: Record, other: Record) -> str | None:
    ours, theirs = (record.get("vocabulary") or _from_its_file(record) for record in (one, other))
    if not (ours and theirs):  # Bytes, or a file that is gone.
        is_same = one.get("sha256") == other.get("sha256")
        return None if is_same else "whose ids are not known to mean the same"
    our_hashes = dict(group.split(":") for group in ours["ordinary"].split())
    their_hashes = dict(group.split(":") for group in theirs["ordinary"].split())
    shared = our_hashes.keys() & their_hashes.keys()
    if not shared or any(our_hashes[ids] != their_hashes[ids] for ids in shared):
        return "whose ids mean different things"
    for id, text in ours["added"].items():
        if theirs["added"].get(id, text) != text:
            return f"and id {id} means {text!r} in one but {theirs['added'][id]!r} in the other"
    return None


def _hash(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=4).hexdigest()
