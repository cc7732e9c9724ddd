"""A model's tokenizer as `AutoTokenizer` loads it, or plain bytes, and its special tokens."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamtok.corpus.vocabulary import describe_vocabulary
from streamtok.errors import DataError, needing_extra, printable


@dataclass(frozen=True)
class Tokenizer:
    name: str
    vocab_size: int
    sha256: str = ""
    eos_id: int | None = None
    """The id that ends a document, if the tokenizer leaves no doubt."""
    special_tokens: dict[int, str] = field(default_factory=dict)
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    """What the tokenizer puts before and after each text by default."""
    spec: str = field(default="", repr=False)
    """A `tokenizer.json` that adds no token of its own, and never truncates or pads."""
    loaded: Any = field(default=None, repr=False)
    """The `transformers` tokenizer, or None for bytes."""

    def record(self) -> dict[str, Any]:
        """Return what a manifest says of it."""
        record = {"name": self.name, "vocab_size": self.vocab_size, "sha256": self.sha256}
        return record | ({"vocabulary": describe_vocabulary(self.spec)} if self.spec else {})

    def text_of(self, ids: Sequence[int], *separators: int | None) -> str:
        """Decode a corpus's ids. Only its separators may lie outside the vocabulary."""
        if beyond := [id for id in ids if id not in separators and not 0 <= id < self.vocab_size]:
            raise DataError(
                f"The corpus holds the id {beyond[0]}, but {self.name!r} has only "
                f"{self.vocab_size:,} tokens. Check tokenizer= and dtype=."
            )
        if self.loaded is None:
            return bytes(id for id in ids if id < 256).decode(errors="replace")
        return self.loaded.backend_tokenizer.decode(list(ids), skip_special_tokens=False)


def load_tokenizer(source: Any, *, download: bool = True) -> Tokenizer:
    """Take `"bytes"`, a name on the Hub, a folder, a `tokenizer.json`, or a loaded tokenizer.

    >>> load_tokenizer("bytes").text_of([104, 195, 169])
    'hé'
    """
    if source == "bytes":
        return Tokenizer("bytes", 256)
    with needing_extra("tokenize", "A Hugging Face tokenizer"):
        import tokenizers
        from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
    if isinstance(source, str | os.PathLike):
        name, loaded = _load(os.fspath(source), download)
    elif isinstance(source, tokenizers.Tokenizer):
        name, loaded = "unnamed", PreTrainedTokenizerFast(tokenizer_object=source)  # type: ignore[no-untyped-call]
    elif isinstance(source, PreTrainedTokenizerBase):
        name, loaded = source.name_or_path or "unnamed", source
    else:
        raise TypeError(f"tokenizer must be a name, a path or a tokenizer, not {type(source)}.")
    if not hasattr(loaded, "backend_tokenizer"):
        raise DataError(
            f"{name!r} is a {type(loaded).__name__}, which the tokenizers library does not run. "
            "Pass its tokenizer.json, or give its ids to st.write."
        )

    backend = loaded.backend_tokenizer
    # A tokenizer may carry the settings of whoever saved or last called it.
    fields = json.loads(backend.to_str())
    fields |= {"truncation": None, "padding": None, "post_processor": None}
    if fields["model"].get("dropout"):
        fields["model"]["dropout"] = None
    spec = json.dumps(fields)
    prefix, suffix = _added_around(loaded)
    added = backend.get_added_tokens_decoder()
    special = {id: token.content for id, token in sorted(added.items()) if token.special}
    sole_special = [*special] if len(special) == 1 else []
    ends = [loaded.eos_token_id, *suffix[-1:], *sole_special]
    return Tokenizer(
        name=name,
        vocab_size=max([0, *backend.get_vocab().values(), *prefix, *suffix]) + 1,
        sha256=hashlib.sha256(spec.encode()).hexdigest(),
        eos_id=next((id for id in ends if id is not None), None),
        special_tokens=special,
        prefix=prefix,
        suffix=suffix,
        spec=spec,
        loaded=loaded,
    )


