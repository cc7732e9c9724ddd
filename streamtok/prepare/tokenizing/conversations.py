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
from streamtok.prepare.tokenizing.documents import shown, value_of
from streamtok.prepare.tokenizing.records import BadRecordError, LeftOut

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
_ROLES |= {"function_call": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


class Example(NamedTuple):
    """All messages, or all plain text. Only what follows the prompt may be learnt."""

    prompt: Any
    answers: list[Any]
    """One, or the chosen and then the rejected."""
    settings: dict[str, Any]
    """For the template: `tools`, and the record's `chat_template_kwargs`."""


def kind_of(records: list[Mapping[str, Any]], fields: tuple[str, ...], can_chat: bool) -> str:
    """Return what the first record that is of any known kind holds."""
    kinds = (
        _kind_in_fields(record, fields) if fields else _kind_by_columns(record, can_chat)
        for record in map(_plain, records)
    )
    return next(filter(None, kinds), "text")


def _kind_in_fields(record: Mapping[str, Any], fields: tuple[str, ...]) -> str | None:
    try:
        value = value_of(record, fields[0])
    except BadRecordError:
        return None
    if len(fields) == 1 and isinstance(value, list) and _is_messages(value):
        return "conversations"
    return "text" if value else None


def _kind_by_columns(record: Mapping[str, Any], can_chat: bool) -> str | None:
    """Without a chat template, a record's `text` is read in place of its conversation."""
    shape = _shape_of(record)
    if shape is None:
        return "text" if record.get("text") else None
    kind = "pairs" if shape == "chosen" else "conversations"
    if record.get("text"):
        if not can_chat and shape not in ("chosen", "completion"):
            return "text"
        _log.warning('Reading %s. To read the text instead, pass field="text".', kind)
    return kind


def example_of(record: Any, fields: tuple[str, ...], always_chat: bool) -> Example | LeftOut:
    """With `always_chat`, a prompt and its answers that are plain text are taken as two turns."""
    if not isinstance(record, Mapping):
        raise BadRecordError("is not an object with a conversation, as the first records are")
    record = _plain(record)
    shape = fields[0] if fields else _shape_of(record)
    if shape is None:
        return _without_example(record)
    if fields or shape in _CHATS:
        return _checked(_chat_example(record, [], [_parsed(value_of(record, shape) or [])]))
    if shape == "completion" and str(record.get("label")).lower() == "false":
        return LeftOut("labelled as undesirable")

    prompt, answers = _prompt_and_answers(record, shape)
    is_text = all(isinstance(part, str) for part in (prompt or "", *answers))
    # Plain text has no place for a system prompt.
    if is_text and not always_chat and "system" not in record:
        return _checked(_text_example(prompt or "", answers))
    return _checked(_chat_example(record, prompt, answers))


def _without_example(record: Mapping[str, Any]) -> LeftOut:
    """A record whose columns are there but empty is left out. Any other is bad."""
    if record.get("text") or not any(name in record for name in HEADINGS[1:]):
        raise BadRecordError(f"has no conversation, only {name_some([*map(str, record)], 12)}")
    if any(record.get(name) not in (None, "", []) for name in (*_CHATS, "chosen", "rejected")):
        raise BadRecordError("lacks a part of its conversation or pair")
    return LeftOut("with no answer")


def _prompt_and_answers(record: Mapping[str, Any], shape: str) -> tuple[Any, list[Any]]:
    if shape == "chosen":
        return _prompt_of(record), [*map(_text_or_messages, (record["chosen"], record["rejected"]))]
    if shape == "instruction":
        return _prompt_of(record), [_first(record, _OUTPUTS)]
    if _is_messages(record["prompt"]):
        return _parsed(record["prompt"]), [_text_or_messages(record["completion"])]
    return record["prompt"], [record["completion"]]


def _text_example(prompt: str, answers: list[str]) -> Example:
    if len(answers) == 2 and not prompt:
        prompt = "".join(shared_start(*answers)).removesuffix(" ")
        answers = [answer[len(prompt) :] for answer in answers]
    return Example(prompt, answers, {})


def _chat_example(
    record: Mapping[str, Any], given_prompt: Any, given_answers: list[Any]
) -> Example:
    prompt = _messages(given_prompt, "user")
    answers = [_messages(answer, "assistant") for answer in given_answers]
    if len(answers) == 2 and all(side and side[0]["role"] != "assistant" for side in answers):
        # Each side is the whole conversation, so a prompt beside them may repeat its start.
        shared = shared_start(*answers)
        if shared and isinstance(given_prompt, str):
            prompt = []
        prompt = [*takewhile(lambda message: message not in shared, prompt), *shared]
        answers = [answer[len(shared) :] for answer in answers]
    has_system = any(message["role"] == "system" for message in prompt + answers[0])
    if record.get("system") and not has_system:
        prompt = _messages(record["system"], "system") + prompt
    return Example(prompt, answers, _settings_of(record))


def _settings_of(record: Mapping[str, Any]) -> dict[str, Any]:
    given = _parsed(record.get("chat_template_kwargs") or {})
    if not isinstance(given, dict):
        raise BadRecordError(f"has {shown(given)} as chat_template_kwargs, not an object")
    settings = {name: value for name, value in given.items() if value is not None}
    if tools := _parsed(record.get("tools") or []):
        settings["tools"] = [*map(_parsed, tools)] if isinstance(tools, list) else [tools]
    return settings


def shared_start(one: Iterable[Any], other: Iterable[Any]) -> list[Any]:
    pairs = zip(one, other, strict=False)
    return [item for item, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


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
        return _text_or_messages(record["prompt"])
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
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def _text_or_messages(value: Any) -> Any:
    return _parsed(value) if _is_messages(value) else value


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
        message |= {"content": "", "tool_calls": _tool_calls(message.get("content"))}
    message["role"] = _ROLES.get(role, role)
    if message["role"] not in _KNOWN_ROLES:
        raise BadRecordError(
            f"has a message from {shown(given.get('role', given.get('from')))}. The roles are "
            "system, user, assistant and tool"
        )
    if message.get("content") is None and message["role"] == "assistant":
        return message if message.get("tool_calls") else message | {"content": ""}
    return message | {"content": _text_of(message.get("content"))}


def _tool_calls(content: Any) -> list[dict[str, Any]]:
    calls = _parsed(content)
    calls = calls if isinstance(calls, list) else [calls]
    return [{"type": "function", "function": call} for call in calls]


def _text_of(content: Any) -> str:
    """A content is a string, or a list of parts that each have a `text`."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    raise BadRecordError(f"has {shown(content)} as a message's content, not text")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
