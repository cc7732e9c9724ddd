"""Renders a conversation with its chat template, and finds what the assistant says in the result.

A template may rewrite earlier turns, so the text of a conversation's start says little about the
whole. The whole is rendered a second time with marks around the other speakers' words, and must
give the same text but for the marks. An assistant's turn then runs from the end of the prompt that
the model would be given, to the token that ends the turn and the line break that goes with it.
"""

import re
import secrets
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from streamtok.errors import DataError
from streamtok.prepare.tokenizing.conversations import Example, Messages, shared_start
from streamtok.prepare.tokenizing.records import BadRecordError, Document, LeftOut, segments_of
from streamtok.prepare.tokenizing.specials import Specials
from streamtok.prepare.tokenizing.tokenizers import Tokenizer

_KEY = "q" + secrets.token_hex(6)
_MARK = re.compile(rf"{_KEY}([abgh]\d*)q")
"""a and b stand before and after a message's words, g and h at a template's `generation` tags."""
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_SAID = ("content", "tool_calls", "function_call", "reasoning_content", "thinking", "reasoning")
_BLANK = "w" + secrets.token_hex(6)
_USER, _ANSWER = f"{_KEY}user", f"{_KEY}answer"


class _Habits(NamedTuple):
    """What a template writes around an answer, as a made-up conversation shows."""

    opening: str
    """From the user's last word to where the model starts to write."""
    prefill: str
    """The end of that, such as `<think>`, if earlier turns are written without it."""
    unprompted: str
    """The assistant's heading, if the template has no generation prompt to give it."""
    between: str
    """From the answer's last word to the next user's first."""
    end: str
    last_end: str
    """What ends a turn that others follow, and the last turn."""


