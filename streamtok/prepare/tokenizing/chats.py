"""A conversation or a pair as documents with masks, or why it is left out or bad."""

import json

from streamtok.prepare.tokenizing.conversations import Example
from streamtok.prepare.tokenizing.masks import Masks
from streamtok.prepare.tokenizing.messages import Messages, says_something
from streamtok.prepare.tokenizing.options import PARTS, Options
from streamtok.prepare.tokenizing.records import BadRecordError, Document, LeftOut, switches_between
from streamtok.prepare.tokenizing.specials import Specials
from streamtok.prepare.tokenizing.templates import Template

_UNPLACED = "which has no place in the text of its messages. To store the rest,"
_UNWRITTEN = "which the template leaves out or does not teach. Change chat_template=, or"


class Chats:
    def __init__(
        self, template: Template, specials: Specials, options: Options, *, are_pairs: bool
    ) -> None:
        self._specials, self._train_on, self._ignore = specials, options.train_on, {*options.ignore}
        learns_all = options.train_on == "all"
        self._masks = Masks(template, self._ignore, learns_all=learns_all, may_split=not are_pairs)
        self._are_pairs = are_pairs

    def documents(
        self, example: Example, attached: set[str], is_quoting: bool
    ) -> tuple[list[Document], set[str]] | LeftOut:
        """Return the documents, and the parts that they lack. What is `attached` is such a part."""
        lost = self._accepted(attached, _UNPLACED)
        if isinstance(example.prompt, str):
            start = 0 if self._train_on == "all" else len(example.prompt)
            texts = [example.prompt + answer for answer in example.answers]
            return [Document(text, switches=(start,)) for text in texts], lost
        prompt, answers, settings = self._specials.shielded([*example]) if is_quoting else example
        documents: list[Document] = []
        for answer in answers:
            if (turns := self._turns(prompt + answer, len(prompt))) is None:
                return LeftOut("with no answer")
            taught, lacking = self._masks.teach(prompt + answer, settings, (*turns,))
            lost = self._accepted(lost | lacking, _UNWRITTEN)
            if not taught:
                return LeftOut("with no answer")
            if self._are_pairs and turns[-1] == len(prompt + answer) - 1:
                # DPO scores all of an answer's turn, so also what follows its end, as a newline.
                taught = [[*earlier, last + rest] for *earlier, last, rest in taught]
            documents += map(self._document, taught)
        if self._are_pairs and documents[0].text == documents[1].text:
            return LeftOut("with equal sides")
        return documents, lost

    def _turns(self, messages: Messages, first: int) -> list[int] | None:
        """Return the numbers of the answers to learn, or None if there is nothing to learn."""
        learns_all = self._train_on == "all"
        numbers = range(0 if learns_all else first, len(messages))
        answers = [number for number in numbers if messages[number]["role"] == "assistant"]
        turns = [number for number in answers if "weight" not in messages[number]]
        turns = turns[-1:] if self._train_on == "last" else turns
        turns = [number for number in turns if says_something(messages[number])]
        return turns if turns or (learns_all and not answers) else None

    def _accepted(self, lost: set[str], why: str) -> set[str]:
        if names := sorted(lost - self._ignore):
            raise BadRecordError(
                f"has {' and '.join(PARTS[name] for name in names)}, {why} accept the loss with "
                f"ignore={json.dumps(names)}"
            )
        return lost

    def _document(self, segments: list[str]) -> Document:
        segments = [*map(self._specials.meant, segments)]
        switches = (*switches_between(segments),)
        return Document("".join(segments), starts_text=False, ends_text=False, switches=switches)
