"""How one job turns records into ids. It pickles, and builds its engines where it is used."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from streamtok.errors import name_some
from streamtok.formats.layout import Manifest
from streamtok.formats.raw import checked_dtype
from streamtok.formats.support.columns import Documents
from streamtok.prepare.tokenizing import engines
from streamtok.prepare.tokenizing.chats import Chats, segments_of
from streamtok.prepare.tokenizing.conversations import COLUMNS, HEADINGS, kind_of
from streamtok.prepare.tokenizing.documents import (
    BadRecordError,
    Document,
    LeftOut,
    Prepared,
    cut,
    prepare_text,
    with_kept,
)
from streamtok.prepare.tokenizing.engines import Engine, Reference, split, without_context
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.tokenizing.readers import Reading
from streamtok.prepare.tokenizing.templates import Template
from streamtok.prepare.tokenizing.tokenizers import Specials, Tokenizer
from streamtok.prepare.writer.documents import with_edge


@dataclass(frozen=True)
class Recipe:
    options: Options
    tokenizer: Tokenizer
    kind: str | None = None
    """`text`, `conversations` or `pairs`, once the first records have shown which."""

    def __reduce__(self) -> Any:
        # Only templates need transformers, which takes a worker seconds to import.
        tokenizer = replace(self.tokenizer, loaded=None) if self.kind == "text" else self.tokenizer
        return Recipe, (self.options, tokenizer, self.kind)

    def for_records(self, head: list[Any]) -> "Recipe":
        options, records = self.options, [record for record in head if isinstance(record, Mapping)]
        recipe = replace(self, kind=kind_of(records, options.field, bool(self.chat_template)))
        if recipe.kind == "text" and (options.chat_template or options.train_on == "last"):
            raise ValueError(
                "chat_template and train_on are for conversations, but the first records hold "
                f"none. Their fields are: {name_some([*map(str, records[0] if records else [])])}."
            )
        if recipe.kind == "pairs" and options.train_on == "all":
            raise ValueError('Only the answers of a pair count. Leave out train_on="all".')
        return recipe

    def split_name(self, split: str | None) -> str:
        if self.options.one_split or split in (None, "train"):
            return self.options.name
        return self.options.val_name if split == "val" else str(split)

    def manifest(self, name: str) -> Manifest:
        prefix, _ = self.edges
        record = self.tokenizer.record() | {"vocab_size": self._highest_id + 1}
        if self.kind != "text" and self.chat_template:
            record["chat_template"] = self.chat_template
        return Manifest(
            name=name,
            dtype=self.dtype,
            eos_id=self.eos_id,
            bos_id=prefix[0] if prefix and self.kind == "text" else None,
            tokenizer=record | ({"distinct_sides": True} if self.kind == "pairs" else {}),
            pairs=self.kind == "pairs",
        )

    @cached_property
    def eos_id(self) -> int | None:
        if self.options.no_eos or self.options.eos_id is not None:
            return None if self.options.eos_id is None else int(self.options.eos_id)
        if self.tokenizer.eos_id is None and self.tokenizer.spec:
            special = [f"{id} ({token})" for id, token in self.tokenizer.special_tokens.items()]
            raise ValueError(
                f"{self.tokenizer.name!r} does not say which token ends a document. Pass eos_id= "
                f"or no_eos=True. Its special tokens are: {name_some(special, 8) or 'none'}."
            )
        return self.tokenizer.eos_id

    @cached_property
    def edges(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids before and after each text."""
        bos_id, eos_id = self.options.bos_id, self.eos_id
        prefix = self.tokenizer.prefix if bos_id is None else (int(bos_id),)
        others = [id for id in self.tokenizer.suffix if id not in (self.tokenizer.eos_id, eos_id)]
        return () if self.options.no_bos else prefix, () if eos_id is None else (*others, eos_id)

    @cached_property
    def _highest_id(self) -> int:
        # Separators may be ids that the user has added beyond the tokenizer's own.
        return max([self.tokenizer.vocab_size - 1, *self.edges[0], *self.edges[1]])

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """A tokenizer may have several, by name."""
        return self.options.chat_template or getattr(self.tokenizer.loaded, "chat_template", None)

    @cached_property
    def dtype(self) -> str:
        given = self.options.dtype
        for name in ["uint8", "uint16", "uint32"] if given is None else [checked_dtype(given).name]:
            if self._highest_id <= np.iinfo(name).max:
                return name
        raise ValueError(f"{name} cannot hold ids up to {self._highest_id:,}. Change dtype=.")

    @cached_property
    def reading(self) -> Reading:
        options = self.options
        headings, others = ((), ()) if self.kind == "text" else (HEADINGS, COLUMNS)
        names = options.field or ("text", *headings)
        needed = [*names, *options.keep, *others]
        end_id = self.tokenizer.eos_id if options.eos_id is None else options.eos_id
        return Reading(
            encoding=options.encoding,
            per_line=options.per_line,
            separator=None if end_id is None else self.tokenizer.special_tokens.get(end_id),
            headings=frozenset(names),
            columns=frozenset([*needed, *(name.partition(".")[0] for name in needed)]),
            cut=lambda stretches: cut(stretches, self.reference.encode),
        )

    def encode(self, documents: list[Document], engine: Engine) -> Documents:
        """Return their ids, with the tokens around each text and the mask of what is learnt."""
        texts, dropped, starts, ends, *_ = zip(*documents, strict=True)
        if self.kind == "text":
            encoded = Documents(*without_context(engine.encode([*texts]), np.array(dropped)))
        else:
            encoded = _masked(documents, engine, self.reference)
        encoded = encoded._replace(tokens=encoded.tokens.astype(self.dtype, copy=False))
        encoded = with_edge(encoded, self.edges[1], at_end=True, wanted=ends, is_learnt=True)
        encoded = with_edge(encoded, self.edges[0], at_end=False, wanted=starts)
        return _with_equal_prompts(encoded) if self.kind == "pairs" else encoded

    def prepare(self, record: Any) -> Prepared | LeftOut:
        """Return what to store of a record. Raises `BadRecordError`."""
        if isinstance(record, LeftOut):
            return record
        if isinstance(record, BadRecordError):
            raise record
        try:
            if self.kind == "text":
                encode = self.reference.encode
                prepared = prepare_text(record, self.options.field, self._specials, encode)
            else:
                prepared = self._chats.prepare(record)
        except UnicodeError:
            raise BadRecordError("has half of a \\u pair, or needs another encoding=") from None
        if isinstance(prepared, LeftOut) or not self.options.keep:
            return prepared
        return with_kept(prepared, record, self.options.keep)

    @cached_property
    def _chats(self) -> Chats:
        template = Template(self.tokenizer, self.options.chat_template)
        return Chats(template, self.options, are_pairs=self.kind == "pairs")

    @cached_property
    def _specials(self) -> Specials:
        if self.kind != "text":
            return self._chats.specials
        return Specials(self.tokenizer.special_tokens, parse=self.options.special_tokens == "parse")

    @cached_property
    def reference(self) -> Engine:
        spec = self.tokenizer.spec
        return Reference(self._specials.respelt(spec)) if spec else engines.Bytes()

    @cached_property
    def fastest(self) -> Engine:
        return engines.fastest(self.reference)


