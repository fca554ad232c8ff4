"""`shardpipe demo`."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from shardpipe.cli.flags import Commands, add_command, add_flag
from shardpipe.errors import OutputExistsError


def register(commands: Commands) -> None:
    parser = add_command(commands, "demo", "convert and train on data that needs no download", _run)
    add_flag(
        parser, "--keep", type=Path, metavar="DIR", help="work in this new folder, and keep it"
    )


def _run(args: argparse.Namespace) -> None:
    from shardpipe.recipes.demo import demo

    if args.keep is None:
        with tempfile.TemporaryDirectory(prefix="shardpipe-demo-") as folder:
            demo(Path(folder))
        print("\nThose files are deleted. To look at them, run: shardpipe demo --keep DIR")
    elif args.keep.exists() and any(args.keep.iterdir()):
        raise OutputExistsError(f"{args.keep} is not empty. Give --keep a new folder.")
    else:
        demo(args.keep)
        print(f"\nLook at a result with: shardpipe inspect {args.keep / 'tokens'}")
