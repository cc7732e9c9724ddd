"""The one check of a template: that the text holds each part of the conversation.

A part such as "a" is in almost any text, so a copy whose parts are marked is checked too.
"""

import json
import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

from streamtok.prepare.tokenizing.messages import REASONING_KEYS, RESULT_ROLES, Messages
from streamtok.prepare.tokenizing.templates import KEY

_NOT_WORDS = re.compile(r"""</?think>|/(?:no_?)?think\b|\\[nrt]|[\s"'\\]""")
"""What a template may trim, escape or take as a switch."""
_WORD = re.compile(r"(?<![</|\w])\w+")
"""One that is not in a tag, which a template may look for."""
_as_unicode_json = partial(json.dumps, ensure_ascii=False)
_NAMES = {"system": "system", "developer": "system"} | dict.fromkeys(RESULT_ROLES, "tool_results")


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
        spellings = (write(words) for write in (str, json.dumps, _as_unicode_json, repr))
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
    """Return a conversation whose parts can be taken for nothing else."""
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