def recorded_tokenizer(record: Mapping[str, Any]) -> Tokenizer:
    """Load the tokenizer that a manifest names, if it is on this machine and still the same."""
    tokenizer = load_tokenizer(str(record.get("name")), download=False)
    if record.get("vocabulary") not in (None, tokenizer.record().get("vocabulary")):
        raise DataError(f"The tokenizer {tokenizer.name!r} has changed since the corpus was made.")
    return tokenizer


def _load(name: str, download: bool) -> tuple[str, Any]:
    """Return a name that holds in any working folder, and the tokenizer."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = Path(name).expanduser()
    try:
        if not (path.exists() or path.suffix == ".json" or name.startswith(("/", ".", "~"))):
            return name, AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, local_files_only=not download
            )
        path = path.absolute()
        file = path / "tokenizer.json" if path.is_dir() else path
        configs = file.with_name("tokenizer_config.json"), file.with_name("config.json")
        if file.name == "tokenizer.json" and any(map(Path.is_file, configs)):
            return str(path), AutoTokenizer.from_pretrained(file.parent, trust_remote_code=False)
        file.stat()
        return str(path), PreTrainedTokenizerFast(tokenizer_file=str(file))  # type: ignore[no-untyped-call]
    except Exception as error:  # The libraries raise plain Exception.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(
            f"Could not load the tokenizer {name!r}: {printable(reason)}. Pass a name on the "
            "Hugging Face Hub, a model's folder, a tokenizer.json, or bytes."
        ) from error


def _added_around(loaded: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    whole = loaded("a 1" + loaded.decode([len(loaded) // 2]), return_special_tokens_mask=True)
    ids, added = whole["input_ids"], whole["special_tokens_mask"]
    start, from_end = [*added, 0].index(0), [*reversed(added), 0].index(0)
    return tuple(ids[:start]), tuple(ids[max(start, len(ids) - from_end) :])


class Specials:
    """Keeps users' text from becoming special tokens, unless it is to `parse` them.

    The tokenizer is rebuilt with each special token under a random spelling that no text holds, and
    the same id. So `</s>` is encoded as characters, even where the vocabulary has it as a word too
    or a normalizer produces it, and whoever means the token writes the new spelling.
    """

    def __init__(self, tokens: Mapping[int, str], *, parse: bool) -> None:
        secret = secrets.token_hex(8)
        # A token of one character is how that character is written.
        self._tokens = {} if parse else {id: text for id, text in tokens.items() if len(text) > 1}
        self._spellings = {text: f"<{secret}{id}>" for id, text in self._tokens.items()}
        longest_first = sorted(self._spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or r"\A(?!)")
        self._shield = secrets.token_hex(8)

    def are_in(self, text: str) -> bool:
        return bool(self._tokens) and self._pattern.search(text) is not None

    def shielded(self, value: Any) -> Any:
        """Break up the tokens that a JSON value quotes, so that `meant` passes over them."""
        if isinstance(value, str):
            while self.are_in(value):  # Tokens may overlap.
                value = self._pattern.sub(lambda hit: hit[0][0] + self._shield + hit[0][1:], value)
            return value
        if isinstance(value, dict):
            return {self.shielded(key): self.shielded(item) for key, item in value.items()}
        return [*map(self.shielded, value)] if isinstance(value, list | tuple) else value

    def meant(self, text: str) -> str:
        """Respell the tokens in a template's output, and restore the text that was shielded."""
        respelt = self._pattern.sub(lambda token: self._spellings[token[0]], text)
        return respelt.replace(self._shield, "")

    def respelt(self, spec: str) -> str:
        """Return a `tokenizer.json` that knows these tokens by their new spellings alone."""
        fields = json.loads(spec)
        model = fields["model"]
        by_id = {id: self._spellings[text] for id, text in self._tokens.items()}
        for token in fields["added_tokens"]:
            token["content"] = by_id.get(token["id"], token["content"])
        if isinstance(model["vocab"], list):
            for id in by_id.keys() & range(len(model["vocab"])):
                model["vocab"][id][0] = by_id[id]
            return json.dumps(fields)
        gone = {word: by_id[id] for word, id in model["vocab"].items() if id in by_id}
        model["vocab"] = {gone.get(word, word): id for word, id in model["vocab"].items()}
        if model.get("unk_token") in gone:
            model["unk_token"] = gone[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if not gone.keys() & {*pair, "".join(pair)}
            ]
        return json.dumps(fields)
