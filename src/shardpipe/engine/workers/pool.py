"""The threads of one run, which work ahead for all of its nodes and give results in order."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardpipe.data.block import Block
from shardpipe.engine.workers.monitor import Monitor
from shardpipe.engine.workers.nesting import nesting
from shardpipe.engine.workers.processes import Job, ProcessPool
from shardpipe.engine.workers.schedule import Queue, Schedule, Task
from shardpipe.lazy_torch import is_imported, torch

Input = TypeVar("Input")
Result = TypeVar("Result")

_SHUTDOWN_SECONDS = 10
_KEPT_JOBS = 256
_DETACHED_AHEAD = 2
_END: Any = object()
_IS_AWAITED = operator.attrgetter("is_awaited")


class _Cancelled(BaseException):
    """Unwinds a turn that waits for results which nobody wants any more."""


class _Turn(threading.local):
    task: Task | None = None


@dataclass
class Gate:
    """Lets one thread at a time take the results of a detached generator."""

    queues: list[Queue] = field(default_factory=list)
    is_held: bool = False


class Pool:
    """`workers` threads and one `budget` of bytes. The threads live while a queue is open.

    A thread that has to wait for a queue takes turns of that queue, or of those under it, in the
    meantime. It then only ever waits for something deeper in the tree, so no wait is circular.
    """

    def __init__(self, workers: int, budget: int, processes: ProcessPool | None = None) -> None:
        self.workers, self.processes = workers, processes
        self._schedule = Schedule(workers, budget)
        self._monitor = Monitor()
        self._turn = _Turn()
        self._threads: list[threading.Thread] = []
        self._remote_jobs: dict[Hashable, tuple[Job, Job]] = {}
        self._pickling = threading.Lock()
        self._pid = os.getpid()

    def ordered(
        self,
        work: Callable[[Input], Generator[Result, None, None]],
        inputs: Generator[Input, None, None],
        *,
        most_results: int | None = None,
    ) -> Generator[Result, None, None]:
        """Like chaining `work(input)` over the inputs, errors included, but run ahead.

        Inputs and results are tuples, and weigh their own `nbytes` plus those of their members.
        """
        yield from self._results(Queue(work, inputs, self._turn.task, most_results))

    @property
    def has_idle_worker(self) -> bool:
        return any(thread.ident in self._monitor.sleepers for thread in self._threads)

    def divide(self, lanes: int) -> None:
        """Say how many generators will be read in turn, so that each runs less far ahead."""
        with self._monitor:
            self._schedule.lanes = max(lanes, 1)

    def detached(
        self, results: Generator[Result, None, None], gate: Gate
    ) -> Generator[Result, None, None]:
        """The results, run ahead under no task, so that they outlive the one that asked first."""
        only_task = ((each,) for each in [results])
        gate.queues.append(Queue(operator.itemgetter(0), only_task, None, _DETACHED_AHEAD))
        return self._results(gate.queues[-1])

    @contextlib.contextmanager
    def holding(self, gate: Gate, unless: Callable[[], bool]) -> Iterator[None]:
        """Wait for a gate, or until it is not needed. A worker takes turns behind it meanwhile."""

        def next_turn() -> Task | None:
            return self._schedule.next_turn(gate.queues, is_waiting=True) if is_worker else None

        is_worker = self._turn.task is not None
        while True:
            with self._monitor:
                task = self._monitor.wait_for(lambda: unless() or not gate.is_held or next_turn())
                if not isinstance(task, Task):
                    is_done = unless()  # once true, it stays so
                    gate.is_held |= not is_done
                    break
                self._claim(task)
            self._advance(task)
        try:
            yield
        finally:
            if not is_done:
                with self._monitor:
                    gate.is_held = False

    def cancel(self, gate: Gate) -> None:
        """Unwind whatever waits for results from behind a gate."""
        with self._monitor:
            for queue in gate.queues:
                for each in queue.subtree():
                    each.is_closed = True

    def _results(self, queue: Queue) -> Generator[Any, None, None]:
        with self._monitor:
            self._schedule.add(queue)
        try:
            if queue.parent is None:
                self._start_threads()
            while (result := self._take(queue)) is not _END:
                yield result
                del result
        finally:
            if os.getpid() == self._pid:  # a forked copy has no threads, and maybe a held lock
                self._close(queue)

    def isolated(self, key: Hashable, job: Job) -> Job:
        """`job`, to run in a process if the pool has any. Jobs with one `key` are pickled once."""
        if self.processes is None:
            return job
        with self._pickling:
            if key not in self._remote_jobs:
                if len(self._remote_jobs) == _KEPT_JOBS:
                    del self._remote_jobs[next(iter(self._remote_jobs))]
                # The job is kept too, since the key may be the id of something that it holds.
                self._remote_jobs[key] = job, self.processes.remote(job)
            return self._remote_jobs[key][1]

    def _take(self, queue: Queue) -> Any:
        def next_turn() -> Task | None:
            return self._schedule.next_turn([queue], is_waiting=True) if is_worker else None

        is_worker = self._turn.task is not None
        while True:
            with self._monitor:
                queue.is_awaited = True
                queue.follow(self._turn.task)
                task = self._monitor.wait_for(
                    lambda: queue.is_closed or queue.has_news or next_turn()
                )
                if queue.is_closed:
                    raise _Cancelled
                if isinstance(task, Task):
                    self._claim(task)
                else:
                    queue.is_awaited = False
                    if not queue.tasks:
                        return _raise_error_of(queue.fetcher)
                    if (first := queue.tasks[0]).results:
                        result, size = first.results.popleft()
                        first.full_results -= size > 0
                        self._schedule.hold(queue, -size)
                        return result
                    self._schedule.hold(queue, -queue.tasks.popleft().input_bytes)
                    queue.empty_tasks -= first.is_empty
                    _raise_error_of(first)
                    continue
            self._advance(task)

    def _claim(self, task: Task) -> None:
        task.reserved_bytes = 0 if task is task.queue.fetcher else task.queue.latest_result_bytes
        self._schedule.held_bytes += task.reserved_bytes
        task.thread, task.has_started = threading.get_ident(), True

    def _advance(self, task: Task) -> None:
        """Take a turn that this thread has claimed."""
        queue, generator, outer = task.queue, task.generator, self._turn.task
        assert generator is not None
        self._turn.task, result, size, fetched = task, _END, 0, None
        try:
            if (result := next(generator, _END)) is not _END:
                size = 0 if _is_empty(result) else _weigh(result)
                if task is queue.fetcher:
                    fetched = Task(queue, queue.work(result), size, _is_empty(result))
        except BaseException as error:
            task.error, result = error, _END
        finally:
            self._turn.task = outer
        with self._monitor:
            self._schedule.held_bytes -= task.reserved_bytes
            if not (queue.is_closed or result is _END):
                self._schedule.hold(queue, size)
                if fetched is not None:
                    queue.tasks.append(fetched)
                    queue.empty_tasks += fetched.is_empty
                else:
                    task.results.append((result, size))
                    task.full_results += size > 0
                    task.output_bytes += size
                    queue.latest_result_bytes = size
                    queue.largest_output = max(queue.largest_output, task.output_bytes)
                task.thread = None
                return
            task.generator = None
        try:
            generator.close()
        finally:
            with self._monitor:
                task.thread = None

    def _close(self, queue: Queue) -> None:
        me, deadline = threading.get_ident(), time.monotonic() + _SHUTDOWN_SECONDS
        with self._monitor:
            for each in queue.subtree():
                each.is_closed = True
            tasks = [*queue.tasks, queue.fetcher]
            # A task in mid-turn is closed by the thread that has the turn.
            self._monitor.wait_for(lambda: all(x.thread in (None, me) for x in tasks), deadline)
            generators = [task.generator for task in tasks if task.is_paused and task.generator]
            self._schedule.remove(queue)
            queue.tasks.clear()
            stopping = [] if self._schedule.roots else self._threads
            self._threads = self._threads if self._schedule.roots else []
        for generator in generators:
            generator.close()
        for thread in stopping:
            if thread.ident != me:
                thread.join(max(0.0, deadline - time.monotonic()))

    def _start_threads(self) -> None:
        with self._monitor:
            while len(self._threads) < self.workers:
                arguments = (self._threads, not is_imported() or torch.is_grad_enabled())
                thread = threading.Thread(None, self._serve, "shardpipe", arguments, daemon=True)
                thread.start()
                self._threads.append(thread)

    def _serve(self, team: list[threading.Thread], grad_enabled: bool) -> None:
        nesting.inside_engine = True
        if not grad_enabled:  # it is set per thread
            torch.set_grad_enabled(False)
        while True:
            with self._monitor:
                task = self._monitor.wait_for(lambda: team is not self._threads or self._any_turn())
                if not isinstance(task, Task):
                    return
                self._claim(task)
            self._advance(task)
            del task

    def _any_turn(self) -> Task | None:
        awaited_first = sorted(self._schedule.roots, key=_IS_AWAITED, reverse=True)
        return self._schedule.next_turn(awaited_first)


def _raise_error_of(task: Task) -> Any:
    if task.error is not None:
        raise task.error
    return _END


def _weigh(members: tuple[Any, ...]) -> int:
    sizes = (getattr(each, "nbytes", 0) for each in (members, *members))
    return sum(size for size in sizes if isinstance(size, int))


def _is_empty(members: tuple[Any, ...]) -> bool:
    return isinstance(members[0], Block) and not len(members[0])
