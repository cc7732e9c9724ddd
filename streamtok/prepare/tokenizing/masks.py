"""Finds what a conversation teaches: each answer as the model will generate it after its prompt.

An answer is learnt in the whole conversation if all of it is there. If the template takes
something out of earlier turns, it gets a document of its own.
"""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeAlias

from streamtok.prepare.tokenizing.messages import Messages, with_json_arguments
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.tokenizing.parts import lost_parts, marked, parts_of, tool_parts
from streamtok.prepare.tokenizing.records import segments_of, switches_between
from streamtok.prepare.tokenizing.templates import KEY, Template, inexact, shared_text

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
        edges = switches_between(stretches)
        return [*zip(edges[::2], edges[1::2], strict=True)]


def _learnt(text: str, switches: list[int]) -> str:
    return "".join(segments_of(text, switches)[1::2])


def _require(switches: list[int], number: int) -> list[int]:
    if not switches:
        raise inexact(f"nothing shows where message {number + 1} starts and ends")
    return switches
