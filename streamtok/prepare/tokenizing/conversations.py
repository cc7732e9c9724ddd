"""Conversations and preference pairs, known by their columns, in one form."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain, takewhile
from typing import Any, NamedTuple

from streamtok.errors import name_some
from streamtok.prepare.tokenizing.documents import shown, value_of
from streamtok.prepare.tokenizing.messages import (
    MEDIA,
    listed,
    messages_of,
    parsed,
    plain,
    require_json,
    tool_of,
)
from streamtok.prepare.tokenizing.records import BadRecordError, LeftOut

_log = logging.getLogger("streamtok")

_CHATS = ("messages", "conversations", "conversation")
_OUTPUTS = ("output", "response")
_SIDES = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
_SIDES |= {"chosen_messages": "chosen", "rejected_messages": "rejected"}
_LABELS = ("label", "kto_tag")
HEADINGS = ("text", *_CHATS, "completion", "instruction", "chosen", *_SIDES)
COLUMNS = (
    *HEADINGS,
    *_OUTPUTS,
    *("prompt", "question", "input", "context", "rejected", *_LABELS, *MEDIA),
    *("system", "history", "tools", "functions", "chat_template_kwargs", "enable_thinking"),
)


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
    if shape != "chosen" and any(str(record.get(name)).lower() == "false" for name in _LABELS):
        return LeftOut("labelled as undesirable")
    if fields or shape in _CHATS:
        return _checked(_chat_example(record, [], [listed(value_of(record, shape))]))

    prompt, answers = _prompt_and_answers(record, shape)
    is_text = all(isinstance(part, str) for part in (prompt or "", *answers))
    if len(answers) == 2 and answers[0] == answers[1]:
        return LeftOut("with equal sides")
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
        return parsed(record["prompt"]), [_text_or_messages(record["completion"])]
    return record["prompt"], [record["completion"]]


def _text_example(prompt: str, answers: list[str]) -> Example:
    if len(answers) == 2 and not prompt:
        prompt = "".join(shared_start(*answers)).removesuffix(" ")
        answers = [answer[len(prompt) :] for answer in answers]
    return Example(prompt, answers, {})


def _chat_example(
    record: Mapping[str, Any], given_prompt: Any, given_answers: list[Any]
) -> Example:
    prompt = messages_of(given_prompt, "user")
    answers = [messages_of(answer, "assistant") for answer in given_answers]
    if len(answers) == 2 and all(side and side[0]["role"] != "assistant" for side in answers):
        # Each side is the whole conversation, so a prompt beside them may repeat its start.
        shared = shared_start(*answers)
        if shared and isinstance(given_prompt, str):
            prompt = []
        prompt = [*takewhile(lambda message: message not in shared, prompt), *shared]
        answers = [answer[len(shared) :] for answer in answers]
    has_system = any(message["role"] == "system" for message in prompt + answers[0])
    if record.get("system") and not has_system:
        prompt = messages_of(record["system"], "system") + prompt
    return Example(prompt, answers, _settings_of(record))


def attached_to(record: Mapping[str, Any], example: Example) -> set[str]:
    """Name what a record holds and its example has no place for."""
    names = {MEDIA[key] for key in MEDIA.keys() & record.keys() if plain(record[key])}
    if isinstance(example.prompt, str):
        return names if plain(record.get("tools")) in (None, "", "[]", []) else names | {"tools"}
    messages = [*example.prompt, *chain.from_iterable(example.answers)]
    system = record.get("system")
    if isinstance(system, str) and not any(system.strip() in each["content"] for each in messages):
        names.add("system")  # The messages have another.
    return names.union(*(message.get("attached", ()) for message in messages))


def _settings_of(record: Mapping[str, Any]) -> dict[str, Any]:
    given = parsed(record.get("chat_template_kwargs") or {})
    if not isinstance(given, dict):
        raise BadRecordError(f"has {shown(given)} as chat_template_kwargs, not an object")
    settings = require_json(plain(given), "chat_template_kwargs")
    if (thinks := record.get("enable_thinking")) not in (None, ""):
        settings.setdefault("enable_thinking", str(thinks).lower() not in ("false", "0", "0.0"))
    if tools := listed(record.get("tools") or record.get("functions") or settings.pop("tools", [])):
        settings["tools"] = [*map(tool_of, tools)]
    return settings


def shared_start(one: Iterable[Any], other: Iterable[Any]) -> list[Any]:
    pairs = zip(one, other, strict=False)
    return [item for item, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _checked(example: Example) -> Example | LeftOut:
    if not all(side.strip() if isinstance(side, str) else side for side in example.answers):
        return LeftOut("with no answer")
    if len(example.answers) == 2 and not example.prompt:
        raise BadRecordError("has no prompt, and its chosen and rejected do not start alike")
    return example


def _plain(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record in JSON's types, with a pair's columns under their usual names."""
    record = {name: plain(value) for name, value in given.items()}
    sides = {side: record[name] for name, side in _SIDES.items() if record.get(name)}
    with suppress(BadRecordError):  # Then `input` is the question itself.
        if sides and isinstance(asked := parsed(record.get("input")), dict):
            record |= {"prompt": asked.get("messages"), "tools": asked.get("tools"), "input": None}
    return record | sides if len(sides) == 2 else record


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
        return parsed(_first(record, _CHATS) or [])
    try:
        history = [
            turn for user, assistant in record.get("history") or [] for turn in (user, assistant)
        ]
        turns = [*history, "\n\n".join(filter(None, asked))]
    except (TypeError, ValueError):
        raise BadRecordError("has an instruction, input or history that is not text") from None
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def _text_or_messages(value: Any) -> Any:
    return parsed(value) if _is_messages(value) else value


def _is_messages(value: Any) -> bool:
    if isinstance(value, str):
        return value.lstrip("[ \n").startswith("{") and value.startswith("[") and _has_role(value)
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) or (isinstance(value[0], str) and _has_role(value[0]))


def _has_role(text: str) -> bool:
    return any(name in text for name in ('"role"', '"from"', "'role'", "'from'"))
