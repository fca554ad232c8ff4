"""Finds a tokenizer.json and its configuration: on the hub, on disk or in a live object."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardpipe.errors import InputError, NoInputError, UsageError
from shardpipe.text.ranked import sentencepiece, tiktoken

ADDITIONAL_TEMPLATES = "additional_chat_templates"
"""A folder of templates by name, and the key of the configuration that holds its contents."""

_HOW_TO_SAVE = (
    "transformers writes one with AutoTokenizer.from_pretrained(...).save_pretrained(DIR)."
)


@dataclass(frozen=True)
class TokenizerFiles:
    """A tokenizer.json, with tokenizer_config.json and the model's config.json where known."""

    name: str
    json: str
    config: dict[str, Any] = field(default_factory=dict)
    model_config: dict[str, Any] = field(default_factory=dict)


def find_files(source: object, revision: str | None = None) -> TokenizerFiles:
    """Read a hub name, a folder, a file, or another library's tokenizer."""
    if isinstance(source, TokenizerFiles):
        return source
    if not isinstance(source, (str, os.PathLike)):
        return _from_object(source)
    path = Path(source).expanduser()
    if os.path.exists(path):
        main = path / "tokenizer.json" if path.is_dir() else path
        if not main.is_file():
            others = sorted([*path.glob("*.model"), *path.glob("*.tiktoken")])
            hint = f" Or pass the file {others[0]} itself." if others else ""
            raise NoInputError(f"{path} has no tokenizer.json. {_HOW_TO_SAVE}{hint}")
        if main.suffix != ".json" and (converted := _converted(str(source), main.read_bytes())):
            return converted
        return _from_files(str(source), main, main.parent.joinpath)
    is_file_name = path.suffix in (".json", ".model", ".tiktoken")
    if not isinstance(source, str) or source.startswith(("/", ".", "~")) or is_file_name:
        raise NoInputError(f"the tokenizer {source} does not exist. Check the path.")
    return _from_hub(source, revision)


def tiktoken_files(source: str | os.PathLike[str], settings: tiktoken.Settings) -> TokenizerFiles:
    if not (path := Path(source).expanduser()).is_file():
        raise NoInputError(f"the tokenizer {source} is not a file. Check the path.")
    name = os.fspath(source)
    return TokenizerFiles(name, *tiktoken.convert_file(name, path.read_bytes(), settings))


def token_text(entry: object) -> str | None:
    """The text of a special token, which a configuration gives plainly or as an object."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def _converted(name: str, data: bytes) -> TokenizerFiles | None:
    """The content tells, since Llama 3's tokenizer.model is a tiktoken file."""
    if tiktoken.is_tiktoken(data):
        return TokenizerFiles(name, *tiktoken.convert_file(name, data))
    if sentencepiece.is_sentencepiece(data):
        return TokenizerFiles(name, *sentencepiece.convert_file(name, data))
    return None


def _from_hub(name: str, revision: str | None) -> TokenizerFiles:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import EntryNotFoundError  # type: ignore[attr-defined]

    def beside(filename: str) -> Path | None:
        # A snapshot is named after its commit, whose files never change once they are cached.
        commit = main.parent.name
        cached = try_to_load_from_cache(name, filename, revision=commit)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(name, filename, revision=commit))
        except EntryNotFoundError:
            return None

    try:
        main = Path(hf_hub_download(name, "tokenizer.json", revision=revision))
        return _from_files(name, main, beside)
    except InputError:
        raise
    except Exception as error:  # what the hub's HTTP client raises differs by version
        cause = " ".join(str(error).split())
        raise InputError(
            f"the tokenizer {name!r} is not a local path, and its tokenizer.json could not be "
            f"fetched from the Hugging Face hub ({cause}). Check the name and your login, or "
            "pass a folder or file."
        ) from error


def _from_files(name: str, main: Path, beside: Callable[[str], Path | None]) -> TokenizerFiles:
    config = _read_object(beside("tokenizer_config.json"))
    for key, value in _read_object(beside("special_tokens_map.json")).items():
        if config.get(key) is None:
            config[key] = value
    template = beside("chat_template.jinja")
    if template is not None and template.is_file():
        config["chat_template"] = _read_text(template)
    for use in ("default", "tool_use"):  # transformers picks no other name by itself
        if use == "default" and "chat_template" in config:
            continue
        template = beside(f"{ADDITIONAL_TEMPLATES}/{use}.jinja")
        if template is None or not template.is_file():
            break
        config.setdefault(ADDITIONAL_TEMPLATES, {})[use] = _read_text(template)
    return TokenizerFiles(name, _read_text(main), config, _read_object(beside("config.json")))


def _from_object(source: Any) -> TokenizerFiles:
    if hasattr(source, "_mergeable_ranks") and hasattr(source, "_pat_str"):
        name, ranks = getattr(source, "name", "tiktoken"), source._mergeable_ranks
        settings = tiktoken.Settings(source._pat_str, source._special_tokens)
        return TokenizerFiles(name, *tiktoken.convert(name, ranks, settings))
    backend = getattr(source, "backend_tokenizer", source)
    if not hasattr(backend, "to_str"):
        raise UsageError(
            f"cannot load a tokenizer from a {type(source).__name__}. Pass a hub name, a folder, "
            "a tokenizer's file, a fast transformers tokenizer, a tokenizers.Tokenizer or a "
            "tiktoken.Encoding."
        )
    config = dict(getattr(source, "special_tokens_map", {}))
    if template := getattr(source, "chat_template", None):
        config["chat_template"] = template
    name = getattr(source, "name_or_path", "") or type(source).__name__
    return TokenizerFiles(name, backend.to_str(), config)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text, so it is not part of a tokenizer.json. {_HOW_TO_SAVE}"
        ) from None


def _read_object(path: Path | None) -> dict[str, Any]:
    if path is None or not path.is_file():
        return {}
    try:
        parsed = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Repair or remove it.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{path} does not hold a JSON object. Repair or remove it.")
    return parsed
