"""Tokenizers behind one small interface: Hugging Face's, by name or path, and plain bytes."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError, StreamtokError, printable

Encoded: TypeAlias = tuple[NDArray[Any], NDArray[np.int64]]
"""The ids of several texts back to back, and how many each has."""


@dataclass(frozen=True)
class Tokenizer:
    name: str
    vocab_size: int
    sha256: str
    eos_id: int | None
    """The id that ends a document, if the tokenizer's files leave no doubt."""
    special_tokens: dict[int, str]
    encode: Callable[[list[str]], Encoded]
    """Adds no token of its own, and never truncates or pads."""
    decode: Callable[[Sequence[int]], str]

    def text_of(self, ids: Sequence[int], *separators: int | None) -> str:
        """Decode a corpus's ids. Only its separators may lie outside the vocabulary."""
        for id in ids:
            if id not in separators and not 0 <= id < self.vocab_size:
                raise DataError(
                    f"The corpus holds the id {id}, but {self.name!r} has only "
                    f"{self.vocab_size:,} tokens. Check --tokenizer and --dtype."
                )
        return self.decode(ids)


def load_tokenizer(name: str) -> Tokenizer:
    """Load `bytes`, a `tokenizer.json`, a folder that holds one, or a name on the Hub.

    >>> load_tokenizer("bytes").encode(["hi", "é"])
    (array([104, 105, 195, 169], dtype=uint8), array([2, 2]))
    """
    if name == "bytes":
        return Tokenizer(name, 256, "", None, {}, _encode_bytes, _decode_bytes)
    try:
        import tokenizers
    except ImportError:
        raise StreamtokError(
            'Hugging Face tokenizers need an extra: pip install "streamtok[tokenize]".'
        ) from None
    try:
        path, config = _find_files(name)
        data = path.read_bytes()
        backend = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        end = json.loads(config.read_bytes()).get("eos_token") if config else None
    except Exception as error:  # The library raises plain Exception.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(
            f"Could not load the tokenizer {name!r}: {printable(reason)}. Pass a tokenizer.json, a "
            "folder that holds one, a name on the Hugging Face Hub, or bytes."
        ) from error

    # A tokenizer's file may carry the settings of whoever saved it.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None

    def encode(texts: list[str]) -> Encoded:
        ids = [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return np.fromiter(chain.from_iterable(ids), np.uint32, int(lengths.sum())), lengths

    added = backend.get_added_tokens_decoder()
    special = {id: token.content for id, token in sorted(added.items()) if token.special}
    end = end.get("content") if isinstance(end, dict) else end
    sole_special_id = next(iter(special)) if len(special) == 1 else None
    return Tokenizer(
        name=name,
        vocab_size=max(backend.get_vocab().values(), default=0) + 1,
        sha256=hashlib.sha256(data).hexdigest(),
        eos_id=backend.token_to_id(end) if isinstance(end, str) else sole_special_id,
        special_tokens=special,
        encode=encode,
        decode=lambda ids: backend.decode(list(ids), skip_special_tokens=False),
    )


def _find_files(name: str) -> tuple[Path, Path | None]:
    """Return the tokenizer's file, and its configuration if it has one."""
    path = Path(name).expanduser()
    if path.exists() or path.suffix == ".json" or name.startswith(("/", ".", "~")):
        path = path / "tokenizer.json" if path.is_dir() else path
        config = path.with_name("tokenizer_config.json")
        return path, config if config.is_file() else None

    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(name, "tokenizer.json"))
    try:
        return path, Path(hf_hub_download(name, "tokenizer_config.json"))
    except Exception:  # Without it the end token is either beyond doubt or asked for.
        return path, None


def _encode_bytes(texts: list[str]) -> Encoded:
    encoded = [text.encode() for text in texts]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    return np.frombuffer(b"".join(encoded), np.uint8), lengths


def _decode_bytes(ids: Sequence[int]) -> str:
    return bytes(id for id in ids if id < 256).decode(errors="replace")
