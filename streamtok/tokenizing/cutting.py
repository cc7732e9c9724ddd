"""Cuts long text into pieces that can be tokenized apart and still give the same ids.

A tokenizer needs about a hundred bytes for each character of a text, and one core. So we cut
where the ids of the text before the cut do not depend on the text after it, and tokenize each
piece behind a little of what came before, whose ids are then dropped.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streamtok.tokenizing.sources import Text
from streamtok.tokenizing.tokenizers import Tokenizer

PIECE_CHARS = 1 << 16
MAX_DOCUMENT_PIECES = 128
_CONTEXT_CHARS = 128
_WORD_END = re.compile(r"(?<=\S)\s")
_TRIES = 16


class Document(NamedTuple):
    """One entry of the index: a text, or about 8 million characters of a longer one."""

    pieces: list[str]
    dropped: list[int]
    """How many of each piece's first ids belong to the piece before."""
    starts_text: bool = True
    ends_text: bool = True


def documents_of(text: Text, tokenizer: Tokenizer) -> Iterable[Document]:
    """Return no document for an empty text, and several only for a very long one."""
    if not isinstance(text, str):
        return _long_documents(text, tokenizer)
    if len(text) <= PIECE_CHARS:
        return [Document([text], [0])] if text else []
    stretches = (text[at : at + PIECE_CHARS] for at in range(0, len(text), PIECE_CHARS))
    return _long_documents(stretches, tokenizer)


def _long_documents(stretches: Iterator[str], tokenizer: Tokenizer) -> Iterator[Document]:
    document = Document([], [])
    for piece, dropped in _pieces(stretches, tokenizer):
        if len(document.pieces) == MAX_DOCUMENT_PIECES:
            yield document._replace(ends_text=False)
            document = Document([], [], starts_text=False)
        document.pieces.append(piece)
        document.dropped.append(dropped)
    if document.pieces:
        yield document


def _pieces(stretches: Iterator[str], tokenizer: Tokenizer) -> Iterator[tuple[str, int]]:
    text, dropped = "", 0
    for stretch in stretches:
        text, start = text + stretch, 0
        while len(text) - start > PIECE_CHARS + _CONTEXT_CHARS:
            cut, context_ids = _find_cut(text, start + PIECE_CHARS, tokenizer)
            yield text[start:cut], dropped
            start, dropped = (cut - _CONTEXT_CHARS if context_ids else cut), context_ids
        text = text[start:]
    if text:
        yield text, dropped


def _find_cut(text: str, latest: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """Return a place to cut, and the number of ids in its context, or 0 if no place is clean."""
    word_ends = [end.start() for end in _WORD_END.finditer(text, latest - 1024, latest)]
    for cut in [*reversed(word_ends[-_TRIES:]), *range(latest, latest - _TRIES, -1)]:
        before, after = text[cut - _CONTEXT_CHARS : cut], text[cut : cut + _CONTEXT_CHARS]
        ids, (count, _) = tokenizer.encode([before, before + after])
        if count and np.array_equal(ids[:count], ids[count : 2 * count]):
            return cut, int(count)
    return latest, 0