def _masked(documents: list[Document], engine: Engine, reference: Engine) -> Documents:
    """A token counts if any of its characters does."""
    found = {} if isinstance(engine, Reference) else _by_segments(documents, engine)
    if isinstance(reference, Reference):  # Bytes can be cut anywhere, so they leave no rest.
        rest = [number for number in range(len(documents)) if number not in found]
        offsets = reference.offsets([documents[number].text for number in rest])
        for number, (ids, spans) in zip(rest, offsets, strict=True):
            first = np.searchsorted(documents[number].switches, spans[:, 0], "right")
            last = np.searchsorted(documents[number].switches, spans[:, 1], "left")
            found[number] = np.array(ids, np.uint32), (first % 2 == 1) | (last > first)
    all_ids, masks = zip(*(found[number] for number in range(len(documents))), strict=True)
    return Documents(np.concatenate(all_ids), np.array([*map(len, all_ids)]), np.concatenate(masks))


def _by_segments(documents: list[Document], engine: Engine) -> dict[int, tuple[Any, Any]]:
    """Return the ids and mask of each document that gives the same ids when cut at its switches."""
    segments = [segments_of(document.text, document.switches) for document in documents]
    all_ids = iter(split(*engine.encode([*chain.from_iterable(segments)])))
    found = {}
    for number, whole in enumerate(split(*engine.encode([each.text for each in documents]))):
        ids = [*islice(all_ids, len(segments[number]))]
        if whole.tobytes() == np.concatenate(ids).tobytes():
            found[number] = whole, (np.arange(len(ids)) % 2 == 1).repeat([*map(len, ids)])
    return found


def _with_equal_prompts(encoded: Documents) -> Documents:
    """Where one answer's first token reaches into the prompt, both are scored from there."""
    assert encoded.mask is not None
    masks = split(encoded.mask, encoded.lengths)
    for pair in zip(masks[::2], masks[1::2], strict=True):
        firsts = [int(mask.argmax()) for mask in pair]
        for mask, first in zip(pair, firsts, strict=True):
            mask[min(firsts) : first] = True
    return encoded
