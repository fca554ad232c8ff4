"""`shardpipe convert`: any readable dataset, to any format that can hold it."""

from __future__ import annotations

import argparse
from typing import Any

from shardpipe.cli.flags import (
    Commands,
    add_command,
    add_conversion_flags,
    add_field_flags,
    add_file_flags,
    add_flag,
    field_options,
    file_options,
    given_flags,
    print_report,
    write_options,
)

_FORMATS = ("lmdb", "memmap", "zarr", "parquet", "webdataset", "tokens", "nanogpt", "megatron")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


# Each is the sink's argument of the same name.
_SINK_FLAGS: dict[str, tuple[Any, str, str]] = {
    "rows_per_shard": (int, "N", "parquet, webdataset, tokens: rows in a shard"),
    "shards": (int, "N", "lmdb: the number of environments"),
    "chunk_size": (int, "N", "zarr: rows in a chunk"),
    "zarr_format": (int, "2|3", "zarr: the format version"),
    "level": (int, "N", "tokens, zarr: the compression level"),
    "dtype": (str, "NAME", "tokens: uint16 or uint32"),
    "compression": (str, "NAME", "parquet: zstd, snappy, gzip, lz4 or none"),
    "as_json": (_names, "A,B", "parquet: fields to store as JSON text"),
    "key": (str, "FIELD", "webdataset: the field that names each sample"),
    "ragged": (_names, "A,B", "lmdb, memmap: array fields whose shape varies"),
}


def register(commands: Commands) -> None:
    parser = add_command(commands, "convert", "copy a dataset to another format", run)
    parser.add_argument("source", metavar="SRC", help="a dataset, or JSON, CSV or text files")
    parser.add_argument("target", metavar="DST", help="the folder to write")
    add_flag(parser, "--to", required=True, type=str.lower, choices=_FORMATS)
    add_flag(parser, "--split", help="the split to read, and to write if the format has splits")
    add_flag(parser, "--fields", type=_names, metavar="A,B", help="default: all")
    for name, (kind, metavar, meaning) in _SINK_FLAGS.items():
        add_flag(parser, f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    add_file_flags(parser)
    add_field_flags(parser)
    add_conversion_flags(parser)


def run(args: argparse.Namespace) -> None:
    from shardpipe.recipes.convert import convert

    report = convert(
        args.source,
        args.target,
        args.to,
        split=args.split,
        fields=args.fields,
        source_options={**file_options(args), **field_options(args)},
        sink_options=given_flags(args, _SINK_FLAGS),
        overwrite=args.overwrite,
        **write_options(args),
    )
    print_report(report, args)
