"""The one check of a template: that the text holds each part of the conversation."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from streamtok.prepare.tokenizing.messages import RESULT_ROLES

_NOT_WORDS = re.compile(r"""</?think>|/(?:no_?)?think\b|\\[nrt]|[\s"'\\]""")
"""What a template may trim, escape or take as a switch."""
_NAMES = {"system": "system", "developer": "system"} | dict.fromkeys(RESULT_ROLES, "tool_results")


class Part(NamedTuple):
    name: str
    """As `ignore=` calls it."""
    text: str


def parts_of(message: dict[str, Any]) -> list[Part]:
    thought, words = "", message["content"]
    if message["role"] == "assistant":
        thought, _, words = words.rpartition("</think>")
    calls = [call["function"] for call in message.get("tool_calls", [])]
    called = _leaves([[call["name"], call["arguments"]] for call in calls])
    parts = [Part("reasoning", thought), Part("reasoning", message.get("reasoning", ""))]
    parts += [Part(_NAMES.get(message["role"], "content"), words)]
    parts += [Part("tool_calls", text) for text in called]
    return [part for part in parts if part.text.replace("<think>", "").strip()]


def tool_parts(tools: list[dict[str, Any]]) -> list[Part]:
    described = [[tool["function"].get(key) for key in ("name", "description")] for tool in tools]
    return [Part("tools", text) for text in _leaves(described)]


def lost_parts(parts: Iterable[Part], text: str) -> set[str]:
    """Name the parts that a text lacks. No words count for two parts, so the longest go first.

    >>> lost_parts([Part("system", "a"), Part("content", 'a "b"')], r'user: "a \\"b\\""')
    {'system'}
    """
    unclaimed, lost = _bare(text), set()
    for part in sorted(parts, key=lambda part: (-len(part.text), part.name)):
        spellings = (part.text, json.dumps(part.text, ensure_ascii=False), json.dumps(part.text))
        found = next((words for words in map(_bare, spellings) if words in unclaimed), None)
        if found is None:
            lost.add(part.name)
        elif found:
            unclaimed = unclaimed.replace(found, " ", 1)
    return lost


def _bare(text: str) -> str:
    return _NOT_WORDS.sub("", text).casefold()


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)