class Template:
    def __init__(self, tokenizer: Tokenizer, text: str | None, parse: bool) -> None:
        self._tokenizer, self._text, self._parse = tokenizer, text, parse
        self._habits: dict[str, _Habits] = {}
        self._form = lru_cache(256)(self._make_form)

    @cached_property
    def specials(self) -> Specials:
        return Specials(self._control_tokens, parse=self._parse)

    def documents(
        self, example: Example, train_on: str, is_quoting: bool
    ) -> list[Document] | LeftOut:
        """Return a document for each answer, or why there is nothing to learn."""
        if isinstance(example.prompt, str):
            start = 0 if train_on == "all" else len(example.prompt)
            texts = [example.prompt + answer for answer in example.answers]
            return [Document(text, switches=(start,)) for text in texts]
        prompt, answers, settings = self.specials.shielded([*example]) if is_quoting else example
        documents = []
        for answer in answers:
            messages = prompt + answer
            turns = [n for n in range(len(prompt), len(messages)) if _is_taught(messages[n])]
            turns = turns[-1:] if train_on == "last" else turns
            if train_on == "all":
                text, switches = self._render([messages], settings)[0], [0]
            elif any(_says_something(messages[number]) for number in turns):
                filled = None if settings else self._fill(messages, turns)
                text, switches = filled or self._locate(messages, settings, turns)
            else:
                return LeftOut("with no answer")
            segments = [*map(self.specials.meant, segments_of(text, switches))]
            _check_calls([messages[number] for number in turns], "".join(segments[1::2]))
            text, switches = "".join(segments), _switches_between(segments)
            documents.append(
                Document(text, starts_text=False, ends_text=False, switches=(*switches,))
            )
        return documents

    @cached_property
    def _control_tokens(self) -> dict[int, str]:
        """The special tokens, and any other added ones with which the template starts a turn."""
        tokens, loaded = self._tokenizer.special_tokens, self._tokenizer.loaded
        if loaded is None or not (self._text or loaded.chat_template):
            return tokens
        try:
            (text,) = self._render([[{"role": "user", "content": ""}]], {}, prompt=True)
        except BadRecordError:
            return tokens
        added = {id: token.content for id, token in loaded.added_tokens_decoder.items()}
        is_heading = re.compile(r"<(?!.*think).+>|\[.+\]").fullmatch
        headings = {id: token for id, token in added.items() if token in text and is_heading(token)}
        return tokens | headings

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        tokens = sorted(self._control_tokens.values(), key=len, reverse=True)
        return re.compile(f"(?:{'|'.join(map(re.escape, tokens)) or '(?!)'})\\n*")

    def _source(self, settings: dict[str, Any]) -> str:
        loaded = self._tokenizer.loaded
        if loaded is None or not (self._text or loaded.chat_template):
            raise DataError(
                f"The records are conversations, but {self._tokenizer.name!r} has no chat "
                "template. Use the tokenizer of an instruction-tuned model, or pass "
                "a file as chat_template=. To store one field as plain text, name it with field=."
            )
        return loaded.get_chat_template(self._text, settings.get("tools"))

    def _render(
        self,
        chats: list[Messages],
        settings: dict[str, Any],
        prompt: bool = False,
        source: str = "",
    ) -> list[str]:
        given = {"chat_template": source or self._source(settings), "add_generation_prompt": prompt}
        try:
            return self._tokenizer.loaded.apply_chat_template(
                chats, **settings | given | {"tokenize": False}
            )
        except Exception as error:  # A template is a program, and may raise anything.
            if type(error).__name__ == "TemplateSyntaxError":
                raise DataError(f"The chat template is not valid Jinja: {error}.") from None
            raise BadRecordError(f"is refused by the chat template ({error})") from None

    def _fill(self, messages: Messages, turns: list[int]) -> tuple[str, list[int]] | None:
        """Spare the second rendering, if the text is just a form with the messages filled in."""
        if any(len(message) > 2 or "content" not in message for message in messages):
            return None
        form = self._form(tuple(message["role"] for message in messages), tuple(turns))
        if form is None:
            return None
        (text,) = self._render([messages], {})
        contents = [message["content"] for message in messages]
        for words in (contents, [*map(str.strip, contents)]):
            segments = [segment.format(*words) for segment in form]
            if "".join(segments) == text:
                return text, _switches_between(segments)
        return None

    def _make_form(self, roles: tuple[str, ...], turns: tuple[int, ...]) -> list[str] | None:
        """Return the stretches between the switches, as format strings."""
        blanks = [{"role": role, "content": f"{_BLANK}{n}w"} for n, role in enumerate(roles)]
        try:
            if self._habits_with({}).prefill:  # Then where a turn starts depends on its words.
                return None
            text, switches = self._locate(blanks, {}, [*turns])
        except BadRecordError:
            return None
        escaped = (re.sub("([{}])", r"\1\1", segment) for segment in segments_of(text, switches))
        return [re.sub(rf"{_BLANK}(\d+)w", r"{\1}", segment) for segment in escaped]

    def _locate(
        self, messages: Messages, settings: dict[str, Any], turns: list[int]
    ) -> tuple[str, list[int]]:
        """Return the text, and where each of those turns starts and stops in it."""
        marked, source = _marked(messages), self._source(settings)
        if has_tags := "endgeneration" in source:
            (text,) = self._render([messages], settings)
            (with_marks,) = self._render([marked], settings, source=_GENERATION.sub(_tag, source))
        else:
            text, with_marks = self._render([messages, marked], settings)
        marks = _marks_in(with_marks, text)
        places = dict(marks)
        for number, message in enumerate(marked):
            if message is not messages[number] and f"b{number}" not in places:
                raise _inexact(f"it leaves out message {number + 1}, from {message['role']}")
        if has_tags:
            return text, self._tagged(text, marks, messages, turns)

        switches = []
        for number in turns:
            start = self._start(text, places, marked, number, settings)
            switches += [start, self._stop(text, places, marked, number, settings, start)]
        if switches != sorted(switches):
            raise _inexact("it changes the order of the turns")
        return text, switches

    def _tagged(
        self, text: str, marks: list[tuple[str, int]], messages: Messages, turns: list[int]
    ) -> list[int]:
        """The template says what is generated. Some leave out the token that ends a turn."""
        switches: list[int] = []
        number = 0
        for mark, place in marks:
            if mark[0] == "b" and messages[int(mark[1:])]["role"] != "assistant":
                number = int(mark[1:]) + 1
            elif mark == "g":
                start = place
            elif mark == "h":
                if number in turns and place > start:
                    stop = self._through_end_token(text, start, place)
                    switches += [max([start, *switches[-1:]]), stop]
                following = messages[number + 1 : number + 2]
                number += bool(following) and following[0]["role"] == "assistant"
        if not switches:
            raise _inexact("its generation tags mark none of them")
        return switches

    def _through_end_token(self, text: str, start: int, stop: int) -> int:
        """Move a turn's stop past the end token that follows, unless the turn ends with one."""
        last_atom = _ATOM.findall(text[start:stop].rstrip() or " ")[-1]
        if self._end_token.fullmatch(last_atom):
            return stop
        token = self._end_token.match(text, stop)
        return token.end() if token else stop

    def _start(
        self, text: str, places: dict[str, int], marked: Messages, number: int, settings: Any
    ) -> int:
        habits = self._habits_with(settings)
        if number and marked[number - 1]["role"] == "user":
            after, opening = places[f"b{number - 1}"], habits.opening
            blank = marked[number - 1]["content"].rpartition(_mark(f"b{number - 1}"))[2]
        elif number:
            *before, opening = _MARK.split(
                self._render([marked[:number]], settings, prompt=True)[0]
            )
            after, blank = places.get(before[-1], 0) if before else 0, ""
            opening += habits.unprompted
        else:  # No prompt comes before it, so look for the heading that a prompt would end with.
            chat = [{"role": "user", "content": _USER}]
            (closed,) = self._render([chat], settings)
            (prompted,) = self._render([chat], settings, prompt=True)
            opening = prompted[len(_shared_start(closed, prompted)) :] + habits.unprompted
            after, blank = max(0, text.find(opening.removesuffix(habits.prefill))), ""
        for heading in (opening, opening.removesuffix(habits.prefill)):
            for lead in (blank + heading, heading):  # The template may trim the user's words.
                if (lead or number) and text.startswith(lead, after):
                    return after + len(lead)
        raise _inexact(f"message {number + 1} does not start as its generation prompt does")

    def _stop(
        self,
        text: str,
        places: dict[str, int],
        marked: Messages,
        number: int,
        settings: Any,
        start: int,
    ) -> int:
        habits = self._habits_with(settings)
        following = marked[number + 1]["role"] if number + 1 < len(marked) else None
        if following == "assistant":
            limit = self._start(text, places, marked, number + 1, settings)
        else:
            limit = places[f"a{number + 1}"] if following else len(text)
        turn, ends = text[start:limit], [habits.end if following else habits.last_end]
        if marked[number].get("tool_calls"):
            ends += self._ends_of_call(marked[: number + 1], settings, usual_end=ends[0])
        elif following == "user":
            content = marked[number + 1]["content"]
            for after in (habits.between + content[: content.index(_KEY)], habits.between):
                if turn.endswith(after):
                    return limit - len(after) + len(habits.end)
        if following and not habits.last_end:  # The next speaker's token is what ends a turn.
            ends += self._end_token.findall(turn)[-1:]
        if not following and turn.endswith(habits.last_end):
            return limit
        stops = [turn.rfind(end) + len(end) for end in ends if end in turn and end.strip()]
        if not stops:
            raise _inexact(f"nothing shows where message {number + 1} ends")
        return start + max(stops)

    def _ends_of_call(self, marked: Messages, settings: Any, usual_end: str) -> list[str]:
        """A turn that calls a tool may end with another token. Return it, if the last turn does."""
        (text,) = self._render([marked], settings)
        tokens = self._end_token.findall(text[text.rfind(_KEY) :])
        if usual_end.strip() in map(str.strip, tokens[-2:]):
            return []
        return [token for token in tokens[-1:] if text.endswith(token)]

    def _habits_with(self, settings: dict[str, Any]) -> _Habits:
        key = repr(settings | {"tools": "tools" in settings})
        if key not in self._habits:
            if len(self._habits) > 64:
                self._habits.clear()
            self._habits[key] = self._find_habits(settings)
        return self._habits[key]

    def _find_habits(self, settings: dict[str, Any]) -> _Habits:
        user, answer = {"role": "user", "content": _USER}, {"role": "assistant", "content": _ANSWER}
        chats = [[user], [user, answer], [user, answer, user]]
        rendered = [*self._render(chats, settings), *self._render(chats[:1], settings, True)]
        closed, last, earlier, opening = (text.partition(_USER)[2] for text in rendered)
        if _ANSWER not in last or _USER not in earlier.partition(_ANSWER)[2]:
            raise _inexact("it does not write the turns one after another")
        heading, _, between = earlier.partition(_USER)[0].partition(_ANSWER)
        unprompted = ""
        if opening == closed and heading.startswith(closed) and heading[len(closed) :].strip():
            opening, unprompted = heading.rstrip(" "), heading[len(closed) :].rstrip(" ")
        shared = _shared_start(opening, heading)
        if shared != opening and re.search(r"\w", re.sub("<[^<>]*>", "", heading[len(shared) :])):
            raise _inexact("its generation prompt is not how it starts the assistant's turns")
        end, last_end = self._turn_ends(between, last.partition(_ANSWER)[2])
        return _Habits(opening, opening[len(shared) :], unprompted, between, end, last_end)

    def _turn_ends(self, between: str, after_last: str) -> tuple[str, str]:
        """Return what ends a turn that others follow, and the last, from all that follows each."""
        last_end = after_last
        if token := self._end_token.search(last_end):
            second = self._end_token.match(_shared_start(last_end, between), token.end())
            is_double = second and re.search("end|eot", second[0], re.IGNORECASE)
            last_end = last_end[: (second if second and is_double else token).end()]
        if between.startswith(last_end) and last_end.strip():
            return last_end, last_end
        if token := self._end_token.search(between):
            return between[: token.end()].rstrip("\n"), last_end
        return _shared_start(last_end, between), last_end


