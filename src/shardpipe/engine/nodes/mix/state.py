"""The position of a mix, and how to find it in the state of the whole graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from shardpipe.data.counts import Held
from shardpipe.engine.nodes.input_buffer import BufferState
from shardpipe.engine.protocols.node import State


class _Optional(TypedDict, total=False):
    tokens: int
    """All that were drawn, also from inputs that have been removed."""
    lanes: int
    """Among how many the mix is shared, if they are several."""
    shares: dict[str, list[Any]]
    """By tokens: each input's share, and its tokens owed and drawn when that came into force."""
    begun: list[Any]
    """The input that gives the next record, and the tokens of it that a later stage has used."""
    earlier: list[list[Any]]
    """After a change: up to which draw (None for all) each earlier schedule still holds."""


class Drawn(_Optional):
    inputs: dict[str, list[int]]
    """For each input, in the order of `feeds`: its rows, its tokens and its whole passes."""


class _Added(TypedDict, total=False):
    upstream: Held
    drawn: Drawn
    """The first release did not keep it."""


class MixState(_Added):
    feeds: list[BufferState | None]
    draws: int


def nested_states(state: State) -> Iterator[dict[str, Any]]:
    """A state and those within it, down to that of a mix or a source."""
    while isinstance(state, dict):
        yield state
        state = state.get("feed") or state.get("input")


def mix_state_in(state: State) -> MixState | None:
    found: Any = next((each for each in nested_states(state) if "draws" in each), None)
    return found  # type: ignore[no-any-return]


def with_mix_state(state: State, change: Callable[[MixState], MixState]) -> State:
    if "draws" in state:
        return change(state)
    key = "feed" if "feed" in state else "input"
    return {**state, key: with_mix_state(state[key], change)}


def drawn_in(state: State) -> dict[str, list[int]]:
    """What each input of the mix within a state has given, in all rounds of a later `repeat`."""
    totals: dict[str, list[int]] = {}
    for each in nested_states(state):
        drawn = each.get("drawn", {})
        parts = list(drawn.get("inputs", {}).items())
        if "begun" in drawn:
            parts.append((drawn["begun"][0], [1, drawn["begun"][1], 0]))
        for name, numbers in parts:
            totals[name] = [*map(sum, zip(totals.get(name, (0, 0, 0)), numbers, strict=True))]
    return totals


def with_ends_of(later: State, state: State) -> State:
    """A mix finds an input's end only after its last record. This counts those found `later`."""
    last = mix_state_in(later)
    found = last["drawn"]["inputs"] if last else {}

    def counted(at: MixState) -> MixState:
        inputs = {
            name: found[name] if found.get(name, ())[:2] == numbers[:2] else numbers
            for name, numbers in at["drawn"]["inputs"].items()
        }
        return {**at, "drawn": {**at["drawn"], "inputs": inputs}}

    return with_mix_state(state, counted)
