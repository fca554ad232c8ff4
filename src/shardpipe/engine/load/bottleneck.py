"""Names what holds a pass back, and the setting to try."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from shardpipe.cores import usable_cores
from shardpipe.data.report import Report, StageReport
from shardpipe.engine.protocols.runner import Runner

_TOLERATED_WAIT = 0.05
_IDLE_CORES = 0.3
_ONE_CORE = 1.3
_PARALLEL_KINDS = ("source", "record")
_PYTHON_VERBS = ("map", "flat_map", "filter", "map_batches")


class Start(NamedTuple):
    """The part of a pass until each lane had given an item, which nothing could prefetch."""

    seconds: float
    waited: float


def bottleneck(
    report: Report,
    runner: Runner,
    waited_for_ranks: float,
    start: Start | None = None,
    random_stages: Collection[str] = (),
) -> str:
    """One line. `waited_for_ranks` is the part of `report.waited` that this rank was ready for."""
    if not report.stages:
        return ""
    if report.waited_share < _TOLERATED_WAIT:
        return "the training loop is the bottleneck, so no setting of the loader will help"
    # Until the rest has outlasted the start, the loop may only be using up the first blocks.
    since = report.seconds - start.seconds if start else 0.0
    if start and since > start.waited and report.waited - start.waited < _TOLERATED_WAIT * since:
        return (
            f"the training loop is the bottleneck, since {start.waited:.2f} s of its wait were "
            "for the first batches"
        )
    if 2 * waited_for_ranks > report.waited:
        return "another rank is the bottleneck: see the report of the one that waited least"

    def load(stage: StageReport) -> float:
        return stage.seconds / (max(runner.workers, 1) if stage.kind in _PARALLEL_KINDS else 1)

    slowest = max(report.stages, key=load)
    advice = _advice(slowest, runner, is_random=slowest.name in random_stages)
    return f"{slowest.name} is the bottleneck: {advice}"


def _advice(stage: StageReport, runner: Runner, *, is_random: bool) -> str:
    cores, workers, waits = usable_cores(), runner.workers, runner.waits
    if not workers:
        return f"it runs only while the loop waits, so try workers={cores}"
    if stage.kind not in _PARALLEL_KINDS:
        return "it runs on one thread, so try storing its output once with write()"
    if runner.processes is None:  # the work of other processes is not in this one's CPU time
        busy_cores = waits.cpu_seconds / max(waits.sampled_seconds, 1e-9)
        if busy_cores < _IDLE_CORES:
            return f"it mostly waits, as for a disk or a network, so try workers={4 * workers}"
        is_python = stage.name.partition("(")[0].partition("#")[0] in _PYTHON_VERBS
        if is_python and busy_cores < _ONE_CORE and min(workers, cores) > 1:
            return "it keeps only one core busy, as Python code does, so try processes=True"
    if workers < cores:
        return f"try workers={cores}"
    if stage.name.partition("#")[0] == "stream":  # its rows are stored already
        return "every core has a worker, so try more cores, or storing the data uncompressed"
    if is_random:  # stored output would be the same in every epoch
        return "every core has a worker, so try more cores, or storing its input smaller"
    return "every core has a worker, so try storing its output once with write()"
