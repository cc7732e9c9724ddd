"""A chat template: what it writes, how it starts and ends an answer, and what it leaves out."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cache, lru_cache
from itertools import count
from typing import Any, NamedTuple

from streamtok.errors import DataError
from streamtok.prepare.tokenizing.conversations import shared_start
from streamtok.prepare.tokenizing.documents import BadRecordError
from streamtok.prepare.tokenizing.messages import REASONING_KEYS, RESULT_ROLES, Messages, as_json
from streamtok.prepare.tokenizing.tokenizers import Tokenizer

KEY = "q" + secrets.token_hex(6)
"""A word that no record holds."""
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_ASKED, _SAID, _THOUGHT = f"{KEY}asked", f"{KEY}said", f"{KEY}thought"
_USER = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _SAID}
_RESULT = {"role": "tool", "content": _ASKED, "name": "f", "tool_call_id": "123456789"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": _SCHEMA}}
_NOT_WORDS = re.compile(r"""</?think>|/(?:no_?)?think\b|\\[nrt]|[\s"'\\]""")
"""What a template may trim, escape or take as a switch."""
_WORD = re.compile(r"(?<![</|\w])\w+")
"""One that is not in a tag, which a template may look for."""
_NAMES = {"system": "system", "developer": "system"} | dict.fromkeys(RESULT_ROLES, "tool_results")


class Habits(NamedTuple):
    """What a template writes around an answer, as made-up conversations show."""

    heading: str
    is_prompted: bool
    """Whether the generation prompt gives that heading."""
    trailer: str
    """What follows the end of the last answer."""
    earlier_end: str
    """The token that ends earlier answers, if it is not the last one's."""
    within_answer: str
    """What follows the reasoning. A token in it does not stop generation."""
    closings: tuple[str, str]
    """If no token ends an answer, the next speaker's: after words, and after a call."""
    takes_json: bool
    """Whether a call's arguments must be given as JSON text."""


class Template:
    def __init__(self, tokenizer: Tokenizer, text: str | None) -> None:
        self._tokenizer, self._loaded, self._text = tokenizer, tokenizer.loaded, text
        self._exists = self._loaded is not None and bool(text or self._loaded.chat_template)
        self._habits = lru_cache(64)(self._find_habits)
        added = self._loaded.added_tokens_decoder.items() if self._exists else ()
        self._added = {id: token.content for id, token in added if token.content.strip()}
        longest_first = sorted(self._added.values(), key=len, reverse=True)
        self.token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})\\n*")

    def source(self, settings: dict[str, Any]) -> str:
        if not self._exists:
            raise DataError(
                f"{self._tokenizer.name!r} has no chat template, which these conversations need. "
                "Pass chat_template=, a chat model's tokenizer, or field= to store plain text."
            )
        return self._loaded.get_chat_template(self._text, settings.get("tools"))

    def render(
        self, chat: Messages, settings: dict[str, Any], *, prompt: bool = False, source: str = ""
    ) -> str:
        given = {"chat_template": source or self.source(settings), "add_generation_prompt": prompt}
        try:
            return self._loaded.apply_chat_template(chat, **settings | given | {"tokenize": False})
        except Exception as error:  # A template is a program, and may raise anything.
            if type(error).__name__ == "TemplateSyntaxError":
                raise DataError(f"The chat template is not valid Jinja: {error}.") from None
            raise BadRecordError(f"is refused by the chat template ({error})") from None

    def control_tokens(self) -> dict[int, str]:
        """Return the special tokens, and other added ones with which the template starts a turn."""
        text = ""
        with suppress(BadRecordError):
            text = self.render([_USER], {}, prompt=True) if self._exists else ""
        is_heading = re.compile(r"<(?!.*think).+>|\[.+\]").fullmatch
        added = self._added.items()
        headings = {id: token for id, token in added if token in text and is_heading(token)}
        return self._tokenizer.special_tokens | headings

    def habits(self, settings: dict[str, Any]) -> Habits:
        any_tools = {"tools": [_TOOL]} if "tools" in settings else {}
        return self._habits(json.dumps(settings | any_tools))

    def _find_habits(self, settings: str) -> Habits:
        def after_question(*chat: dict[str, Any], prompt: bool = False) -> str:
            text = self.render([_USER, *chat], json.loads(settings), prompt=prompt)
            return text.partition(_ASKED)[2]

        def if_taken(*chat: dict[str, Any]) -> str:
            with suppress(BadRecordError):
                return after_question(*chat)
            return ""

        closed, prompted = after_question(), after_question(prompt=True)
        opening, said, between = after_question(_ANSWER, _USER).partition(_SAID)
        if not said:
            raise inexact("it leaves out the words of messages, or changes their order")
        last, between = after_question(_ANSWER).partition(_SAID)[2], between.partition(_ASKED)[0]
        end = self._end_of_turn(last if last.strip() else between)
        earlier = self.token.search(between)
        # Some end each turn with two tokens. But some write the next heading unasked.
        second = prompted != closed and self.token.match(shared_text(last, between), end.end())

        shared = opening.rstrip(" ") if prompted == closed else shared_text(prompted, opening)
        if shared != prompted and re.search(r"\w", re.sub("<[^<>]*>", "", opening[len(shared) :])):
            raise inexact("its generation prompt is not how it starts the assistant's turns")

        arguments = {"a": _SAID}
        call, json_call = if_taken(_calling(arguments)), if_taken(_calling(json.dumps(arguments)))
        after_call = self.token.match(if_taken(_calling(arguments), _RESULT), len(call)) or end
        reasoned = if_taken(_ANSWER | dict.fromkeys(REASONING_KEYS, _THOUGHT))
        shared = shared_text(shared, reasoned or shared)  # An empty thought is no part of it.
        return Habits(
            heading=shared[len(shared_text(closed, shared)) :],
            is_prompted=prompted != closed,
            trailer=last[(second or end).end() :],
            earlier_end=earlier[1] if earlier and earlier[1] != end[1] else "",
            within_answer=reasoned.partition(_SAID)[0].partition(_THOUGHT)[2],
            closings=("", "") if last.strip() else (between[len(last) : end.end(1)], after_call[1]),
            takes_json=bool(json_call) and (not call or repr(arguments) in call),
        )

    def _end_of_turn(self, after_answer: str) -> re.Match[str]:
        end = self.token.search(after_answer)
        if end is None or re.search(r"[<\[]", after_answer[: end.start()]):
            raise DataError(
                f"The template ends an answer with {after_answer[:60]!r}, which is not one token, "
                "so generation would not stop. Make it a special token, or change chat_template=."
            )
        return end