def _switches_between(segments: list[str]) -> list[int]:
    return [*accumulate(map(len, segments[:-1]))]


def _marks_in(with_marks: str, text: str) -> list[tuple[str, int]]:
    """Return each mark's name, and its place in the text that was rendered without marks."""
    parts = _MARK.split(with_marks)
    stretches, names = parts[::2], parts[1::2]
    if "".join(stretches) != text:
        raise _inexact("what it writes depends on how a message starts or ends")
    return [*zip(names, _switches_between(stretches), strict=True)]


def _is_taught(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _says_something(message: dict[str, Any]) -> bool:
    return any(str(message.get(name) or "").strip() for name in _SAID)


def _mark(name: str) -> str:
    return f"{_KEY}{name}q"


def _tag(tag: re.Match[str]) -> str:
    """Replace a generation tag by a mark, with the same effect on the white space around it."""
    mark = _mark("h" if tag[2] else "g")
    return f"{{%{tag[1]} if true %}}{mark}{{% endif {tag[3]}%}}"


def _marked(messages: Messages) -> Messages:
    """Mark the messages that come next to an assistant's. Blanks stay outside, to be trimmed."""
    marked = []
    roles = [None, *(message["role"] for message in messages), None]
    for number, message in enumerate(messages):
        before, role, after = roles[number : number + 3]
        content = message.get("content", "")
        words = content.strip()
        is_answer = role == "assistant"
        precedes_answer = after == "assistant" and (words or not is_answer)
        follows_answer = before == "assistant" and not is_answer
        if precedes_answer or follows_answer:
            lead = content[: len(content) - len(content.lstrip())]
            first = _mark(f"a{number}") if follows_answer else ""
            content = f"{lead}{first}{words}{_mark(f'b{number}')}{content[len(lead + words) :]}"
            message = message | {"content": content}
        marked.append(message)
    return marked


def _shared_start(one: str, other: str) -> str:
    """Return what two texts start with, without cutting a word or a tag.

    >>> _shared_start("<|end|><|user|>", "<|end|><|eos|>")
    '<|end|>'
    """
    return "".join(shared_start(_ATOM.findall(one), _ATOM.findall(other)))


def _check_calls(messages: Messages, text: str) -> None:
    for message in messages:
        for call in message.get("tool_calls") or filter(None, [message.get("function_call")]):
            name = (call.get("function") or call).get("name") if isinstance(call, dict) else None
            if not isinstance(name, str):
                raise BadRecordError("has a tool call without the name of a function")
            if name not in text:
                raise BadRecordError(
                    f"calls the tool {name!r}, which the chat template leaves out. Pass one that "
                    "writes tool calls, with chat_template="
                )


def _inexact(why: str) -> BadRecordError:
    return BadRecordError(
        f"has no exact mask under this chat template, because {why}. Pass a template with "
        '{% generation %} tags as chat_template=, or train_on="all"'
    )
