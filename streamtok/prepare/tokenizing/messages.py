"""Messages, calls and tools in one form, however they were saved."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np

from streamtok.prepare.tokenizing.documents import BadRecordError, shown

Messages: TypeAlias = list[dict[str, Any]]
"""Each has a `role`, text as `content`, and perhaps `tool_calls` and all the `REASONING_KEYS`. One
that is not to be learnt has `weight`, and one that came with more than text has `attached`."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Each template reads one of them."""
RESULT_ROLES = ("tool", "ipython", "function")
MEDIA = dict.fromkeys(("image", "images"), "images")
MEDIA |= dict.fromkeys(("audio", "audios", "video", "videos"), "attachments")
"""Keys of a record or a message, each with what `ignore=` calls it."""

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", *RESULT_ROLES)}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function_response"), "tool")
_ROLES |= {"human": "user"}
_FLAGS = ("weight", "loss_weight", "loss_mask", "loss", "train", "training", "trainable", "masked")
_FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_BLANK = re.compile(r"(?:\s|</?think>)*")


def says_something(message: dict[str, Any]) -> bool:
    has_words = not _BLANK.fullmatch(message["content"])
    return has_words or "tool_calls" in message or "reasoning" in message


def plain(value: Any) -> Any:
    """Return a value in JSON's types, without the nulls that a table gives to absent keys.

    >>> plain({"a": np.array([{"b": np.int64(1), "c": None}]), "d": float("nan")})
    {'a': [{'b': 1}]}
    """
    if type(value) is str:
        return value
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if isinstance(value, dict | Mapping):
        return {key: kept for key, item in value.items() if (kept := plain(item)) is not None}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    return None if isinstance(value, float) and math.isnan(value) else value


def parsed(value: Any) -> Any:
    """Tables and spreadsheets hold nested values as JSON, or as Python writes them."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    raise BadRecordError(f"has {shown(value)} where JSON should be")


def listed(value: Any) -> list[Any]:
    value = parsed(value or [])
    return value if isinstance(value, list) else [value]


def messages_of(value: Any, role: str) -> Messages:
    """Bare text is one message from `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [*map(_message, listed(value))]


def _message(given: Any) -> dict[str, Any]:
    given = plain(parsed(given))
    if not isinstance(given, dict):
        raise BadRecordError(f"has {shown(given)} where a message should be")
    speaker = given.pop("from", given.pop("role", None))
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise BadRecordError(f"has the role {shown(speaker)}, not system, user, assistant or tool")
    content = given.pop("content", given.pop("value", None))
    if role in RESULT_ROLES and not isinstance(content, str | None):
        is_typed = isinstance(content, list) and content and all(map(_kind, content))
        content = content if is_typed else as_json(content)
    if type(content) is str and not given and speaker != "function_call":
        return {"role": role, "content": content}

    calls = listed(given.pop("tool_calls", None)) + listed(given.pop("function_call", None))
    if speaker == "function_call":
        calls, content = calls + listed(content), ""
    if content is None and role == "assistant":
        content = ""
    parts = [*map(_part, content)] if isinstance(content, list) else [("text", _text(content))]
    thoughts = dict.fromkeys(_text(given.pop(key, "")) for key in REASONING_KEYS)
    parts += [("reasoning", text) for text in thoughts]
    parts += [(name, "") for key, name in MEDIA.items() if given.pop(key, None)]

    message: dict[str, Any] = {"role": role}
    message["content"] = "".join(text for kind, text in parts if kind == "text")
    if calls:
        message["tool_calls"] = [*map(_call, calls)]
    if attached := {kind for kind, _ in parts} & {*MEDIA.values()}:
        message["attached"] = sorted(attached)
    if reasoning := [text for kind, text in parts if kind == "reasoning" and text.strip()]:
        message |= dict.fromkeys(REASONING_KEYS, "\n".join(reasoning))
    flags = [_is_wanted(key, given.pop(key)) for key in _FLAGS if key in given]
    return message | ({} if all(flags) or role != "assistant" else {"weight": 0}) | given


def _kind(part: Any) -> str | None:
    """Return what one of a message's typed parts holds, or None if it is no such part."""
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if re.search("image|audio|video|file", kind):
        return "images" if "image" in kind else "attachments"
    return "reasoning" if kind in REASONING_KEYS else "text" if kind.endswith("text") else None


def _part(part: Any) -> tuple[str, str]:
    if (kind := _kind(part)) is None:
        raise BadRecordError(f"has {shown(part)} in a message, where a part of text should be")
    text = part.get("text", part.get("value", part.get(part["type"])))
    return kind, "" if kind in MEDIA.values() else _text(text)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise BadRecordError(f"has {shown(value)} as a message's content, not text")
    return value


def _is_wanted(flag: str, value: Any) -> bool:
    if (is_set := _FLAG_VALUES.get(str(value).lower())) is None:
        raise BadRecordError(f"has a message whose {flag} is {shown(value)}. It must be 0 or 1")
    return is_set != (flag == "masked")


def tool_of(given: Any) -> dict[str, Any]:
    tool = _wrapped(given, "tool")
    if "parameters" in tool["function"]:
        tool["function"]["parameters"] = parsed(tool["function"]["parameters"] or {})
    return tool


def _call(given: Any) -> dict[str, Any]:
    call = _wrapped(given, "tool call")
    function = call["function"]
    # Within JSON text a null was meant, so it stays. Some files have encoded that text twice.
    arguments = parsed(parsed(function.pop("arguments", function.pop("parameters", None)) or {}))
    try:
        function["arguments"] = dict(arguments)  # Arrow gives a map as a list of pairs.
    except (TypeError, ValueError):
        raise BadRecordError(f"has {shown(arguments)} as a call's arguments") from None
    return call


def _wrapped(given: Any, what: str) -> dict[str, Any]:
    """Return a tool or a call as OpenAI writes it, with what it holds under `function`."""
    item = json.loads(as_json(parsed(given)))
    if isinstance(item, dict) and "function" not in item:
        outer = {key: item.pop(key) for key in ("id", "type") if key in item}
        item = outer | {"function": item}
    function = parsed(item["function"]) if isinstance(item, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRecordError(f"has a {what} without the name of a function")
    return ({} if "type" in item else {"type": "function"}) | item | {"function": function}


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise BadRecordError(f"has a value that JSON cannot hold ({error})") from None


def with_json_arguments(message: dict[str, Any]) -> dict[str, Any]:
    copy = deepcopy(message) if "tool_calls" in message else message
    for call in copy.get("tool_calls", []):
        call["function"]["arguments"] = as_json(call["function"]["arguments"])
    return copy
