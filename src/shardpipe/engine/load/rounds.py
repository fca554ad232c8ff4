"""Notices when an endless `repeat` goes through some records more often than through others.

Each lane repeats its own share, and all give items at one pace, so a small share comes back sooner.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from shardpipe.engine.nodes.repeat import RepeatNode
from shardpipe.engine.protocols.node import Node, State

_TOLERATED_RATIO = 1.5


def repeats_endlessly(graph: Node) -> bool:
    return None in _times(graph)


def uneven_rounds(graph: Node, states: Iterable[State]) -> str | None:
    """What to warn of, if the lanes that have these states are far apart."""
    by_repeat = defaultdict(list)
    for state in states:
        for path, finished in _rounds(state, ()):
            by_repeat[path].append(finished)
    finite = max(filter(None, _times(graph)), default=0)  # those end alike in every lane
    for rounds in by_repeat.values():
        if (most := max(rounds)) > finite and most >= _TOLERATED_RATIO * (min(rounds) + 1):
            return (
                f"repeat() is in round {most + 1:,} for one share of the data, and in round "
                f"{min(rounds) + 1:,} for another, since each lane or rank repeats its own "
                "and they differ in size. For equal weights, loop over epochs in place of "
                "repeat(), or write the data once and repeat a stream of that."
            )
    return None


def _times(graph: Node) -> list[int | None]:
    return [node.times for node in graph.walk() if isinstance(node, RepeatNode)]


def _rounds(state: Any, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], int]]:
    if isinstance(state, dict) and {"round", "any"} <= state.keys():
        yield path, state["round"]
    elif isinstance(state, dict | list):
        for key, inner in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _rounds(inner, (*path, key))
