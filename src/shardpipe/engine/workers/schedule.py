"""The work that a pool knows of, and the rules for what may run next.

A queue is an ordered list of tasks, each of which gives several results. A turn advances one task
by one result, or fetches a queue's next task. Turns open queues of their own (a node pulls from
its input, a stage spreads slow calls), so the queues of a run form a tree.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_TASKS_AHEAD_PER_WORKER = 3
_MOST_TASKS = 4096
_MOST_EMPTY_RESULTS = 128


@dataclass(eq=False)
class Task:
    """A generator that is advanced a turn at a time, and the results that nobody has taken yet."""

    queue: Queue
    generator: Generator[Any, None, None] | None
    input_bytes: int = 0
    is_empty: bool = False
    """It carries no records, like the steps of a window that is still filling."""
    results: deque[tuple[Any, int]] = field(default_factory=deque)
    full_results: int = 0
    """How many of those carry records."""
    output_bytes: int = 0
    reserved_bytes: int = 0
    """What its running turn is expected to give."""
    thread: int | None = None
    """The thread whose turn it is."""
    has_started: bool = False
    error: BaseException | None = None
    children: list[Queue] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return self.generator is None and self.thread is None

    @property
    def is_spent(self) -> bool:
        """Its reader has had all of it, and will learn so at the next look."""
        return self.is_done and not self.results and not self.is_empty and self.error is None

    @property
    def is_paused(self) -> bool:
        return self.generator is not None and self.thread is None


class Queue:
    """`most_results` limits how far a queue's tasks run ahead, however small the results are."""

    def __init__(
        self,
        work: Callable[[Any], Generator[Any, None, None]],
        inputs: Generator[Any, None, None],
        parent: Task | None,
        most_results: int | None,
    ) -> None:
        self.work, self.parent, self.most_results = work, parent, most_results
        self.fetcher = Task(self, inputs)
        self.tasks: deque[Task] = deque()
        self.held_bytes = self.empty_tasks = self.latest_result_bytes = 0
        self.largest_output = 1
        self.is_awaited = False
        self.is_closed: bool = parent is not None and parent.queue.is_closed
        self.is_inside_task = parent is not None and not parent.queue.drives(parent)
        """It holds parts of one task's work, rather than the steps of a node."""

    def drives(self, task: Task) -> bool:
        """Whether a task pulls from other nodes."""
        return not self.is_inside_task and (task is self.fetcher or self.most_results is not None)

    def follow(self, reader: Task | None) -> None:
        """Stay under the task that takes the results, when one hands them on to another."""
        if reader is not self.parent and reader is not None and self.parent is not None:
            self.parent.children.remove(self)
            reader.children.append(self)
            self.parent = reader
            self.is_closed |= reader.queue.is_closed

    @property
    def has_news(self) -> bool:
        if self.tasks:
            return bool(self.tasks[0].results) or self.tasks[0].is_done
        return self.fetcher.is_done

    @property
    def is_next_in_order(self) -> bool:
        """Whether the run's next result depends on this queue."""
        if (parent := self.parent) is None:
            return True
        above = parent.queue
        is_first = parent is above.fetcher or (bool(above.tasks) and above.tasks[0] is parent)
        return is_first and above.is_next_in_order

    @property
    def root(self) -> Queue:
        return self if self.parent is None else self.parent.queue.root

    def subtree(self) -> Iterator[Queue]:
        yield self
        for task in (*self.tasks, self.fetcher):
            for child in task.children:
                yield from child.subtree()


