"""The built-in rules that turn a record into a text, or into the messages of a chat."""

from __future__ import annotations

import ast
import contextlib
import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardpipe.errors import Reject

Span: TypeAlias = tuple[int, int]
Message: TypeAlias = dict[str, Any]

PLAIN_FIELDS = ("text", "instruction", "content", "response", "output")
CHAT_FIELDS = ("messages", "conversations")
_ORCA_FIELDS = ("question", "response")
_ALPACA_FIELDS = ("instruction", "output")
_KNOWN_FIELDS = {*PLAIN_FIELDS, *CHAT_FIELDS, *_ORCA_FIELDS, "system_prompt", "input", "tools"}
_SPEAKERS = {"human": "user", "gpt": "assistant"}


class Text(NamedTuple):
    """A text, and the spans of its characters that are the assistant's."""

    text: str
    targets: list[Span]


def known_fields(names: Iterable[Any]) -> dict[str, str]:
    """The names that a rule may use, by their lower-case form. The exact form wins."""
    found: dict[str, str] = {}
    for name in names:
        known = name.lower() if isinstance(name, str) else name
        if known in _KNOWN_FIELDS and (known == name or known not in found):
            found[known] = name
    return found


def plain_fields(names: Iterable[Any]) -> list[str]:
    """The fields to take a text from as it is, best first. None if a template may apply."""
    known = known_fields(names)
    templates = (*([name] for name in CHAT_FIELDS), _ORCA_FIELDS, _ALPACA_FIELDS)
    if any(known.keys() >= set(needed) for needed in templates):
        return []
    return [known[name] for name in PLAIN_FIELDS if name in known]


def text_of(record: Any, field: str | None = None) -> Text:
    """The text of `field`, or else of the first rule that fits. Raises `Reject` if none does."""
    values = _values(record, field)
    if messages := _chat(values):
        return _transcript(messages)
    if values.keys() >= set(_ORCA_FIELDS):
        system, question, response = _strings(values, "system_prompt", *_ORCA_FIELDS)
        return _answered(f"### System:\n{system}\n\n### Question:\n{question}", response)
    if values.keys() >= set(_ALPACA_FIELDS):
        given, instruction, output = _strings(values, "input", *_ALPACA_FIELDS)
        given = f"\n\n### Input:\n{given}" if given else ""
        return _answered(f"### Instruction:\n{instruction}{given}", output)
    for name in PLAIN_FIELDS:
        if name in values:
            return Text(_string(values[name], field or name), [])
    raise no_text(record, field)


def chat_of(record: Any, field: str | None = None) -> tuple[list[Message], list[Any] | None]:
    """The record's messages, each with a role and a text as content, and its tools."""
    values = _values(record, field)
    if messages := _chat(values):
        return messages, _list(record.get("tools")) or None
    if values.keys() >= set(_ORCA_FIELDS):
        system, question, answer = _strings(values, "system_prompt", *_ORCA_FIELDS)
    elif values.keys() >= set(_ALPACA_FIELDS):
        given, instruction, answer = _strings(values, "input", *_ALPACA_FIELDS)
        system, question = "", f"{instruction}\n\n{given}" if given else instruction
    elif values.keys() & PLAIN_FIELDS:
        raise Reject("not_a_chat", "it is a plain text. Tokenize it without the chat template.")
    else:
        raise no_text(record, field)
    turns = [("system", system)] * bool(system) + [("user", question), ("assistant", answer)]
    return [{"role": role, "content": content} for role, content in turns], None


def is_assistant(message: Message) -> bool:
    return message["role"].lower() in ("assistant", "gpt", "model")


def no_text(fields: Iterable[Any], field: str | None) -> Reject:
    """Why a record with these fields has no text."""
    names = list(fields)
    if field in names:
        return Reject("no_text", f"its field {field!r} is null or holds no messages")
    if field is not None:
        return Reject("no_text", f"it has no field {field!r}. Its fields are {names}.")
    return Reject(
        "no_text",
        f"no rule finds a text in its fields {names}. Name one with --text-col or to_text(field).",
    )


def _values(record: Any, field: str | None) -> dict[str, Any]:
    """The values that are not null, under the names that the rules know."""
    if isinstance(record, str):
        return {"text": record}
    if not isinstance(record, Mapping):
        raise Reject("no_text", f"it is a {type(record).__name__}, not a dict or a str")
    if field is None:
        values = {known: record[name] for known, name in known_fields(record).items()}
    else:
        value = record.get(field)
        values = {"messages" if isinstance(value, list | tuple | np.ndarray) else "text": value}
    return {name: value for name, value in values.items() if not _is_null(value)}


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas' null is NaN


def _string(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if _is_null(value):
        return ""
    if isinstance(value, numbers.Real):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise Reject("bad_text", f"{name!r} is not UTF-8") from None
    raise Reject("bad_text", f"{name!r} is a {type(value).__name__}, not a text")


def _strings(values: Mapping[str, Any], *names: str) -> list[str]:
    return [_string(values.get(name), name) for name in names]


def _list(value: Any) -> list[Any]:
    """The items of a list, which a CSV file holds as text. Anything else has none."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parsed(value)
    return list(value) if isinstance(value, list | tuple | np.ndarray) else []


def _parsed(text: str) -> Any:
    """JSON, or the Python literal that pandas writes."""
    for parse in (json.loads, ast.literal_eval):
        # Python's parser reports nesting that is too deep as a MemoryError.
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    raise Reject("bad_text", f"{text!r:.60} is neither a JSON list nor a Python one")


def _chat(values: Mapping[str, Any]) -> list[Message]:
    for name in CHAT_FIELDS:
        if turns := _list(values.get(name)):
            return [_message(turn) for turn in turns]
    return []


def _message(turn: Any) -> Message:
    if not isinstance(turn, Mapping):
        raise Reject("bad_text", f"a message is a {type(turn).__name__}, not a role and a content")
    if not turn.keys() & {"role", "content", "from", "value"}:
        raise Reject("bad_text", f"a message has {list(turn)}, not a role and a content")
    message = {key: value for key, value in turn.items() if not _is_null(value)}
    speaker, value = _string(message.pop("from", None), "from"), message.pop("value", None)
    role = _string(message.get("role"), "role") or _SPEAKERS.get(speaker.lower(), speaker)
    return {**message, "role": role or "user", "content": _content(message.get("content", value))}


def _content(content: Any) -> str:
    if not isinstance(content, list | tuple | np.ndarray):
        return _string(content, "content")
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
    return "".join(_string(text, "content") for text in texts)


def _transcript(messages: list[Message]) -> Text:
    lines, targets, end = [], [], 0
    for message in messages:
        lines.append(f"{message['role'].capitalize()}: {message['content']}\n")
        end += len(lines[-1])
        if is_assistant(message) and message["content"].strip():
            targets.append((end - len(message["content"]) - 1, end))
    return Text("".join(lines), targets)


def _answered(prompt: str, response: str) -> Text:
    text = f"{prompt}\n\n### Response:\n{response}"
    return Text(text, [(len(text) - len(response), len(text))] if response.strip() else [])
