"""Runs a graph a batch at a time, with states from which any batch size can go on."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardpipe.data.block import EMPTY, Block
from shardpipe.engine.nodes.chain_node import ChainNode
from shardpipe.engine.nodes.indexed import IndexedNode
from shardpipe.engine.nodes.input_buffer import BlockBuffer
from shardpipe.engine.nodes.repeat import RepeatNode
from shardpipe.engine.nodes.resizing.rebatched import RebatchedNode, rebatched_state
from shardpipe.engine.nodes.window import WindowNode, drain_window, due_windows
from shardpipe.engine.protocols.consumer import Consumer
from shardpipe.engine.protocols.node import Context, Node, State, Step, Steps
from shardpipe.engine.protocols.stage import BatchingStage


def state_for_any_size(graph: Node, context: Context, state: State, items: int) -> State:
    """The place so many items after a state, for the graph with any size of its final batches.

    Where an indexed node makes those, it is a state of the `RebatchedNode` that replaces it.
    """
    with contextlib.closing(_SingleSteps(graph).run(context, state)) as steps:
        for step in steps:
            state, items = step.state, items - len(step.block)
            if not items:
                break
    return state


@dataclass(frozen=True)
class _SingleSteps(Node):
    """Goes on from a state of `node`. Its first step is empty, and tells where that is."""

    node: Node

    def operators(self) -> Sequence[tuple[str, Any]]:
        return self.node.operators()

    def explain(self, consumer: Consumer) -> list[str]:
        return self.node.explain(consumer)

    def run(self, context: Context, state: State) -> Steps:
        node = self.node.live if isinstance(self.node, RebatchedNode) else self.node
        if isinstance(node, RepeatNode):
            return _repeat_steps(node, context, state)
        if isinstance(node, ChainNode):
            return _chain_steps(node, context, state or {"input": None, "blocks": 0})
        if isinstance(node, WindowNode):
            return _window_steps(node, context, state or {"feed": None, "blocks": 0})
        assert isinstance(node, IndexedNode)
        return _indexed_steps(node, context, state)


def _repeat_steps(node: RepeatNode, context: Context, state: State) -> Steps:
    return replace(node, upstream=_SingleSteps(node.upstream)).run(context, state)


def _chain_steps(node: ChainNode, context: Context, state: State) -> Steps:
    """The stages are run, since a batch that they reject is no item."""
    given = 0
    if state["blocks"]:
        with contextlib.closing(node.run(context, {"input": state["input"], "blocks": 0})) as steps:
            given = sum(len(step.block) for step in itertools.islice(steps, state["blocks"]))
    steps = _SingleSteps(node.upstream).run(context.for_input(), state["input"])
    with contextlib.closing(steps):
        for batch, after, _ in steps:
            block = Block.concat([each.block for each in node.chain.run(batch, context.epoch)])
            if given:
                block, given = EMPTY, given - len(block)
            if not given:
                yield Step(block, {"input": after, "blocks": 0})


def _window_steps(node: WindowNode, context: Context, state: State) -> Steps:
    label, stage = node.stage_label, node.stage
    assert isinstance(stage, BatchingStage)
    buffer = BlockBuffer(label, node.upstream, node.input_context(context), state["feed"])

    def step(block: Block) -> Step:
        # A window that starts from an ended buffer takes it to be empty.
        feed = {**buffer.state(), "ended": buffer.ended and not buffer.rows}
        return Step(block, {"feed": feed, "memo": None, "blocks": 0})

    with contextlib.closing(buffer):
        if given := state["blocks"]:  # as `drain_window` cuts its output
            batches = stage.length(buffer.rows) if buffer.ended else buffer.rows // stage.size
            per_block = -(-batches // len(buffer.blocks(buffer.rows)))
            passed = sum(state["sizes"][:given]) if "sizes" in state else given * per_block
            buffer.use(min(passed * stage.size, buffer.rows))
        yield step(EMPTY)
        for _ in due_windows(buffer, stage, is_filled=given > 0):
            while buffer.rows >= (1 if buffer.ended else stage.size):
                rows = buffer.take(min(stage.size, buffer.rows))
                drained = drain_window(label, stage, rows, 1, None, True, context.epoch)
                yield step(drained.outputs[0][0])


def _indexed_steps(node: IndexedNode, context: Context, state: State) -> Steps:
    yield Step(EMPTY, rebatched_state(node, state))
    with contextlib.closing(node.run(context, state)) as steps:
        for block, after, _ in steps:
            for at in range(len(block)):
                place = node.state_before(after, len(block) - 1 - at)
                yield Step(block.slice(at, at + 1), rebatched_state(node, place))