class Schedule:
    """Picks turns so that waiting results stay within one budget of bytes, over all queues.

    What somebody waits for always runs. Its queue may run ahead up to the whole budget, and all
    other queues share half of it, so that results for later never crowd out those needed now.
    """

    def __init__(self, workers: int, budget: int) -> None:
        self._workers, self._budget = workers, budget
        self.held_bytes = 0
        self.queues: set[Queue] = set()
        self.roots: list[Queue] = []
        self.lanes = 1
        """How many roots are read in turn. Together they run as far ahead as one would."""

    def add(self, queue: Queue) -> None:
        self.queues.add(queue)
        (queue.parent.children if queue.parent else self.roots).append(queue)

    def remove(self, queue: Queue) -> None:
        self.queues.remove(queue)
        (queue.parent.children if queue.parent else self.roots).remove(queue)
        self.hold(queue, -queue.held_bytes)

    def hold(self, queue: Queue, size: int) -> None:
        queue.held_bytes += size
        self.held_bytes += size

    def next_turn(self, queues: Iterable[Queue], *, is_waiting: bool = False) -> Task | None:
        """The most urgent turn in these queues or under them, if any may run.

        A thread that `is_waiting` has a turn of its own to get back to. It does not read a source
        ahead, since that may block for as long as the source likes.
        """
        for queue in queues:
            if not queue.is_closed and (task := self._next_in(queue, is_waiting)):
                return task
        return None

    def _next_in(self, queue: Queue, is_waiting: bool) -> Task | None:
        is_urgent = queue.is_awaited and queue.is_next_in_order
        may_fetch = self._may_fetch(queue, is_urgent, is_waiting)
        for position, task in enumerate(queue.tasks):
            if task.is_paused and self._may_advance(task, position, is_urgent):
                # Fetching is serial, as when it decompresses, so it must not wait for the tasks.
                return queue.fetcher if may_fetch and self._workers > 1 else task
            if task.children and (found := self.next_turn(task.children, is_waiting=is_waiting)):
                return found
        if may_fetch:
            return queue.fetcher
        children = queue.fetcher.children
        return self.next_turn(children, is_waiting=is_waiting) if children else None

    def _may_fetch(self, queue: Queue, is_urgent: bool, is_waiting: bool) -> bool:
        if not queue.fetcher.is_paused:
            return False
        if queue.is_awaited and not queue.tasks:
            return True
        position = len(queue.tasks) - queue.empty_tasks
        is_first_spent = bool(queue.tasks) and queue.tasks[0].is_spent
        is_full = position - is_first_spent >= self._tasks_ahead(queue)
        if is_full or len(queue.tasks) >= _MOST_TASKS:
            return False
        may_read_ahead = not is_waiting or queue.is_inside_task
        return may_read_ahead and self._may_start(queue, position, is_urgent)

    def _tasks_ahead(self, queue: Queue) -> int:
        most = _TASKS_AHEAD_PER_WORKER * self._workers
        if self.lanes == 1 or queue.is_inside_task:
            return most
        return max(most // self.lanes, self._workers if queue.root.is_awaited else 1)

    def _may_advance(self, task: Task, position: int, is_urgent: bool) -> bool:
        queue = task.queue
        if queue.is_awaited and not position and not task.results:
            return True
        if not task.has_started:
            return task.is_empty or self._may_start(queue, position, is_urgent)
        if queue.most_results is not None:
            most = max(queue.most_results // self.lanes, 1)
            is_full = task.full_results >= most or len(task.results) >= _MOST_EMPTY_RESULTS
            return not is_full and self._has_room(queue, is_urgent=False)
        # A task lets go of its input only in the turn after its last result.
        is_ahead = self.lanes > 1 and len(task.results) > 1
        if is_ahead and not (queue.is_inside_task or queue.root.is_awaited):
            return False
        return self._has_room(queue, is_urgent)

    def _may_start(self, queue: Queue, position: int, is_urgent: bool) -> bool:
        if is_urgent and queue.is_inside_task and position < self._workers // self._spreading():
            return True  # a record for each worker, however large
        # Where one task's output would fill the budget, those far behind it could only stall.
        if position - queue.empty_tasks >= max(2, 2 * self._budget // queue.largest_output):
            return False
        return self.held_bytes < self._budget if is_urgent else self._has_room(queue, is_urgent)

    def _has_room(self, queue: Queue, is_urgent: bool) -> bool:
        half = self._budget / 2
        return self.held_bytes < half and (is_urgent or queue.held_bytes < half / len(self.queues))

    def _spreading(self) -> int:
        """How many nodes are spreading their tasks' work, as the inputs of a mix may."""
        owners = {x.parent.queue for x in self.queues if x.is_inside_task and x.parent}
        return max(1, sum(not queue.is_inside_task for queue in owners))
