"""The one check of a template: that the text holds each part of the conversation.

A part such as "a" is in almost any text, so a copy whose parts are marked is checked too.
"""

import html
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from streamtok.prepare.tokenizing.messages import REASONING_KEYS, RESULT_ROLES

_NOT_WORDS = re.compile(r"""</?think>|/(?:no_?)?think\b|\\[nrt]|[\s"'\\]""")
"""What a template may trim, escape or take as a switch."""
_WORD = re.compile(r"(?<![</|\w])\w+")
"""One that is not in a tag, which a template may look for."""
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
        if words.strip() not in text and not any(bare(s) in bare(text) for s in _spellings(words)):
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


def marked(message: dict[str, Any], mark: str) -> dict[str, Any]:
    """Return a message whose parts can be taken for nothing else.

    >>> marked({"role": "assistant", "content": "<think>a</think>a"}, "X")["content"]
    '<think>a Xt</think>a Xw'
    """
    thought, tag, words = _thought_and_words(message)
    copy = message | {"content": _with(thought, f"{mark}t") + tag + _with(words, f"{mark}w")}
    if "reasoning" in message:
        copy |= dict.fromkeys(REASONING_KEYS, _with(message["reasoning"], f"{mark}r"))
    if calls := message.get("tool_calls"):
        copy["tool_calls"] = [marked_function(call, f"{mark}{n}c") for n, call in enumerate(calls)]
    return copy


def marked_function(call_or_tool: dict[str, Any], mark: str) -> dict[str, Any]:
    function = call_or_tool["function"] | {"name": call_or_tool["function"]["name"] + mark}
    if isinstance(arguments := function.get("arguments"), dict):
        function["arguments"] = {f"{key}{mark}": value for key, value in arguments.items()}
    return call_or_tool | {"function": function}


def _with(text: str, mark: str) -> str:
    if word := _WORD.search(text):
        return f"{text[: word.end()]} {mark}{text[word.end() :]}"
    return f"{text} {mark}" if _bare(text) else text


def _thought_and_words(message: dict[str, Any]) -> tuple[str, str, str]:
    is_answer = message["role"] == "assistant"
    return message["content"].rpartition("</think>") if is_answer else ("", "", message["content"])


def _spellings(text: str) -> list[str]:
    as_xml = html.escape(text).replace("&quot;", "&#34;").replace("&#x27;", "&#39;")  # As Jinja.
    return [text, json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text), as_xml]


def _bare(text: str) -> str:
    return _NOT_WORDS.sub("", text).casefold()


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)
