"""Conversations and preference pairs, known by their columns, in one form."""

import ast
import json
import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streamtok.errors import name_some
from streamtok.tokenizing.documents import shown, value_of
from streamtok.tokenizing.records import BadRecordError, LeftOut

_log = logging.getLogger("streamtok")

Messages: TypeAlias = list[dict[str, Any]]

_CHATS = ("messages", "conversations", "conversation")
_OUTPUTS = ("output", "response")
HEADINGS = ("text", *_CHATS, "completion", "instruction", "chosen")
COLUMNS = (
    *HEADINGS,
    *_OUTPUTS,
    *("prompt", "question", "input", "context", "rejected", "label"),
    *("system", "history", "tools", "chat_template_kwargs"),
)
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_ROLES |= {"model": "assistant", "observation": "tool", "function_response": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


class Example(NamedTuple):
    """All messages, or all plain text. Only what follows the prompt may be learnt."""

    prompt: Any
    answers: list[Any]
    """One, or the chosen and then the rejected."""
    settings: dict[str, Any]
    """For the template: `tools`, and the record's `chat_template_kwargs`."""


def kind_of(records: list[Mapping[str, Any]], fields: tuple[str, ...], can_chat: bool) -> str:
    """Return what the first record that is of any known kind holds.

    Without a chat template, a record's `text` is read in place of its conversation.
    """
    for record in map(_plain, records):
        if fields:
            try:
                value = value_of(record, fields[0])
            except BadRecordError:
                continue
            if value:
                is_chat = len(fields) == 1 and isinstance(value, list) and _is_messages(value)
                return "conversations" if is_chat else "text"
        elif shape := _shape_of(record):
            kind = "pairs" if shape == "chosen" else "conversations"
            if record.get("text"):
                if not can_chat and kind != "pairs" and shape != "completion":
                    break
                _log.warning("Reading %s. To read the text instead, pass --field text.", kind)
            return kind
        elif record.get("text"):
            break
    return "text"


def example_of(record: Any, fields: tuple[str, ...], always_chat: bool) -> Example | LeftOut:
    """With `always_chat`, a prompt and its answers that are plain text are taken as two turns."""
    if not isinstance(record, Mapping):
        raise BadRecordError("is not an object with a conversation, as the first records are")
    prompt: Any = []
    record = _plain(record)
    always_chat |= "system" in record  # Plain text has no place for it.
    match shape := "field" if fields else _shape_of(record):
        case "chosen":
            prompt, answers = _prompt_of(record), [record["chosen"], record["rejected"]]
            answers = [_parsed(each) if _is_messages(each) else each for each in answers]
            always_chat |= not isinstance(record.get("prompt") or prompt or "", str)
        case "completion":
            if str(record.get("label")).lower() == "false":
                return LeftOut("labelled as undesirable")
            prompt, answers = record["prompt"], [record["completion"]]
            if _is_messages(prompt):
                prompt = _parsed(prompt)
                answers = [_parsed(each) if _is_messages(each) else each for each in answers]
        case "instruction":
            prompt, answers = _prompt_of(record), [_first(record, _OUTPUTS)]
        case None if any(name in record for name in HEADINGS[1:]) and not record.get("text"):
            if all(record.get(name) in (None, "", []) for name in (*_CHATS, "chosen", "rejected")):
                return LeftOut("with no answer")
            raise BadRecordError("lacks a part of its conversation or pair")
        case None:
            raise BadRecordError(f"has no conversation, only {name_some([*map(str, record)], 12)}")
        case _:
            chat = value_of(record, fields[0]) if fields else record[shape]
            answers, always_chat = [_parsed(chat or [])], True

    if not always_chat and all(isinstance(each, str) for each in (prompt or "", *answers)):
        prompt = prompt or ""
        if shape == "chosen" and not prompt:
            prompt = "".join(shared_start(*answers)).removesuffix(" ")
            answers = [answer[len(prompt) :] for answer in answers]
        return _checked(Example(prompt, answers, {}))

    is_text = isinstance(prompt, str)
    prompt, answers = _messages(prompt, "user"), [_messages(each, "assistant") for each in answers]
    if shape == "chosen" and all(each and each[0]["role"] != "assistant" for each in answers):
        # Each side may be the whole conversation. Then a prompt beside them repeats its start.
        shared = shared_start(*answers)
        repeated = next((n for n, each in enumerate(prompt) if each in shared), len(prompt))
        prompt = ([] if is_text and shared else prompt[:repeated]) + shared
        answers = [answer[len(shared) :] for answer in answers]
    roles = [message["role"] for message in prompt + answers[0]]
    if (system := record.get("system")) and "system" not in roles:
        prompt = _messages(system, "system") + prompt
    settings = _parsed(record.get("chat_template_kwargs") or {})
    if not isinstance(settings, dict):
        raise BadRecordError(f"has {shown(settings)} as chat_template_kwargs, not an object")
    settings = {name: value for name, value in settings.items() if value is not None}
    if tools := _parsed(record.get("tools") or []):
        settings["tools"] = [*map(_parsed, tools)] if isinstance(tools, list) else [tools]
    return _checked(Example(prompt, answers, settings))


def shared_start(one: Iterable[Any], other: Iterable[Any]) -> list[Any]:
    both = zip(one, other, strict=False)
    return [item for item, _ in takewhile(lambda two: two[0] == two[1], both)]


def _checked(example: Example) -> Example | LeftOut:
    if not all(example.answers):
        return LeftOut("with no answer")
    if len(example.answers) == 2 and not example.prompt:
        raise BadRecordError("has no prompt, and its chosen and rejected do not start alike")
    return example


def _plain(record: Mapping[str, Any]) -> dict[str, Any]:
    """pandas gives NaN for what is missing, and arrays for lists."""
    return {name: _listed(value) for name, value in record.items()}


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value


def _shape_of(record: Mapping[str, Any]) -> str | None:
    """A table gives every row all its columns, so one that is null is as good as absent."""
    if all(isinstance(record.get(name), str | list | dict) for name in ("chosen", "rejected")):
        return "chosen"
    for name in _CHATS:
        if _is_messages(record.get(name)):
            return name
    if record.get("prompt") is not None and record.get("completion") is not None:
        return "completion"
    if record.get("instruction") is not None and _first(record, _OUTPUTS) is not None:
        return "instruction"
    return None


def _first(record: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((record[name] for name in names if record.get(name) is not None), None)


def _prompt_of(record: Mapping[str, Any]) -> Any:
    if record.get("prompt") and "chosen" in record:
        return _parsed(record["prompt"]) if _is_messages(record["prompt"]) else record["prompt"]
    asked = [_first(record, ("instruction", "question")), _first(record, ("input", "context"))]
    if not any(asked):
        return _parsed(_first(record, _CHATS) or [])
    try:
        history = [
            turn for user, assistant in record.get("history") or [] for turn in (user, assistant)
        ]
        turns = [*history, "\n\n".join(filter(None, asked))]
    except (TypeError, ValueError):
        raise BadRecordError("has an instruction, input or history that is not text") from None
    return [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(turns)]


def _is_messages(value: Any) -> bool:
    if isinstance(value, str):  # Tables and spreadsheets hold nested values as JSON.
        return value.lstrip("[ \n").startswith("{") and value.startswith("[") and _has_role(value)
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) or (isinstance(value[0], str) and _has_role(value[0]))


def _has_role(text: str) -> bool:
    return any(name in text for name in ('"role"', '"from"', "'role'", "'from'"))


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):  # pandas writes lists to CSV as Python does.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    raise BadRecordError(f"has {shown(value)} where JSON should be")


def _messages(value: Any, role: str) -> Messages:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [*map(_message, value if isinstance(value, list) else [value])]


def _message(given: Any) -> dict[str, Any]:
    given = _parsed(given)
    if not isinstance(given, dict):
        raise BadRecordError(f"has {shown(given)} where a message should be")
    message = {name: _listed(value) for name, value in given.items() if value is not None}
    if "from" in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", "")
    role = str(message.get("role")).lower()
    if role == "function_call":
        calls = _parsed(message.get("content"))
        message["content"] = ""
        calls = calls if isinstance(calls, list) else [calls]
        role, message["tool_calls"] = (
            "assistant",
            [{"type": "function", "function": c} for c in calls],
        )
    message["role"] = _ROLES.get(role, role)
    if message["role"] not in _KNOWN_ROLES:
        raise BadRecordError(
            f"has a message from {shown(given.get('role', given.get('from')))}. The roles are "
            "system, user, assistant and tool"
        )
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else content
    if content is None and message["role"] == "assistant":
        return message if message.get("tool_calls") else message | {"content": ""}
    if not isinstance(content, str):
        raise BadRecordError(f"has {shown(content)} as a message's content, not text")
    return message | {"content": content}
