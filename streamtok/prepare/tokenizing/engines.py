"""Text to ids: with the tokenizers library, or with gigatoken while a sample of it agrees."""

import json
import logging
import os
import random
import re
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_log = logging.getLogger("streamtok")

PIECE_CHARS = 1 << 16
"""The library needs one core for a text, and about a hundred bytes for each character."""
SAMPLED_SHARE = 1 / 2000
"""The reference is some fifty times slower, so this much costs a few percent."""
_FIRST_SAMPLE_CHARS = 1 << 17
_SAMPLE_CHARS = 2048
_RENEW_STEPS = 384
"""gigatoken keeps each word that a thread has met, so it is replaced after this much text."""
_FIRST_YOUNG = 0x530
"""Unicode has long had all the characters before this one."""
_RECLASSED = "\u0295"
"""But this one was a lower-case letter until Unicode 17."""
_RARE_SCRIPTS = slice(0x10000, 0x1D000)
"""Recent pairs that normalizing joins into one letter lie here. No trial of one half finds them."""
_TRIAL = "{0}'s a{0}b {0}Aa 1{0}2 {0}.\n\n{0} a\u0345{0} a{0}\u0334"
"""A character among letters, digits, and the marks that normalizing puts last and first."""
_HARD_TEXT = (
    "Don't I'LL  naïve nai\u0308ve \ufb01 \u017f\u0130 1234567 \u0663\u0664 \u00bd x\u00b2 "
    "日本語、한국어 Привет नमस्ते สวัสดี مرحبا 👩\u200d💻\u00a0\u2028\u3000\x85\t a\r\n\n  1\n    }); "
)
Encoded: TypeAlias = tuple[NDArray[Any], NDArray[np.int64]]
"""The ids of several texts back to back, and how many each has."""
Encode: TypeAlias = Callable[[list[str]], Encoded]

_CONTEXT_CHARS = 128
_WORD_END = re.compile(r"(?<=\S)\s")
_TRIES = 16


def step_chars() -> int:
    """Return how much text keeps all of the library's threads busy for a moment."""
    threads = os.environ.get("RAYON_NUM_THREADS", "")
    return min((threads.isdigit() and int(threads)) or os.cpu_count() or 1, 64) << 18


class MismatchError(Exception):
    """The fast engine gave other ids than the reference."""


class Bytes:
    name = "bytes"

    def encode(self, texts: list[str]) -> Encoded:
        encoded = [text.encode() for text in texts]
        return np.frombuffer(b"".join(encoded), np.uint8), np.fromiter(map(len, encoded), np.int64)


class Reference:
    """The tokenizers library, which is what `AutoTokenizer` runs."""

    name = "tokenizers"

    def __init__(self, spec: str) -> None:
        import tokenizers

        self.spec, self._backend = spec, tokenizers.Tokenizer.from_str(spec)
        self.is_bpe = isinstance(self._backend.model, tokenizers.models.BPE)
        self.normalizes = self._backend.normalizer is not None
        if isinstance(self._backend.model, tokenizers.models.Unigram):
            # Its JSON parser rounds the last digit of a score, which breaks ties another way.
            model = json.loads(spec)["model"]
            self._backend.model = tokenizers.models.Unigram(
                [*map(tuple, model["vocab"])], model["unk_id"], model["byte_fallback"]
            )

    def encode(self, texts: list[str]) -> Encoded:
        by_text = [[*pieces([text], PIECE_CHARS, self._encode)] or [("", 0)] for text in texts]
        piece_texts, dropped = zip(*chain.from_iterable(by_text), strict=True)
        # The library's results are large, so it is given a little at a time.
        steps = np.cumsum([*map(len, piece_texts)]) // (2 * step_chars())
        edges = [0, *np.flatnonzero(np.diff(steps)) + 1, len(piece_texts)]
        encoded = (self._encode([*piece_texts[start:stop]]) for start, stop in pairwise(edges))
        ids, piece_lengths = map(np.concatenate, zip(*encoded, strict=True))
        ids, piece_lengths = without_context((ids, piece_lengths), np.array(dropped))
        last_pieces = np.cumsum([*map(len, by_text)]) - 1
        return ids, np.diff(np.cumsum(piece_lengths)[last_pieces], prepend=0)

    def offsets(self, texts: list[str]) -> list[tuple[list[int], NDArray[Any]]]:
        encodings = self._backend.encode_batch(texts)
        return [(text.ids, np.array(text.offsets).reshape(-1, 2)) for text in encodings]

    def _encode(self, texts: list[str]) -> Encoded:
        ids = [encoding.ids for encoding in self._backend.encode_batch_fast(texts)]
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return np.fromiter(chain.from_iterable(ids), np.uint32, int(lengths.sum())), lengths


