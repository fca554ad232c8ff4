"""Kills real processes that run the recipes. As a script, it is the soak: `make soak`."""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import shardpipe as sp
from crash.killing_ranks import run_on_ranks
from crash.plain_readers import plain_view
from shardpipe.cli.main import main
from support.forking import processes
from support.recipe_inputs import (
    APPENDING,
    RECIPES,
    commands_of_two_days,
    recipe_command,
    stored_result,
)


def _child(command, started):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    started.send(None)
    sys.exit(main(command))


def run(command, stop=None, after=None):
    """Run a command, send `stop` after so many seconds, and give its status and its time."""
    ours, theirs = processes.Pipe(duplex=False)
    (child := processes.Process(target=_child, args=(command, theirs))).start()
    theirs.close()
    ours.recv()
    start = time.monotonic()
    child.join(after)
    if child.exitcode is None:
        with contextlib.suppress(ProcessLookupError):  # it may have ended just now
            os.kill(child.pid, stop)
        child.join(60)
    return child.exitcode, time.monotonic() - start


def kill_repeatedly(recipe, folder, kills, seed, stops=(signal.SIGKILL,), size=30, on_ranks=False):
    """Stop conversions at random moments, and check each state and each final output."""
    rng, counts = random.Random(seed), collections.Counter()
    launch = partial(run_on_ranks, rng) if on_ranks else run
    command, out = recipe_command(recipe, folder / "input", size), folder / "out"
    flags = ("--quiet", "--commit-interval", 0.005)
    status, seconds = run(command(folder / "whole", *flags))
    assert status == 0
    if on_ranks:  # they are checked against the local run, but take their own time
        _, seconds = launch(command(folder / "timed", *flags))
    expected, format = stored_result(folder / "whole"), sp.open(folder / "whole").format
    whole_view = plain_view(format, folder / "whole")

    while counts["kills"] < kills or counts["open"]:
        stop = rng.choice(stops)
        after = rng.uniform(0, 0.8 * seconds) if counts["kills"] < kills else None
        has_commit = any(folder.glob(".out*/journal.json"))
        status, _ = launch(command(out, *flags, "--workers", rng.randint(0, 4)), stop, after)
        assert status in (0, -stop, 128 + stop) or (stop == signal.SIGINT and status == 1)
        counts["kills"] += status != 0
        counts["resumes"] += has_commit
        assert plain_view(format, out) in (None, whole_view)
        try:
            result = stored_result(out)
        except (sp.UnfinishedError, sp.NoInputError) as refusal:
            assert status != 0
            has_begun = any(folder.glob(".out*/plan.json"))
            assert not has_begun or f"shardpipe {recipe} " in str(refusal)
            counts["open"] = 1
            continue
        assert result == expected
        assert sp.verify(out).ok
        counts["conversions"] += 1
        counts["open"] = 0
        for leftover in [out, *folder.glob(".out*")]:
            shutil.rmtree(leftover)
    return counts


def kill_appends(recipe, folder, kills, seed, stops=(signal.SIGKILL,), size=30, on_ranks=False):
    """Stop appends at random moments. All readers must always see the old rows or all."""
    rng, counts, out = random.Random(seed), collections.Counter(), folder / "out"
    launch = partial(run_on_ranks, rng) if on_ranks else run
    days = commands_of_two_days(recipe, folder / "input", size)
    flags = ("--quiet", "--commit-interval", 0.005, "--append")
    assert run(next(days)(out, *flags))[0] == 0
    format, first_day = sp.open(out).format, shutil.copytree(out, folder / "first day")
    old, command = (stored_result(out), plain_view(format, out)), next(days)
    status, seconds = launch(command(out, *flags))
    new, is_done = (stored_result(out), plain_view(format, out)), True
    assert status == 0 and new != old

    while counts["kills"] < kills or not is_done:
        if is_done:
            shutil.rmtree(out)
            shutil.copytree(first_day, out)
        stop = rng.choice(stops)
        after = rng.uniform(0, seconds) if counts["kills"] < kills else None
        counts["resumes"] += any(folder.glob(".out*/journal.json"))
        status, _ = launch(command(out, *flags, "--workers", rng.randint(0, 4)), stop, after)
        assert status in (0, -stop, 128 + stop) or (stop == signal.SIGINT and status == 1)
        is_done, found = status == 0, (stored_result(out), plain_view(format, out))
        for view, before, afterwards in zip(found, old, new, strict=True):
            assert view == afterwards or (view == before and not is_done)
        assert sp.verify(out).ok
        counts["conversions" if is_done else "kills"] += 1
    return counts


def _kill_in_a_new_folder(killer, recipe, kills, seed, on_ranks):
    with tempfile.TemporaryDirectory() as folder:
        return killer(recipe, Path(folder), kills, seed, size=200, on_ranks=on_ranks)


def soak():
    parser = argparse.ArgumentParser(description="Kill each recipe again and again.")
    parser.add_argument("--kills", type=int, default=1000, help="over all recipes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--on-ranks", action="store_true", help="two or three for each run")
    parser.add_argument("--append", action="store_true", help="add to a first day's dataset")
    args = parser.parse_args()
    killer, recipes = (kill_appends, APPENDING) if args.append else (kill_repeatedly, RECIPES)
    kills = -(-args.kills // (len(recipes) * args.jobs))
    seeds = range(args.seed * args.jobs, (args.seed + 1) * args.jobs)
    print("| recipe | kills | runs that continued from a commit | outputs checked |")
    print("|---|--:|--:|--:|")
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        # All jobs work on one recipe at a time. So the unbroken run, whose time sets the moments
        # of the kills, is timed under the same load as the runs that are killed.
        for recipe in recipes:
            job = partial(_kill_in_a_new_folder, killer, recipe, kills, on_ranks=args.on_ranks)
            jobs = [pool.submit(job, seed) for seed in seeds]
            counts = sum((job.result() for job in jobs), collections.Counter())
            row = (f"`{recipe}`", counts["kills"], counts["resumes"], counts["conversions"])
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    soak()
