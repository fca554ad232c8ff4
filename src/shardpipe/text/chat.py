"""Renders chats with a tokenizer's own template, and finds the assistant's turns in them."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardpipe.errors import InputError, Reject, UsageError
from shardpipe.extras import require
from shardpipe.text.pretrained import token_text
from shardpipe.text.templates import Message, Span, Text, is_assistant
from shardpipe.text.tokenizer import Tokenizer

_MARK = "\ufdd0\ufdd1"  # Unicode reserves these for a program's own use
_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(?:end)?generation\s*([-+]?%\})")
_PLAIN_KEYS = {"role", "content", "name"}


@dataclass(frozen=True)
class _Chat:
    messages: list[Message]
    tools: list[Any] | None


class ChatTemplate:
    """A tokenizer's template. transformers renders it, in its sandbox."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._templates = _templates_of(tokenizer)
        self._variables = _token_variables(tokenizer)
        tokens = sorted(tokenizer.special_tokens, key=len, reverse=True)
        special = "|".join(map(re.escape, tokens)) or "(?!)"
        self._special = re.compile(special)
        self._closing = re.compile(rf"\s*(?:{special})|\S*\n?")
        self._tokenizer = tokenizer
        self._check_syntax()

    def __fingerprint__(self) -> str:
        return f"{self._tokenizer.__fingerprint__()}{sorted(self._variables.items())}"

    def render(self, messages: list[Message], tools: list[Any] | None, *, labels: bool) -> Text:
        """The chat's text, with the assistant's spans if `labels`. A bad chat raises `Reject`."""
        for string in _strings_in([messages, tools]):
            if forged := self._special.search(string):
                raise Reject("special_token", f"a message holds {forged[0]}, and may forge a turn")
        chat = _Chat(messages, tools)
        text = self._render(chat, messages)
        return Text(text, self._targets(chat, text) if labels else [])

    def _template(self, chat: _Chat) -> str:
        default = self._templates["default"]
        return self._templates.get("tool_use", default) if chat.tools else default

    def _render(
        self, chat: _Chat, messages: list[Message], *, template: str = "", prompt: bool = False
    ) -> str:
        renderer = require(
            "transformers.utils.chat_template_utils",
            extra="transformers",
            purpose="a chat template",
        )
        jinja = require("jinja2", extra="transformers", purpose="a chat template")
        try:
            (text,), _ = renderer.render_jinja_template(
                conversations=[messages],
                tools=chat.tools,
                chat_template=template or self._template(chat),
                add_generation_prompt=prompt,
                **self._variables,
            )
        except jinja.TemplateSyntaxError as error:
            raise InputError(
                f"the chat template of {self._tokenizer.name} is not valid Jinja (line "
                f"{error.lineno}: {error.message}). Repair it."
            ) from None
        except (jinja.TemplateError, TypeError, ValueError) as error:
            raise Reject("chat_template", f"the template refuses it: {error}") from None
        return str(text)

    def _check_syntax(self) -> None:
        greeting = [{"role": "user", "content": "Hello"}]
        with contextlib.suppress(Reject):
            self._render(_Chat(greeting, None), greeting)

    def _targets(self, chat: _Chat, text: str) -> list[Span]:
        if _GENERATION_TAG.search(self._template(chat)):
            return self._marked_spans(chat, text)
        spans = []
        for turn, message in enumerate(chat.messages):
            is_plain = message.keys() <= _PLAIN_KEYS
            if not is_assistant(message) or (is_plain and not message["content"].strip()):
                continue
            # Tool calls and reasoning lie outside the content, so only the prompt finds them.
            ways = (self._span_of_content, self._span_after_prompt)[:: 1 if is_plain else -1]
            span = ways[0](chat, turn, text) or ways[1](chat, turn, text)
            if span is None:
                raise Reject("chat_template", "an assistant's turn cannot be found in its text")
            spans.append(span)
        return spans

    def _marked_spans(self, chat: _Chat, text: str) -> list[Span]:
        """What the template puts between `generation` tags, with a closing token left outside."""
        # Tags stay on both sides of the mark, so that whitespace is trimmed as before.
        template = _GENERATION_TAG.sub(rf"\1 if true %}}{_MARK}{{% endif \2", self._template(chat))
        pieces = self._render(chat, chat.messages, template=template).split(_MARK)
        if "".join(pieces) != text:
            raise Reject("chat_template", "an assistant's turn cannot be found in its text")
        edges = list(itertools.accumulate(map(len, pieces)))
        spans = []
        for start, end in zip(edges[::2], edges[1::2], strict=False):
            closing = self._special.match(text, end)
            is_open = closing and not self._special.search(text, start, end)
            spans.append((start, closing.end() if closing and is_open else end))
        return spans

    def _span_of_content(self, chat: _Chat, turn: int, text: str) -> Span | None:
        """What changes with the turn's content, and the token that closes it."""
        messages = list(chat.messages)
        messages[turn] = {**messages[turn], "content": _MARK}
        before, mark, after = self._render(chat, messages).partition(_MARK)
        end = len(text) - len(after)
        if not (mark and len(before) <= end and text.startswith(before) and text.endswith(after)):
            return None
        closing = self._closing.match(text, end)
        return len(before), closing.end() if closing else end

    def _span_after_prompt(self, chat: _Chat, turn: int, text: str) -> Span | None:
        """What the turn adds to the prompt that asks for it."""
        if turn == 0:
            return None
        prompt = self._render(chat, chat.messages[:turn], prompt=True)
        answered = self._render(chat, chat.messages[: turn + 1])
        if not (answered.startswith(prompt) and text.startswith(answered)):
            return None
        is_closed = answered.rstrip().endswith(tuple(self._tokenizer.special_tokens))
        return len(prompt), len(answered.rstrip() if is_closed else answered)


def _templates_of(tokenizer: Tokenizer) -> dict[str, str]:
    """The templates by name. A configuration holds one, a dict of them, or a list."""
    match tokenizer.config.get("chat_template"):
        case str(template) if template:
            templates = {"default": template}
        case dict(named):
            templates = named
        case list(entries):
            templates = {entry.get("name"): entry.get("template") for entry in entries}
        case _:
            templates = {}
    if "default" not in templates:
        raise UsageError(
            f"{tokenizer.name} has no default chat template. Use the tokenizer of a chat model, "
            "put a chat_template.jinja beside its tokenizer.json, or use the built-in templates."
        )
    return templates


def _token_variables(tokenizer: Tokenizer) -> dict[str, str]:
    """`eos_token` and the like, which templates may use."""
    texts = {id_: text for text, id_ in tokenizer.special_tokens.items()}
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    variables = {name: texts[id_] for name, id_ in ids.items() if id_ is not None and id_ in texts}
    for name, entry in tokenizer.config.items():
        if name.endswith("_token") and (text := token_text(entry)) is not None:
            variables[name] = text
    return variables


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings_in(item)
