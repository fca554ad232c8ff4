"""Text or chats to token shards."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import shardpipe as sp
from shardpipe.arguments import whole_number
from shardpipe.errors import warn
from shardpipe.recipes.curation import Curation
from shardpipe.recipes.tokenize_keep import warn_of_absent_fields, with_kept_fields
from shardpipe.streams.sources.choosing import Paths

if TYPE_CHECKING:
    from typing_extensions import Unpack


def tokenize(
    dataset: Paths | sp.Pipe,
    tokenizer: object,
    output_dir: str | os.PathLike[str],
    *,
    text_col: str | None = None,
    max_length: int = 2048,
    layout: str = "documents",
    batch_size: int = 10_000,
    level: int = 3,
    max_shards: int | None = None,
    clean: bool = True,
    parse_special: bool = False,
    chat_template: bool = False,
    labels: bool = False,
    val_fraction: float = 0.0,
    val_key: str | None = None,
    keep: str | Iterable[str] = (),
    quality: str | Sequence[str] = (),
    quality_rules: Mapping[str, Any] | None = None,
    decontaminate: Paths = (),
    dedup: bool | str = False,
    near_dedup: bool = False,
    overwrite: bool = False,
    append: bool = False,
    **options: Unpack[sp.WriteOptions],
) -> sp.Report:
    """Do what `shardpipe tokenize` does; the arguments are its flags.

    `dataset` is a pipe of records, or what `read_corpus` takes. `tokenizer` is what
    `Tokenizer.from_pretrained` takes.
    """
    _check_choices(layout, max_length, val_fraction, val_key, chat_template and parse_special)
    key = val_key or "text"
    kept = (keep,) if isinstance(keep, str) else tuple(keep)
    curation = Curation(quality, quality_rules, decontaminate, dedup, near_dedup)
    needed = [key] * bool(val_fraction) + curation.fields
    keep = list(dict.fromkeys([*needed, *kept]))
    if not isinstance(dataset, sp.Pipe):
        dataset = sp.read_corpus(dataset, field=text_col, keep=keep)
    dataset = with_kept_fields(dataset, kept, layout)
    loaded = sp.Tokenizer.from_pretrained(tokenizer)
    if not chat_template:
        _check_separators(loaded, layout)
    sink = sp.TokenSink(
        output_dir,
        loaded,
        rows_per_shard=whole_number("--batch-size", batch_size),
        level=level,
        layout=layout,
        length=None if layout == "documents" else max_length,
        split_field="split" if val_fraction else None,
        keep=kept,
        overwrite=overwrite,
        append=append,
    )

    limit = 0 if layout == "packed" else max_length
    if chat_template:
        pipe = dataset.tokenize_chat(loaded, limit, field=text_col, labels=labels, keep=keep)
    else:
        pipe = dataset.to_text(text_col, labels=labels, keep=keep)
        pipe = pipe.clean_text() if clean else pipe
    pipe = curation.applied(pipe)
    if val_fraction:
        pipe = pipe.split_by(key, val_fraction)
    if not chat_template:
        pipe = pipe.tokenize(loaded, limit, parse_special=parse_special)
    if needed:
        pipe = pipe.select(
            "input_ids", *["labels"] * labels, *["split"] * bool(val_fraction), *kept
        )
    if layout == "packed":
        pipe = pipe.pack(max_length)
    if max_shards is not None:
        pipe = pipe.take(whole_number("--max-shards", max_shards) * batch_size)
    options.setdefault("allow_empty", False)
    report = pipe.write(sink, **options)
    warn_of_absent_fields(report, kept)
    for split in ("train", "val") if val_fraction and report.written else ():
        if not len(sp.TokenReader(sink.path, split=split)):
            warnings.warn(
                f"none of the {report.written:,} rows of {sink.path} fell in the split {split}. "
                f"Change --val-fraction from {val_fraction}, or use a --val-key with more values.",
                sp.ShardpipeWarning,
                stacklevel=2,
            )
    return report


def _check_separators(tokenizer: sp.Tokenizer, layout: str) -> None:
    if layout == "packed" and not tokenizer.closing_ids:
        raise sp.UsageError(
            f"{tokenizer.name} names no EOS token, so packed documents would run into each other. "
            "Name one with --eos-token."
        )
    if layout == "documents" and not (tokenizer.opening_ids or tokenizer.closing_ids):
        warn(
            f"{tokenizer.name} names no EOS token, so no token ends a document, and in windows "
            "they run into each other. Name one with --eos-token, or keep the tokenizer's "
            "tokenizer_config.json and config.json beside it."
        )


def _check_choices(
    layout: str, max_length: int, val_fraction: float, val_key: str | None, parses_chats: bool
) -> None:
    whole_number(f"--max-length of the {layout} layout", max_length, int(layout != "documents"))
    if not 0 <= val_fraction < 1:
        raise sp.UsageError(f"--val-fraction must be at least 0 and below 1, not {val_fraction}")
    if val_key is not None and not val_fraction:
        raise sp.UsageError("--val-key does nothing without --val-fraction")
    if val_fraction and layout == "packed":
        raise sp.UsageError(
            "--val-fraction cannot split packed rows, which hold parts of several documents. Use "
            "--layout documents --max-length 0, and read rows of any length with "
            "sp.open(OUT, split='train').windows(LENGTH)."
        )
    if parses_chats:
        raise sp.UsageError(
            "--parse-special does not go with --chat-template, which rejects any chat that "
            "spells a special token. Leave one of them out."
        )
