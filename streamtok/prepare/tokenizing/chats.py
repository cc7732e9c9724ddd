"""A conversation or a pair as documents with masks, or why it is left out or bad.

Each answer is taught as the model will generate it after its prompt: in the whole conversation if
all of it is there, or in a document of its own if the template takes something from earlier turns.
"""

import json
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, TypeAlias

from streamtok.prepare.tokenizing.conversations import attached_to, example_of
from streamtok.prepare.tokenizing.documents import BadRecordError, Document, LeftOut, Prepared
from streamtok.prepare.tokenizing.messages import Messages, says_something, with_json_arguments
from streamtok.prepare.tokenizing.options import PARTS, Options
from streamtok.prepare.tokenizing.templates import (
    KEY,
    Template,
    inexact,
    lost_parts,
    marked,
    parts_of,
    shared_text,
    tool_parts,
)
from streamtok.prepare.tokenizing.tokenizers import Specials

_GENERATION = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
_EDGE = rf"{{%\1 if true %}}{KEY}edge{{% endif \2%}}"
"""Stands for a generation tag, with the same effect on the white space around it."""

Taught: TypeAlias = tuple[list[list[str]], set[str]]
"""Documents, as stretches of text of which the odd ones are learnt, and the parts they lack."""


class Conversation:
    def __init__(self, template: Template, messages: Messages, settings: dict[str, Any]) -> None:
        self.messages, self.settings = messages, settings
        self._template, self._habits = template, template.habits(settings)
        self._chat = [*map(with_json_arguments, messages)] if self._habits.takes_json else messages
        self.whole = self._text(len(messages))

    def teach(self, turns: Sequence[int], options: Options, *, may_split: bool) -> Taught:
        """Teach the answers with these numbers."""
        copy = Conversation(self._template, *marked(self.messages, self.settings))
        lost = self._lost_from_prompts(turns) | copy._lost_from_prompts(turns)
        tags = self._tags(len(self._chat), self.whole)
        documents, learnt = [], {}
        for number in turns:
            parts, marked_parts = parts_of(self.messages[number]), parts_of(copy.messages[number])
            text, switches = self.whole, self._find(number, self.whole, tags)
            missing = lost_parts(parts, _learnt(text, switches))
            missing |= lost_parts(marked_parts, copy.whole)
            if may_split and not (missing.issubset(options.ignore) and self._stops(switches)):
                text = self._text(number + 1)
                switches = self._find(number, text, self._tags(number + 1, text))
                missing = lost_parts(parts, _learnt(text, switches))
                missing |= lost_parts(marked_parts, copy._text(number + 1))
            _require(switches, number)
            lost |= missing
            if missing == {part.name for part in parts}:
                continue  # What is left is an empty answer.
            if text == self.whole:
                learnt[number] = switches
            else:
                documents.append(segments_of(text, switches))

        switches = [*chain.from_iterable(learnt.values())]
        if options.train_on == "all":
            switches = [0]
            for number, message in enumerate(self._chat):
                if message["role"] == "assistant" and number not in learnt:
                    switches += _require(self._find(number, self.whole, tags), number)
        if switches != sorted(switches):
            raise inexact("it changes the order of the turns")
        return documents + ([segments_of(self.whole, switches)] if switches else []), lost

    def _lost_from_prompts(self, answers: Sequence[int]) -> set[str]:
        """Reasoning that is not learnt may go, as it will when the model is used."""
        given = [message for number, message in enumerate(self.messages) if number not in answers]
        parts = [part for message in given for part in parts_of(message)]
        parts += [part for tool in self.settings.get("tools", []) for part in tool_parts(tool)]
        return lost_parts(parts, self.whole) - {"reasoning"}

    def _find(self, number: int, text: str, tags: list[tuple[int, int]]) -> list[int]:
        """Return where the mask turns on and off for an answer, or nothing if that is unclear."""
        alone = self.whole if number + 1 == len(self._chat) else self._text(number + 1)
        habits = self._habits
        asked = self._chat[:number]
        prompt = self._template.render(asked, self.settings, prompt=True) if asked else ""
        prompt += "" if habits.is_prompted else habits.heading
        start, start_alone = (self._start(number, prompt, each) for each in (text, alone))
        answer = alone[start_alone:].removesuffix(habits.trailer)
        ends = [end[0] for end in self._template.token.finditer(answer[-200:].rstrip(" "))][-1:]
        if not (start and start_alone and answer.rstrip(" ").endswith((*ends,))):
            return []
        stop = start + len(answer)
        if not text.startswith(answer, start):  # An earlier turn may be shorter, or end otherwise.
            either = re.compile("|".join(map(re.escape, filter(None, [*ends, habits.earlier_end]))))
            if not (end := either.search(text, start, stop + len(habits.earlier_end))):
                return []
            stop = end.end()
        limit = len(text) if text == alone else stop
        switches = [edge for tag in tags if tag[0] < limit and start < tag[1] for edge in tag]
        if switches and text[switches[-1] : stop].strip():  # Some leave out the end of the turn.
            switches[-1] = stop
        return switches or [start, stop]

    def _stops(self, switches: list[int]) -> bool:
        """Whether an answer in the whole conversation ends in a token that stops generation."""
        end = self._habits.earlier_end
        runs_on = end and end in self._habits.within_answer
        return bool(switches) and not (runs_on and self.whole.endswith(end, 0, switches[-1]))

    def _start(self, number: int, prompt: str, text: str) -> int:
        """Return where a prompt ends in a text, or 0."""
        if number == 0:  # No prompt could be rendered, so look for the heading.
            before, found, _ = text.partition(self._habits.heading or KEY)
            return len(before + found) if found else 0
        if text.startswith(prompt):
            return len(prompt)
        # A turn may lack what the prompt has after the heading, such as <think>.
        heading, closed = self._habits.heading, shared_text(self._text(number), prompt)
        before, found, _ = prompt[len(closed) :].partition(heading or KEY)
        needed = closed + (before + found if found else "")
        start = len(needed)
        if not text.startswith(needed):  # Something earlier was moved, so go by the last message.
            _, words, after = needed.rpartition(self._chat[number - 1]["content"].strip() or KEY)
            count = needed.count(words + after)
            *earlier, rest = text.split(words + after, count)
            if not words or len(earlier) < count:
                return 0
            start = len(text) - len(rest)
        return start + len(shared_text(prompt[len(needed) :], text[start:]))

    def _text(self, count: int, source: str = "") -> str:
        """Render the first messages, with a token to stop at if the last is an answer."""
        last = self._chat[count - 1]
        closing = self._habits.closings["tool_calls" in last] if last["role"] == "assistant" else ""
        return self._template.render(self._chat[:count], self.settings, source=source) + closing

    def _tags(self, count: int, text: str) -> list[tuple[int, int]]:
        """Return what the template's generation tags enclose, in the text of the first messages."""
        source, num_tags = _GENERATION.subn(_EDGE, self._template.source(self.settings))
        stretches = self._text(count, source).split(f"{KEY}edge") if num_tags else [text]
        if "".join(stretches) != text:
            raise inexact("it changes the text between its generation tags")
        edges = _switches_between(stretches)
        return [*zip(edges[::2], edges[1::2], strict=True)]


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
        documents = []
        if isinstance(prompt := example.prompt, str):
            start = 0 if self._options.train_on == "all" else len(prompt)
            documents = [Document(prompt + side, switches=(start,)) for side in example.answers]
        else:
            prompt, answers, settings = self.specials.shielded(example) if is_quoting else example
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
        return Prepared(documents, checksum, key, (), is_quoting, lost)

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
        taught, lost = self._taught(messages, settings, turns)
        if self._are_pairs and turns[-1] == len(messages) - 1:
            # DPO scores all of an answer's turn, so also what follows its end, as a newline.
            taught = [[*earlier, last + rest] for *earlier, last, rest in taught]
        return taught, lost

    def _taught(self, messages: Messages, settings: dict[str, Any], turns: list[int]) -> Taught:
        """No search is needed if the rendering is just a form with the messages filled in."""
        conversation = Conversation(self._template, messages, settings)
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
        return conversation.teach(turns, self._options, may_split=not self._are_pairs)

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
                f"or does not teach. Change chat_template=, or pass ignore={json.dumps(names)}"
            )

    def _document(self, segments: list[str]) -> Document:
        segments = [*map(self.specials.meant, segments)]
        switches = (*_switches_between(segments),)
        return Document("".join(segments), starts_text=False, ends_text=False, switches=switches)


def segments_of(text: str, switches: Sequence[int]) -> list[str]:
    """Cut a text where its mask turns on or off. The odd segments are learnt."""
    return [text[start:stop] for start, stop in pairwise([0, *switches, len(text)])]


def _switches_between(segments: Sequence[str]) -> list[int]:
    return [*accumulate(map(len, segments[:-1]))]


def _learnt(text: str, switches: list[int]) -> str:
    return "".join(segments_of(text, switches)[1::2])


def _require(switches: list[int], number: int) -> list[int]:
    if not switches:
        raise inexact(f"nothing shows where message {number + 1} starts and ends")
    return switches
