"""How one job turns records into ids. It pickles, and builds its engines where it is used."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from streamtok.errors import name_some
from streamtok.formats.layout import Manifest
from streamtok.formats.raw import checked_dtype
from streamtok.prepare.tokenizing.chats import Chats
from streamtok.prepare.tokenizing.conversations import COLUMNS, HEADINGS, kind_of
from streamtok.prepare.tokenizing.documents import cut, kept_values, prepare_text
from streamtok.prepare.tokenizing.encoder import Encoder
from streamtok.prepare.tokenizing.engines import Bytes, Fast, Reference, fast_engine
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.tokenizing.records import BadRecordError, LeftOut, Prepared, Reading
from streamtok.prepare.tokenizing.specials import Specials
from streamtok.prepare.tokenizing.templates import Template
from streamtok.prepare.tokenizing.tokenizers import Tokenizer


@dataclass(frozen=True)
class Recipe:
    options: Options
    tokenizer: Tokenizer
    template: str | None
    """The text of the chat template that the options name, if they do."""
    kind: str | None = None
    """`text`, `conversations` or `pairs`, once the first records have shown which."""

    def __reduce__(self) -> Any:
        # Only templates need transformers, which takes a worker seconds to import.
        tokenizer = replace(self.tokenizer, loaded=None) if self.kind == "text" else self.tokenizer
        return Recipe, (self.options, tokenizer, self.template, self.kind)

    def for_records(self, head: list[Any]) -> "Recipe":
        records = [record for record in head if isinstance(record, Mapping)]
        recipe = replace(self, kind=kind_of(records, self.options.field, bool(self.chat_template)))
        if recipe.kind == "text" and (self.template or self.options.train_on == "last"):
            raise ValueError(
                "chat_template and train_on are for conversations, but the first records hold "
                f"none. Their fields are: {name_some([*map(str, records[0] if records else [])])}."
            )
        if recipe.kind == "pairs" and self.options.train_on == "all":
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
        return self.template or getattr(self.tokenizer.loaded, "chat_template", None)

    @cached_property
    def dtype(self) -> str:
        given = self.options.dtype
        for name in ["uint8", "uint16", "uint32"] if given is None else [checked_dtype(given).name]:
            if self._highest_id <= np.iinfo(name).max:
                return name
        raise ValueError(
            f"Ids go up to {self._highest_id:,}, which {name} cannot hold. Change dtype=."
        )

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
            cut=partial(cut, encode=self._encode),
        )

    def encoder(self, fast: bool) -> Encoder:
        engine = self._fast if fast else None
        return Encoder(self._reference, engine, self.dtype, *self.edges, str(self.kind))

    def prepare(self, record: Any) -> Prepared | LeftOut:
        """Return what to store of a record. Raises `BadRecordError`."""
        if isinstance(record, LeftOut):
            return record
        if isinstance(record, BadRecordError):
            raise record
        try:
            if self.kind == "text":
                prepared = prepare_text(record, self.options.field, self._specials, self._encode)
            else:
                prepared = self._chats.prepare(record)
        except UnicodeError:
            raise BadRecordError("has half of a \\u pair, or needs another encoding=") from None
        if isinstance(prepared, LeftOut) or not self.options.keep:
            return prepared
        kept = kept_values(record, self.options.keep)
        kept_bytes = ascii(kept).encode()
        checksums = [zlib.crc32(kept_bytes, checksum) for checksum in prepared.checksums]
        return prepared._replace(checksums=checksums, kept=kept)

    @cached_property
    def _chats(self) -> Chats:
        template = Template(self.tokenizer, self.template)
        return Chats(template, self.options, are_pairs=self.kind == "pairs")

    @cached_property
    def _specials(self) -> Specials:
        if self.kind != "text":
            return self._chats.specials
        return Specials(self.tokenizer.special_tokens, parse=self.options.special_tokens == "parse")

    @cached_property
    def _reference(self) -> Reference | Bytes:
        spec = self.tokenizer.spec
        return Reference(self._specials.respelt(spec)) if spec else Bytes()

    @cached_property
    def _fast(self) -> Fast | None:
        return fast_engine(self._reference)

    def _encode(self, texts: list[str]) -> Any:
        return self._reference.encode(texts)
