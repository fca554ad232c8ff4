"""A late state within a window's step, from which a resume makes only the newest input again.

A window's own state lies before the oldest block that it holds, though it may need one record of
that. After `pack` and `batch`, a resume from there would make three blocks to go on in the last.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from shardpipe.engine.protocols.step import State


class Restart(NamedTuple):
    """From `state` a node gives the same steps, but the first lacks the records before `first`.

    The counts of that step are not the real ones, so at least one of its records must be skipped.
    """

    state: State
    first: int


class Restartable(dict[str, Any]):
    """The state after a step, with a restart within that step. It is stored without it."""

    def __init__(self, state: Any, restart: Restart) -> None:
        super().__init__(state)
        self.restart = restart


def restart_of(state: State) -> Restart | None:
    return state.restart if isinstance(state, Restartable) else None