def fastest(reference: "Engine") -> "Engine":
    """Return gigatoken's version of a tokenizer, if it has one."""
    if not (isinstance(reference, Reference) and reference.is_bpe):
        return reference
    try:
        engine = Fast(reference)
        added = [token["content"] for token in json.loads(reference.spec)["added_tokens"]]
        engine.encode([_HARD_TEXT, *(f"{token}a {token} b\n{token}\n" for token in added[:300])])
    except (ValueError, RuntimeError, MismatchError) as error:
        _log.info("gigatoken does not take this tokenizer: %s.", error)
        return reference
    return engine


class Fast:
    """gigatoken. `encode` raises `MismatchError` if a sample differs from the reference."""

    name = "gigatoken"

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._spec, self._first_stand_in = _with_every_byte(reference.spec)
        self._backend = self._load()
        self._lock = threading.Lock()
        self._random = random.Random(0)
        self._owed_chars: float = _FIRST_SAMPLE_CHARS
        self._num_chars = 0
        self._is_tried, self._differs = np.zeros((2, 0x110000), np.bool_)
        if reference.normalizes:
            self._is_tried[_RARE_SCRIPTS] = self._differs[_RARE_SCRIPTS] = True

    def encode(self, texts: list[str]) -> Encoded:
        num_chars = sum(map(len, texts))
        with self._lock:
            if self._num_chars > _RENEW_STEPS * step_chars():
                self._backend, self._num_chars = self._load(), 0
            self._num_chars += num_chars
            sample = self._sample(texts, num_chars)
        ids, lengths = self._encode(texts)
        unusual = {number: text for number, text in enumerate(texts) if not text.isascii()}
        doubtful = set()
        if self._doubts("".join(unusual.values())):  # Rarely, and asking costs more than the text.
            doubtful = {number for number, text in unusual.items() if self._doubts(text)}
        stand_ins = np.flatnonzero(ids >= self._first_stand_in)
        doubtful.update(np.searchsorted(np.cumsum(lengths), stand_ins, "right").tolist())
        if doubtful:
            ids_by_text = split(ids, lengths)
            for number in doubtful:
                ids_by_text[number] = self._reference.encode([texts[number]])[0]
            ids, lengths = np.concatenate(ids_by_text), np.array([*map(len, ids_by_text)])
        ends = np.cumsum(lengths)
        for number in sample:
            self._compare(texts[number], ids[ends[number] - lengths[number] : ends[number]])
        return ids, lengths

    def _load(self) -> Any:
        import gigatoken

        return gigatoken.Tokenizer.from_json(self._spec)

    def _encode(self, texts: list[str]) -> Encoded:
        layout = self._backend.encode_batch(texts).layout
        return layout.content.data, np.diff(layout.offsets.data)

    def _sample(self, texts: list[str], num_chars: int) -> set[int]:
        self._owed_chars += num_chars * SAMPLED_SHARE
        sample: set[int] = set()
        while self._owed_chars > 0 and len(sample) < len(texts):
            # Of a few at random, one that is not ASCII: that is where tokenizers tend to differ.
            drawn = self._random.choices(range(len(texts)), k=2)
            if (number := min(drawn, key=lambda number: texts[number].isascii())) not in sample:
                self._owed_chars -= 64 + min(len(texts[number]), _SAMPLE_CHARS)
                sample.add(number)
        return sample

    def _compare(self, text: str, ids: NDArray[Any]) -> None:
        if len(text) > _SAMPLE_CHARS:
            start = self._reference.encode([text[:_SAMPLE_CHARS]])[0][:-16]
            if np.array_equal(start, ids[: len(start)]):
                return  # Otherwise the cut may be to blame, so the whole text decides.
        if not np.array_equal(self._reference.encode([text])[0], ids):
            raise MismatchError(f"its ids differ for the text that starts {text[:40]!r}")

    def _doubts(self, text: str) -> bool:
        """Whether it has a character that the engines' versions of Unicode treat differently."""
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        codes = codes[codes >= _FIRST_YOUNG]
        for code in set(codes[~self._is_tried[codes]].tolist()):
            if unicodedata.ucd_3_2_0.category(char := chr(code)) == "Cn":
                trial = [_TRIAL.format(char)]
                fast_ids, right_ids = self._encode(trial)[0], self._reference.encode(trial)[0]
                self._differs[code] = not np.array_equal(fast_ids, right_ids)
            self._is_tried[code] = True
        return _RECLASSED in text or bool(self._differs[codes].any())


