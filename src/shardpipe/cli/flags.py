"""The flags and the closing report that commands share."""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from shardpipe.engine.write.engines import CLUSTER_ENGINES, ENGINES

if TYPE_CHECKING:
    from shardpipe import FileOptions, Report, WriteOptions

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser


def add_flag(parser: argparse.ArgumentParser, name: str, **options: Any) -> None:
    """Add `--name`, spelled with dashes or with underscores."""
    words = name.removeprefix("--")
    spellings = (words, words.replace("_", "-"), words.replace("-", "_"))
    parser.add_argument(*(f"--{spelling}" for spelling in dict.fromkeys(spellings)), **options)


class OneInput(argparse.Action):
    """For a flag that says what to read. Its last value counts, with a warning."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        value: Any,
        flag: Any = None,
    ) -> None:
        given = vars(args).setdefault("given_inputs", {})  # a default is not left out
        earlier, given[self.dest] = given.get(self.dest, value), value
        if earlier != value:
            print(
                f"shardpipe: warning: {flag} counts only once, so {earlier!r} is left out "
                f"and {value!r} is used.",
                file=sys.stderr,
            )
        setattr(args, self.dest, value)


def add_conversion_flags(parser: argparse.ArgumentParser, *, adds_rows: bool = True) -> None:
    add_flag(parser, "--workers", type=int, metavar="N", help="default: the usable cores")
    add_flag(parser, "--engine", choices=ENGINES, default="threads")
    add_flag(parser, "--overwrite", action="store_true", help="replace an existing output")
    if adds_rows:
        add_flag(parser, "--append", action="store_true", help="add the inputs that it lacks")
    add_flag(
        parser,
        "--allow-changes",
        action="store_true",
        help="continue or append although settings or inputs changed",
    )
    add_flag(parser, "--strict", action="store_true", help="fail at the first bad record")
    add_flag(parser, "--id-field", metavar="NAME", help="put this field in the list of rejects")
    add_flag(
        parser,
        "--trace-duplicates",
        action="store_true",
        help="say in the list of rejects which record each duplicate repeats",
    )
    add_flag(
        parser,
        "--commit-interval",
        type=float,
        metavar="SECONDS",
        help="the most work that a crash may cost (default: 10)",
    )
    add_flag(parser, "--json", action="store_true", help="print the report as JSON on stdout")
    add_flag(parser, "--quiet", action="store_true", help="print no progress and no summary")


def write_options(args: argparse.Namespace) -> WriteOptions:
    return {
        "workers": args.workers,
        "engine": args.engine,
        "strict": args.strict,
        "progress": not args.quiet,
        "commit_interval": args.commit_interval,
        "command": args.command,
        "allow_changes": args.allow_changes,
        "id_field": args.id_field,
        "trace_duplicates": args.trace_duplicates,
    }


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    """How to read text, CSV and JSON."""
    flag = functools.partial(add_flag, parser)
    flag("--encoding", metavar="NAME", help="of text that is not UTF-8 and has no BOM")
    flag(
        "--text-by",
        choices=("line", "paragraph", "file"),
        help="what a record is in a text file (default: line)",
    )
    flag("--json-field", metavar="NAME", help="the key of a JSON file that holds its records")
    flag("--delimiter", metavar="CHAR", help="of CSV (default: whichever fits)")
    flag("--skip-lines", type=int, metavar="N", help="the lines above a CSV header")
    flag(
        "--no-quotes",
        dest="quoted",
        action="store_const",
        const=False,
        help="quotes in CSV or TSV are plain text",
    )


def file_options(args: argparse.Namespace) -> FileOptions:
    names = ("encoding", "text_by", "json_field", "delimiter", "skip_lines", "quoted")
    return cast("FileOptions", given_flags(args, names))


def given_flags(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def print_report(report: Report, args: argparse.Namespace) -> None:
    if args.engine in CLUSTER_ENGINES:
        back_end = importlib.import_module(CLUSTER_ENGINES[args.engine])
        if not back_end.is_driver():
            return
    if args.json:
        print(json.dumps(report.to_dict(), indent=2))
    if not args.quiet or report.mostly_dropped:
        print(report, file=sys.stderr)