def _calling(arguments: Any) -> dict[str, Any]:
    function = {"name": "f", "arguments": arguments}
    call = {"id": "123456789", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def shared_text(one: str, other: str) -> str:
    """Return what two texts start with, without cutting a word or a tag.

    >>> shared_text("<|end|><|user|>", "<|end|><|eos|>")
    '<|end|>'
    """
    if other.startswith(one):
        return one
    atoms = ((atom[0] for atom in _ATOM.finditer(text)) for text in (one, other))
    return "".join(shared_start(*atoms))


def inexact(why: str) -> BadRecordError:
    return BadRecordError(f"has no exact mask under this chat template, because {why}")


class Part(NamedTuple):
    name: str
    """As `ignore=` calls it."""
    text: str


def lost_parts(parts: Iterable[Part], text: str) -> set[str]:
    """Name the parts that a text lacks, however it escapes them.

    >>> lost_parts([Part("system", "c"), Part("content", 'a "b"')], r'user: "a \\"b\\""')
    {'system'}
    """
    bare, lost = cache(_bare), set()
    for name, words in parts:
        spellings = (write(words) for write in (str, json.dumps, as_json, repr))
        if words.strip() not in text and not any(bare(each) in bare(text) for each in spellings):
            lost.add(name)
    return lost


def parts_of(message: dict[str, Any]) -> list[Part]:
    thought, _, words = _thought_and_words(message)
    calls = [call["function"] for call in message.get("tool_calls", [])]
    called = _leaves([[call["name"], call["arguments"]] for call in calls])
    parts = [Part("reasoning", thought), Part("reasoning", message.get("reasoning", ""))]
    parts += [Part(_NAMES.get(message["role"], "content"), words)]
    parts += [Part("tool_calls", text) for text in called]
    return [part for part in parts if part.text.replace("<think>", "").strip()]


def tool_parts(tool: dict[str, Any]) -> list[Part]:
    function, schema = tool["function"], tool["function"].get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    names = [*properties] if isinstance(properties, dict) else []
    described = [function["name"], function.get("description"), names]
    return [Part("tools", text) for text in _leaves(described)]


def marked(messages: Messages, settings: dict[str, Any]) -> tuple[Messages, dict[str, Any]]:
    """Return a copy whose parts can be taken for nothing else, as "a" is in almost any text."""
    marks = (f"{KEY}{number}m" for number in count())

    def with_mark(text: str) -> str:
        word = _WORD.search(text)
        at = word.end() if word else len(text)
        return f"{text[:at]} {next(marks)}{text[at:]}" if _bare(text) else text

    messages, settings = deepcopy((messages, settings))
    called = [call for message in messages for call in message.get("tool_calls", [])]
    for function in (each["function"] for each in [*called, *settings.get("tools", [])]):
        function["name"] += (mark := next(marks))
        if isinstance(arguments := function.get("arguments"), dict):
            function["arguments"] = {f"{key}{mark}": value for key, value in arguments.items()}
    for message in messages:
        thought, tag, words = _thought_and_words(message)
        message["content"] = with_mark(thought) + tag + with_mark(words)
        if "reasoning" in message:
            message |= dict.fromkeys(REASONING_KEYS, with_mark(message["reasoning"]))
    return messages, settings


def _thought_and_words(message: dict[str, Any]) -> tuple[str, str, str]:
    is_answer = message["role"] == "assistant"
    return message["content"].rpartition("</think>") if is_answer else ("", "", message["content"])


def _bare(text: str) -> str:
    return _NOT_WORDS.sub("", text).casefold()


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)