Engine: TypeAlias = Bytes | Reference | Fast


def _with_every_byte(spec: str) -> tuple[str, int]:
    """gigatoken wants a token for each byte. Add stand-ins for those that a vocabulary lacks.

    Returns the first of their ids. Text that holds such a byte is left to the reference.
    """
    from tokenizers.pre_tokenizers import ByteLevel

    fields = json.loads(spec)
    vocab = fields["model"]["vocab"]
    first = max([*vocab.values(), *(token["id"] for token in fields["added_tokens"])]) + 1
    if '"ByteLevel"' in json.dumps(fields["pre_tokenizer"]):
        missing = sorted(set(ByteLevel.alphabet()) - vocab.keys())
        vocab |= {byte: first + number for number, byte in enumerate(missing)}
    return json.dumps(fields), first


def pieces(stretches: Iterable[str], chars: int, encode: Encode) -> Iterator[tuple[str, int]]:
    """Yield pieces of about `chars`, each with how many of its first ids are the last piece's.

    We cut where the ids of the text before the cut do not depend on the text after it, and tokenize
    each piece behind a little of what came before, whose ids are then dropped.
    """
    text, dropped = "", 0
    for stretch in stretches:
        text += stretch
        start = 0
        while len(text) - start > chars + _CONTEXT_CHARS:
            cut, context_ids = _find_cut(text, start + chars, encode)
            yield text[start:cut], dropped
            start, dropped = (cut - _CONTEXT_CHARS if context_ids else cut), context_ids
        text = text[start:]
    if text:
        yield text, dropped


def without_context(encoded: Encoded, dropped: NDArray[np.int64]) -> Encoded:
    """Drop the first ids of each piece.

    >>> without_context((np.array([1, 2, 2, 3]), np.array([2, 2])), np.array([0, 1]))
    (array([1, 2, 3]), array([2, 1]))
    """
    ids, counts = encoded
    if dropped.any():
        runs = np.column_stack([dropped, counts - dropped]).ravel()
        ids = ids[np.tile([False, True], len(counts)).repeat(runs)]
    return ids, counts - dropped


def split(values: NDArray[Any], lengths: NDArray[np.int64]) -> list[NDArray[Any]]:
    return [values[start:stop] for start, stop in pairwise([0, *np.cumsum(lengths).tolist()])]


def _find_cut(text: str, latest: int, encode: Encode) -> tuple[int, int]:
    """Return a place to cut, and the number of ids in its context, or 0 if no place is clean."""
    word_ends = [end.start() for end in _WORD_END.finditer(text, latest - 1024, latest)]
    for cut in [*reversed(word_ends[-_TRIES:]), *range(latest, latest - _TRIES, -1)]:
        before, after = text[cut - _CONTEXT_CHARS : cut], text[cut : cut + _CONTEXT_CHARS]
        (before + after).encode()  # Half of a surrogate pair must raise a UnicodeError.
        ids, (count, _) = encode([before, before + after])
        if count and np.array_equal(ids[:count], ids[count : 2 * count]):
            return cut, int(count)
    return latest, 0
