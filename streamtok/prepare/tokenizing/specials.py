"""Keeps users' text from becoming special tokens.

The tokenizer is rebuilt with each special token under a random spelling that no text holds, and
the same id. So `</s>` is encoded as characters, even where the vocabulary has it as a word too or
a normalizer produces it, and whoever means the token writes the new spelling.
"""

import json
import re
import secrets
from collections.abc import Mapping
from typing import Any


class Specials:
    """The special tokens of one job. With `parse`, text that spells one becomes that token."""

    def __init__(self, tokens: Mapping[int, str], *, parse: bool) -> None:
        self._secret = secrets.token_hex(8)
        # A token of one character is how that character is written.
        self._tokens = {} if parse else {id: text for id, text in tokens.items() if len(text) > 1}
        self._spellings = {text: f"<{self._secret}{id}>" for id, text in self._tokens.items()}
        longest_first = sorted(self._spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or r"\A(?!)")
        self._shield = secrets.token_hex(8)

    def are_in(self, text: str) -> bool:
        return bool(self._tokens) and self._pattern.search(text) is not None

    def shielded(self, value: Any) -> Any:
        """Break up the tokens that a JSON value quotes, so that `meant` passes over them."""
        if isinstance(value, str):
            while self.are_in(value):  # Tokens may overlap.
                value = self._pattern.sub(self._broken_up, value)
            return value
        if isinstance(value, dict):
            return {self.shielded(key): self.shielded(item) for key, item in value.items()}
        return [*map(self.shielded, value)] if isinstance(value, list) else value

    def _broken_up(self, token: re.Match[str]) -> str:
        return token[0][0] + self._shield + token[0][1:]

    def meant(self, text: str) -> str:
        """Respell the tokens in a template's output, and restore the text that was shielded."""
        if not self._tokens:
            return text
        respelt = self._pattern.sub(lambda token: self._spellings[token[0]], text)
        return respelt.replace(self._shield, "")

    def respelt(self, spec: str) -> str:
        """Return a `tokenizer.json` that knows these tokens by their new spellings alone."""
        if not self._tokens:
            return spec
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
