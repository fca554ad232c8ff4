"""What it costs to time each stage and the loop's waits: passes with the clocks and without.

The cost is far smaller than the difference between two runs. So two passes over one pipe take turns
of a few milliseconds in one process, and the figure is the median over those rounds.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import mixtures
import stages

import shardpipe as sp
from shardpipe.engine.nodes import chain, source
from shardpipe.engine.protocols import node, timing

WITH, WITHOUT = "+-"
TURNS = "+--+-++-"
"""The pass that follows finds the records in the cache, so each has every place equally often."""


@contextlib.contextmanager
def without_clocks() -> Iterator[None]:
    """A built-in that does next to nothing stands in for each of the clock's functions."""
    with contextlib.ExitStack() as patches:
        for module, name in itertools.product((chain, source), ("clock", "charge_since")):
            patches.enter_context(mock.patch.object(module, name, float))
        patches.enter_context(mock.patch.object(node, "_timed", lambda steps, labels: steps))
        patches.enter_context(
            mock.patch.multiple(timing.Waits, __enter__=tuple, __exit__="".format)
        )
        yield


def seconds_for(items: Iterator[object], count: int) -> float:
    start = time.perf_counter()
    collections.deque(itertools.islice(items, count), maxlen=0)
    return time.perf_counter() - start


def costs(pipe: sp.Pipe, turn: int) -> Iterator[float]:
    """With no workers, so that no other core can hide the cost."""
    rounds = sum(1 for _ in sp.Loader(pipe, 0)) // (len(TURNS) // 2 * turn)
    passes = {WITH: iter(sp.Loader(pipe, 0)), WITHOUT: iter(sp.Loader(pipe, 0))}
    for _ in range(rounds):
        seconds = {WITH: 0.0, WITHOUT: 0.0}
        for whose in TURNS:
            with without_clocks() if whose == WITHOUT else contextlib.nullcontext():
                seconds[whose] += seconds_for(passes[whose], turn)
        yield seconds[WITH] / seconds[WITHOUT] - 1


def pipes(options: argparse.Namespace) -> Iterator[tuple[str, sp.Pipe, int]]:
    """Each with the number of items in a turn, which is a few blocks."""
    doubled = sp.from_iterable(stages.records(500_000)).map(stages.double)
    yield "three trivial stages", doubled.filter(stages.is_kept).map(stages.shift), 1536
    folder = mixtures.make_sets(options)
    sets = [sp.open(folder / name).stream() for name in mixtures.WEIGHTS]
    mixed = sp.mix(sets, list(mixtures.WEIGHTS.values()))
    yield "mix, pack and batch", mixed.pack(mixtures.LENGTH).batch(mixtures.BATCH), 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=30, help="passes over each pipe")
    parser.add_argument("--scale", type=float, default=1.0, help="of the mixture's token sets")
    parser.add_argument("--corpus", help="a Parquet file with a text column")
    options = parser.parse_args()
    for name, pipe, turn in pipes(options):
        found = [cost for _ in range(options.repeats) for cost in costs(pipe, turn)]
        low, median, high = statistics.quantiles(found)
        print(f"{name}: {median:.1%} of {len(found)} rounds, quartiles {low:.1%} and {high:.1%}")


if __name__ == "__main__":
    main()
