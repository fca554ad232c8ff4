"""`shardpipe convert`: any readable dataset, to any format that can hold it."""

from __future__ import annotations

import argparse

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
from shardpipe.cli.format_flags import add_format_flags, format_options
from shardpipe.formats.flags import names
from shardpipe.formats.registry import names_with


def register(commands: Commands) -> None:
    parser = add_command(commands, "convert", "copy a dataset to another format", run)
    parser.add_argument(
        "source", metavar="SRC", help="a dataset, a folder of media, or JSON, CSV or text files"
    )
    parser.add_argument("target", metavar="DST", help="the folder to write")
    add_flag(parser, "--to", required=True, type=str.lower, choices=names_with("sink"))
    add_flag(
        parser,
        "--split",
        action=OneInput,
        help="the split to read, and to write if the format has splits",
    )
    add_flag(parser, "--fields", action=OneInput, type=names, metavar="A,B", help="default: all")
    add_flag(
        parser,
        "--scan",
        action="store_true",
        help="read all rows first to choose the fields (default: only once a row does not fit)",
    )
    add_flag(parser, "--text-col", default="text", metavar="NAME", help="the field to curate by")
    add_flag(
        parser,
        "--media",
        choices=("image", "audio", "video"),
        help="read this kind of file from a folder that has other media or data too",
    )
    add_flag(
        parser,
        "--classes",
        type=names,
        metavar="A,B",
        help="the class folders of media, in the order of their labels",
    )
    add_file_flags(parser)
    add_curation_flags(parser)
    add_conversion_flags(parser)
    add_format_flags(parser, "sink_flags")
    add_format_flags(parser, "reader_flags")


def run(args: argparse.Namespace) -> None:
    from shardpipe.recipes.convert import convert

    media = {name: x for name, x in (("kind", args.media), ("classes", args.classes)) if x}
    report = convert(
        args.source,
        args.target,
        args.to,
        split=args.split,
        fields=args.fields,
        source_options={**file_options(args), **format_options(args, "reader_flags"), **media},
        sink_options=format_options(args, "sink_flags", args.to),
        text_col=args.text_col,
        overwrite=args.overwrite,
        **curation_options(args),
        append=args.append,
        **write_options(args) | {"scan": args.scan or "auto"},
    )
    print_report(report, args)
