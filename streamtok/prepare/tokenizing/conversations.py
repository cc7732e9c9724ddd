"""Conversations and preference pairs, known by their columns, in one form."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain, cycle, takewhile
from typing import Any, NamedTuple

from streamtok.errors import name_some
from streamtok.prepare.tokenizing.documents import BadRecordError, LeftOut, value_of
from streamtok.prepare.tokenizing.messages import MEDIA, listed, messages_of, parsed, plain, tool_of

_log = logging.getLogger("streamtok")

_CHATS = ("messages", "conversations", "conversation")
_SYNONYMS = {
    **dict.fromkeys(("preferred_output", "chosen_messages"), "chosen"),
    **dict.fromkeys(("non_preferred_output", "rejected_messages"), "rejected"),
    "response": "output",
    "context": "input",
    "kto_tag": "label",
    "functions": "tools",
}
HEADINGS = (*_CHATS, "completion", "instruction", "chosen", "preferred_output", "chosen_messages")
COLUMNS = (*HEADINGS, *_SYNONYMS, *_SYNONYMS.values(), *MEDIA, "prompt", "question", "history")
COLUMNS += ("system", "chat_template_kwargs", "enable_thinking")
_WRITTEN_MESSAGES = re.compile(r"""\[\s*\{.*["'](role|from)["']""", re.DOTALL)


class Example(NamedTuple):
    """All messages, or all plain text. Only what follows the prompt may be learnt."""

    prompt: Any
    answers: list[Any]
    """One, or the chosen and then the rejected."""
    settings: dict[str, Any]
    """For the template: `tools`, and the record's `chat_template_kwargs`."""


def kind_of(records: list[Mapping[str, Any]], fields: tuple[str, ...], can_chat: bool) -> str:
    """Return what the first record that is of any known kind holds."""
    for record in map(_plain, records):
        if fields:
            with suppress(BadRecordError):
                if value := value_of(record, fields[0]):
                    is_text = len(fields) > 1 or (fields == ("text",) and isinstance(value, str))
                    return "text" if is_text or not _is_messages(value) else "conversations"
        elif (shape := _shape_of(record)) in ("chosen", "completion") or (shape and can_chat):
            kind = "pairs" if shape == "chosen" else "conversations"
            if record.get("text"):
                _log.warning('Reading %s. To read the text instead, pass field="text".', kind)
            return kind
        elif shape or record.get("text"):  # With no template, `text` is read if it is there.
            return "text" if record.get("text") else "conversations"
    return "text"


def example_of(given: Any, fields: tuple[str, ...], always_chat: bool) -> Example | LeftOut:
    """With `always_chat`, a prompt and its answers that are plain text are taken as two turns."""
    if not isinstance(given, Mapping):
        raise BadRecordError("is not an object with a conversation, as the first records are")
    record = _plain(given)
    if (shape := fields[0] if fields else _shape_of(record)) is None:
        filled = [str(name) for name in given if record[name]]
        if given.keys().isdisjoint(HEADINGS) or {*filled} & {"text", *_CHATS, "chosen", "rejected"}:
            raise BadRecordError(f"has no whole conversation or pair, only {name_some(filled, 12)}")
        return LeftOut("with no answer")
    if shape != "chosen" and str(record.get("label")).lower() == "false":
        return LeftOut("labelled as undesirable")
    if record.get("preferred_output") and isinstance(asked := parsed(record.get("input")), dict):
        record |= asked | {"input": None}

    is_whole = bool(fields) or shape in _CHATS
    prompt, answers = ([], [listed(value_of(record, shape))]) if is_whole else _sides(record, shape)
    if len(answers) == 2 and answers[0] == answers[1]:
        return LeftOut("with equal sides")
    is_text = all(isinstance(part, str) for part in (prompt or "", *answers))
    if always_chat or "system" in record or not is_text:  # Plain text has no place for a system.
        example = _chat_example(record, prompt, answers)
    elif len(answers) == 2 and not prompt:
        prompt = "".join(shared_start(*answers)).removesuffix(" ")
        example = Example(prompt, [answer[len(prompt) :] for answer in answers], {})
    else:
        example = Example(prompt or "", answers, {})
    if not all(side.strip() if isinstance(side, str) else side for side in example.answers):
        return LeftOut("with no answer")
    if len(answers) == 2 and not example.prompt:
        raise BadRecordError("has no prompt, and its chosen and rejected do not start alike")
    has_answer_apart = is_whole and not fields and record.get("completion")
    if has_answer_apart and example.answers[0][-1]["role"] != "assistant":
        raise BadRecordError(f"has its last answer in completion. Rename {shape} to prompt")
    return example


def attached_to(record: Mapping[str, Any], example: Example) -> set[str]:
    """Name what a record holds and its example has no place for."""
    names = {MEDIA[key] for key in MEDIA.keys() & record.keys() if plain(record[key])}
    if isinstance(example.prompt, str):
        return names | {"tools"} if listed(plain(record.get("tools"))) else names
    messages = [*example.prompt, *chain.from_iterable(example.answers)]
    system = record.get("system")
    if isinstance(system, str) and not any(system.strip() in each["content"] for each in messages):
        names.add("system")  # The messages have another.
    return names.union(*(message.get("attached", ()) for message in messages))


def shared_start(one: Iterable[Any], other: Iterable[Any]) -> list[Any]:
    pairs = zip(one, other, strict=False)
    return [item for item, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _plain(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record in JSON's types, with its columns under their usual names too."""
    record = {name: plain(value) for name, value in given.items()}
    for name, usual in _SYNONYMS.items():
        if record.get(name) is not None and record.get(usual) in (None, "", []):
            record[usual] = record[name]
    return record


def _shape_of(record: Mapping[str, Any]) -> str | None:
    """A table gives every row all its columns, so one that is null is as good as absent."""
    if all(isinstance(record.get(name), str | list | dict) for name in ("chosen", "rejected")):
        return "chosen"
    for name in _CHATS:
        if _is_messages(record.get(name)):
            return name
    if record.get("prompt") is not None and record.get("completion") is not None:
        return "completion"
    if record.get("instruction") is not None and record.get("output") is not None:
        return "instruction"
    return None


def _sides(record: Mapping[str, Any], shape: str) -> tuple[Any, list[Any]]:
    """Return the prompt and the answers, each as text or as messages."""
    if shape == "completion":  # After a plain prompt, what looks like JSON is the answer's text.
        prompt, answer = record["prompt"], record["completion"]
        return _unpacked(prompt), [_unpacked(answer) if _is_messages(prompt) else answer]
    is_pair = shape == "chosen"
    answers = [_unpacked(record[side]) for side in ("chosen", "rejected") if is_pair]
    if is_pair and record.get("prompt"):
        return _unpacked(record["prompt"]), answers
    question = record.get("instruction") or record.get("question")
    asked = [text for text in (question, record.get("input")) if text]
    history = listed(record.get("history"))
    are_exchanges = all(isinstance(each, list) and len(each) == 2 for each in history)
    if not (are_exchanges and all(isinstance(text, str) for text in asked)):
        raise BadRecordError("has an instruction, input or history that is not text")
    turns = zip(cycle(("user", "assistant")), chain(*history, ["\n\n".join(asked)]))
    earlier: Any = next(filter(None, map(record.get, _CHATS)), [])
    messages = [{"role": role, "content": text} for role, text in turns]
    prompt = messages if asked or history else parsed(earlier)
    return prompt, answers or [record["output"]]


def _chat_example(record: Mapping[str, Any], asked: Any, sides: list[Any]) -> Example:
    prompt = messages_of(asked, "user")
    answers = [messages_of(side, "assistant") for side in sides]
    if len(answers) == 2 and all(side and side[0]["role"] != "assistant" for side in answers):
        # Each side is the whole conversation, so a prompt beside them may repeat its start.
        shared = shared_start(*answers)
        if shared and isinstance(asked, str):
            prompt = []
        prompt = [*takewhile(lambda message: message not in shared, prompt), *shared]
        answers = [answer[len(shared) :] for answer in answers]
    if record.get("system") and all(each["role"] != "system" for each in prompt + answers[0]):
        prompt = messages_of(record["system"], "system") + prompt

    if not isinstance(settings := plain(parsed(record.get("chat_template_kwargs") or {})), dict):
        raise BadRecordError("has chat_template_kwargs that are not an object")
    if (thinks := record.get("enable_thinking")) not in (None, ""):
        settings.setdefault("enable_thinking", str(thinks).lower() not in ("false", "0", "0.0"))
    if tools := listed(record.get("tools") or settings.pop("tools", [])):
        settings["tools"] = [*map(tool_of, tools)]
    return Example(prompt, answers, settings)


def _unpacked(value: Any) -> Any:
    return parsed(value) if _is_messages(value) else value


def _is_messages(value: Any) -> bool:
    """Whether it is a list of messages, a list of their JSON, or the JSON of such a list."""
    if isinstance(value, list) and value:
        return isinstance(value[0], dict) or _is_messages(f"[{value[0]}")
    return isinstance(value, str) and _WRITTEN_MESSAGES.match(value) is not None
