"""The contract of a node in a graph, and what a run hands to it."""

from __future__ import annotations

import contextlib
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardpipe.engine.protocols.consumer import WHOLE, Consumer
from shardpipe.engine.protocols.runner import Runner as Runner
from shardpipe.engine.protocols.stage import RecordStage, Stage
from shardpipe.engine.protocols.step import State as State
from shardpipe.engine.protocols.step import Step as Step
from shardpipe.engine.protocols.step import Steps as Steps
from shardpipe.engine.protocols.timing import charge_since, clock

ENDLESS = 2**62
"""In place of a count that has no end."""


@dataclass(frozen=True)
class Context:
    """What a node is asked for: which epoch, whose records, and with what means."""

    runner: Runner
    epoch: int = 0
    consumer: Consumer = WHOLE
    scratch: Path | None = None
    """In a conversion, a folder that outlives a crash. Name files there after `address`."""
    address: str = "0"
    """The node's place in the graph."""
    split_seed: int | None = None
    """Set below a shuffle: sources read their splits in an order drawn from it."""
    whole_pieces: bool = False
    """Consumers that share a split must each run their stages on all of it."""
    tail: str = "keep"
    """How an indexed stream that is the whole graph ends evenly across ranks."""

    began_in_version_1: bool = False
    """The run goes on from a state of the first release, so it keeps that one's draws and cuts."""

    neighbours: int = 1
    """How many inputs of mixes and zips are being read at once, this one included."""
    is_mixed: bool = False
    """A mix deals the node's records."""

    @property
    def room(self) -> int:
        """The bytes of one block that the node may keep in memory from step to step."""
        return self.runner.budget // self.neighbours if self.neighbours > 1 else sys.maxsize

    def beside(self, number: int, inputs: int, **changes: Any) -> Context:
        """The context for one of several inputs that are read side by side."""
        return self.for_input(number, neighbours=self.neighbours * inputs, **changes)

    def for_input(self, number: int = 0, **changes: Any) -> Context:
        return replace(self, address=f"{self.address}-{number}", tail="keep", **changes)


class Node(ABC):
    """A source with its stages, or a step over other nodes. Immutable and picklable.

    Its one duty: run from the state of any step, it gives exactly the steps that followed,
    whatever the number of workers.
    """

    def __init_subclass__(cls) -> None:
        if "run" in vars(cls):
            cls.run = _timing_itself(cls.run)  # type: ignore[method-assign]

    @property
    def inputs(self) -> Sequence[Node]:
        return ()

    @abstractmethod
    def operators(self) -> Sequence[tuple[str, Any]]:
        """The label and the object of each source or stage in this node, for the fingerprint."""

    @abstractmethod
    def run(self, context: Context, state: State) -> Steps: ...

    @abstractmethod
    def explain(self, consumer: Consumer) -> list[str]:
        """The plan for this node and its inputs, a line for each."""

    def length(self) -> int | None:
        """The number of records for a single consumer, if it is known and none is rejected."""
        return None

    @property
    def keeps_origins(self) -> bool:
        """Whether the same records, with the same origins, come out however they are shared."""
        return False

    @property
    def shuffle_seed(self) -> int | None:
        """Set if the node puts records in a random order."""
        return None

    is_indexed = False
    """Each consumer finds its items by arithmetic, evened out as `context.tail` says."""

    @property
    def has_certain_steps(self) -> bool:
        """Whether `steps_for` is exact, since no stage can reject a whole item."""
        return False

    @property
    def has_one_order(self) -> bool:
        """Whether item k goes to consumer k mod their count, however many they are."""
        return False

    def steps_for(self, consumer: Consumer, tail: str, state: State = None) -> int:
        """How many items a consumer has left, if none is rejected. Only an indexed node knows."""
        raise TypeError("the length of this pipe is not known before it has run")

    def tail_rows(self, world: int, state: State) -> tuple[int, int]:
        """How many records the node leaves out to give all ranks equal steps, and of how many."""
        return 0, 0

    def state_before(self, state: State, items: int) -> State:
        """The state so many items back, within the step that ended at `state`; None if unknown."""
        return None

    def state_after(self, state: State, items: int) -> State:
        """The state so many items on; None if only running can tell."""
        return None

    @property
    def can_seek(self) -> bool:
        """Whether `items_left` and `seek` serve, which read nothing."""
        return self.has_certain_steps

    def items_left(self, context: Context, state: State) -> int | None:
        """How many items follow a state, which may be `ENDLESS`; None if that one cannot tell."""
        return self.steps_for(context.consumer, context.tail, state)

    def seek(self, context: Context, state: State, items: int) -> State:
        """Where the same records follow as so many items on; None if this state cannot tell."""
        return self.state_after(state, items)

    def redealt(self, state: State, world: int) -> State:
        """Where any number of ranks go on once all of `world` have reached `state`; or None."""
        return None

    def absorbing(self, label: str, stage: Stage) -> Node | None:
        """This node with one more stage, if it has a better way to run that than a new node has."""
        return None

    def fused_with(self, label: str, stage: RecordStage) -> Node | None:
        """This node with one more per-record stage in the same pass, if it ends in such a pass."""
        return None

    def walk(self) -> Iterator[Node]:
        """This node and all under it, inputs first."""
        for node in self.inputs:
            yield from node.walk()
        yield self

    def label(self, name: str) -> str:
        """A label for the next stage that no earlier one has: map, map#2, ..."""
        labels = {label for node in self.walk() for label, _ in node.operators()}
        candidates = (name, *(f"{name}#{number}" for number in range(2, len(labels) + 2)))
        return next(candidate for candidate in candidates if candidate not in labels)


def _timing_itself(run: Callable[[Node, Context, State], Steps]) -> Callable[..., Steps]:
    """Charge a node's stage with the time of its `run`, less that of its inputs.

    A node that hands its work to the pool only waits, so its jobs time themselves instead.
    """

    @functools.wraps(run)
    def timed_run(node: Node, context: Context, state: State) -> Steps:
        labels = [] if node.is_indexed else [label for label, _ in node.operators()]
        return _timed(run(node, context, state), labels)

    return timed_run


def _timed(steps: Steps, labels: list[str]) -> Steps:
    with contextlib.closing(steps):
        started = clock()
        for step in steps:
            seconds = charge_since(started)
            for count in reversed(step.counts):
                if count.kind not in ("source", "record") and count.stage in labels:
                    count.seconds += seconds
                    break
            yield step
            del step  # so that the next block can reuse its memory
            started = clock()
        charge_since(started)


def keep_stride(step: Step, consumer: Consumer, first: int) -> Step:
    """A consumer's part of a step that all consumers see, whose records count from `first`."""
    if consumer.is_whole:
        return step
    block = step.block.where(consumer.stride.owns(first, len(step.block)))
    return Step(block, step.state, step.counts if consumer.stride.reports else ())


def explain_inputs(inputs: Sequence[Node], consumer: Consumer) -> list[str]:
    return [
        f"{f'[{number}]' if at == 0 else '':4}{line}"
        for number, node in enumerate(inputs, start=1)
        for at, line in enumerate(node.explain(consumer))
    ]
