"""`shardpipe COMMAND`: parses flags, runs the command, and turns errors into messages."""

from __future__ import annotations

import argparse
import importlib
import shlex
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from shardpipe import __version__
from shardpipe.cli.process import lighten
from shardpipe.errors import ShardpipeError, UsageError
from shardpipe.storage.urls import redact

# Each is a module here, with `register(commands)`. It imports what it needs only when it runs.
_COMMAND_MODULES = ("demo", "lmdb", "pairs", "rechunk", "tokenize", "convert", "verify", "inspect")
_COMMANDS_WITHOUT_TENSORS = ("tokenize", "verify")
_INTERRUPTED = 130


def build_parser(names: Sequence[str] = _COMMAND_MODULES) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shardpipe", description="Convert training data into shards, and check them."
    )
    parser.add_argument("--version", action="version", version=f"shardpipe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in names:
        importlib.import_module(f"shardpipe.cli.{name}").register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # A caller that passes `argv` may go on to train, and needs pipes that are torch datasets.
    if argv is None and words and words[0] in _COMMANDS_WITHOUT_TENSORS:
        lighten()
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            # The flags of all commands take long to make: some come from installed packages.
            named = [name for name in _COMMAND_MODULES if name in words[:1]]
            args = build_parser(named or _COMMAND_MODULES).parse_args(words)
            args.command = shlex.join(["shardpipe", *words])
            return _run(args)
        except KeyboardInterrupt:
            print("\nshardpipe: interrupted. Run the same command to continue.", file=sys.stderr)
            return _INTERRUPTED


def _run(args: argparse.Namespace) -> int:
    try:
        return int(args.run(args) or 0)
    except (ShardpipeError, OSError) as error:
        print(f"shardpipe: error: {redact(str(error))}", file=sys.stderr)
        if not isinstance(error, ShardpipeError) and hasattr(args, "commit_interval"):
            print("Once that is mended, run the same command to continue.", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"shardpipe: warning: {message}", file=sys.stderr)
