"""A conversation or a pair as documents with masks, or why it is left out or bad."""

import json
import re
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

from streamtok.prepare.tokenizing.conversations import attached_to, example_of
from streamtok.prepare.tokenizing.masks import Conversation, Taught
from streamtok.prepare.tokenizing.messages import Messages, says_something
from streamtok.prepare.tokenizing.options import PARTS, Options
from streamtok.prepare.tokenizing.records import (
    BadRecordError,
    Document,
    LeftOut,
    Prepared,
    switches_between,
)
from streamtok.prepare.tokenizing.specials import Specials
from streamtok.prepare.tokenizing.templates import KEY, Template


class Chats:
    def __init__(self, template: Template, options: Options, *, are_pairs: bool) -> None:
        self._template, self._options, self._are_pairs = template, options, are_pairs
        self.specials = Specials(template.control_tokens(), parse=options.special_tokens == "parse")
        self._form = lru_cache(256)(self._make_form)

    def prepare(self, record: Any) -> Prepared | LeftOut:
        example = example_of(record, self._options.field, self._options.chat_template is not None)
        if isinstance(example, LeftOut):
            return example
        if (len(example.answers) == 2) != self._are_pairs:
            raise BadRecordError("is of another kind than the first records: only some are pairs")
        is_quoting, lost = self.specials.are_in(repr(example)), attached_to(record, example)
        prompt, answers, settings = self.specials.shielded([*example]) if is_quoting else example
        documents = []
        if isinstance(prompt, str):
            start = 0 if self._options.train_on == "all" else len(example.prompt)
            documents = [
                Document(example.prompt + side, switches=(start,)) for side in example.answers
            ]
        else:
            for answer in answers:
                taught, lacking = self._teach(prompt + answer, settings, len(prompt))
                self._check_accepted(lost := lost | lacking)
                if not taught:
                    return LeftOut("with no answer")
                documents += map(self._document, taught)
        self._check_accepted(lost)
        stored = [document.text.encode() for document in documents]  # Raises for half a surrogate.
        if self._are_pairs and stored[0] == stored[1]:
            return LeftOut("with equal sides")
        # Pairs with one prompt stay on one side of a split, and so do copies of a conversation.
        checksum = zlib.crc32(ascii(example).encode())
        key = zlib.crc32(ascii(example.prompt).encode()) if self._are_pairs else checksum
        return Prepared(documents, [checksum] * len(documents), key, (), is_quoting, lost)

    def _teach(self, messages: Messages, settings: dict[str, Any], first: int) -> Taught:
        """Teach the answers from the message with the number `first` on."""
        train_on = self._options.train_on
        numbers = range(0 if train_on == "all" else first, len(messages))
        answers = [number for number in numbers if messages[number]["role"] == "assistant"]
        turns = [number for number in answers if "weight" not in messages[number]]
        turns = turns[-1:] if train_on == "last" else turns
        turns = [number for number in turns if says_something(messages[number])]
        if not turns and (answers or train_on != "all"):
            return [], set()
        conversation = Conversation(self._template, messages, settings)
        taught, lost = self._by_form(conversation, turns) or conversation.teach(
            turns, self._options, may_split=not self._are_pairs
        )
        if self._are_pairs and turns[-1] == len(messages) - 1:
            # DPO scores all of an answer's turn, so also what follows its end, as a newline.
            taught = [[*earlier, last + rest] for *earlier, last, rest in taught]
        return taught, lost

    def _by_form(self, conversation: Conversation, turns: list[int]) -> Taught | None:
        """One rendering is enough, if it is just a form with the messages filled in."""
        messages, settings = conversation.messages, conversation.settings
        contents = [message["content"] for message in messages]
        # A tag such as <think> may be the generation prompt's last, and then is not learnt.
        opens_with_tag = any(contents[number].lstrip().startswith("<") for number in turns)
        if max(map(len, messages)) == 2 and "tools" not in settings and not opens_with_tag:
            roles = tuple(message["role"] for message in messages)
            form = self._form(roles, json.dumps(settings), (*turns,))
            for words in (contents, [*map(str.strip, contents)]):
                segments = [segment.format(*words) for segment in form]
                if "".join(segments) == conversation.whole:
                    return [segments], set()
        return None

    def _make_form(self, roles: tuple[str, ...], as_json: str, turns: tuple[int, ...]) -> list[str]:
        """Return the stretches of such a conversation as format strings, if it is one document."""
        blanks = [{"role": role, "content": f"{KEY}w{n}w"} for n, role in enumerate(roles)]
        with suppress(BadRecordError):
            conversation = Conversation(self._template, blanks, json.loads(as_json))
            taught, lost = conversation.teach(turns, self._options, may_split=not self._are_pairs)
            if len(taught) == 1 and not lost:
                escaped = (re.sub("([{}])", r"\1\1", segment) for segment in taught[0])
                return [re.sub(rf"{KEY}w(\d+)w", r"{\1}", segment) for segment in escaped]
        return []

    def _check_accepted(self, lost: set[str]) -> None:
        if names := sorted(lost.difference(self._options.ignore)):
            raise BadRecordError(
                f"has {' and '.join(PARTS[name] for name in names)}, which the template leaves out "
                f"or does not teach. Change chat_template=, or accept the loss with "
                f"ignore={json.dumps(names)}"
            )

    def _document(self, segments: list[str]) -> Document:
        segments = [*map(self.specials.meant, segments)]
        switches = (*switches_between(segments),)
        return Document("".join(segments), starts_text=False, ends_text=False, switches=switches)
