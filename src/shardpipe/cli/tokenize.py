"""`shardpipe tokenize`: text or chats to token shards."""

from __future__ import annotations

import argparse
import functools
from concurrent.futures import ThreadPoolExecutor

from shardpipe.cli.curation_flags import add_curation_flags, curation_options
from shardpipe.cli.flags import (
    Commands,
    OneInput,
    add_command,
    add_conversion_flags,
    add_file_flags,
    add_flag,
    file_options,
    print_report,
    write_options,
)
from shardpipe.formats.flags import names

_PASSED_ON = (
    *("text_col", "max_length", "layout", "batch_size", "level", "max_shards", "clean"),
    *("parse_special", "chat_template", "labels", "val_fraction", "val_key", "keep", "overwrite"),
    "append",
)


def register(commands: Commands) -> None:
    parser = add_command(commands, "tokenize", "store text or chats as token shards", run)
    flag = functools.partial(add_flag, parser)
    single = functools.partial(flag, action=OneInput)
    switch = functools.partial(flag, action="store_true")

    def number(name: str, default: int | None, meaning: str) -> None:
        shown = "" if default is None else f" (default: {default})"
        flag(name, type=int, default=default, metavar="N", help=meaning + shown)

    flag(
        "--dataset",
        required=True,
        action="extend",
        nargs="+",
        help="a Hugging Face dataset, or a file, folder or glob of Parquet, JSON Lines, JSON, "
        "CSV or text; several are read in order",
    )
    flag(
        "--tokenizer",
        required=True,
        help="a hub name, a folder, or a .json, .model or .tiktoken file",
    )
    flag("--output-dir", required=True, metavar="OUT", help="the folder of shards")
    single("--split", help="of a Hugging Face dataset (default: train) or a folder (default: all)")
    single("--config", metavar="NAME", help="the subset of a Hugging Face dataset")
    switch("--trust-remote-code", help="let a Hugging Face dataset run its own code")
    single("--text-col", metavar="NAME", help="the field to read (default: by the record's fields)")
    add_file_flags(parser)
    flag(
        "--layout",
        choices=("documents", "padded", "packed"),
        default="documents",
        help="a row for each document, the same padded, or rows cut from documents end to end",
    )
    number("--max-length", 2048, "tokens in a row at most; 0 keeps documents whole")
    number("--batch-size", 10_000, "rows in a shard")
    number("--max-shards", None, "stop after this many shards")
    number("--level", 3, "the zstd level; 0 writes plain .bin files")
    flag("--no-clean", dest="clean", action="store_false", help="leave the text as it is")
    switch("--parse-special", help="give special tokens that a text spells their special ids")
    switch("--chat-template", help="render chats with the tokenizer's own template")
    switch("--labels", help="store labels that cover only the assistant's turns")
    flag("--val-fraction", type=float, default=0.0, metavar="F", help="the share for split val")
    flag("--val-key", metavar="NAME", help="the field that decides the split (default: the text)")
    flag(
        "--keep",
        action="extend",
        type=names,
        default=[],
        metavar="A,B",
        help="fields to store with each document, such as id,url",
    )
    flag("--eos-token", metavar="TOKEN", help="ends each document (default: the tokenizer's)")
    flag("--pad-token", metavar="TOKEN", help="fills padded rows (default: its PAD, else EOS)")
    add_curation_flags(parser)
    add_conversion_flags(parser)


def run(args: argparse.Namespace) -> None:
    import shardpipe as sp
    from shardpipe.text.pretrained import find_files

    # Building a tokenizer frees the GIL, and may take as long as the imports below. Its files are
    # fetched here, where Ctrl-C can stop a download.
    tokens = {"eos_token": args.eos_token, "pad_token": args.pad_token}
    with ThreadPoolExecutor(1) as pool:
        tokenizer = pool.submit(sp.Tokenizer.from_pretrained, find_files(args.tokenizer), **tokens)
        from shardpipe.recipes.tokenize import tokenize

    records = sp.read_corpus(
        args.dataset,
        field=args.text_col,
        keep=[name for name in (args.val_key, args.dedup, *args.keep) if isinstance(name, str)],
        split=args.split,
        config=args.config,
        trust_remote_code=args.trust_remote_code,
        **file_options(args),
    )
    settings = {name: getattr(args, name) for name in _PASSED_ON} | curation_options(args)
    settings |= write_options(args)
    report = tokenize(records, tokenizer.result(), args.output_dir, **settings)
    print_report(report, args)
