"""Runs a graph into a sink, with commits that a later run can continue from."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shardpipe.data.block import EMPTY, Block
from shardpipe.data.meaning import agreed
from shardpipe.data.report import Report
from shardpipe.data.survey import Declared, Survey
from shardpipe.engine.identity.changes import listed
from shardpipe.engine.identity.graph import GraphIdentity, sources_of
from shardpipe.engine.lineage import origins_file
from shardpipe.engine.lineage.ancestry import Ancestry
from shardpipe.engine.nodes.indexed import Stream
from shardpipe.engine.nodes.mix.consumed import Consumed
from shardpipe.engine.nodes.planner import attach
from shardpipe.engine.protocols.node import Context, Node, Runner, State
from shardpipe.engine.protocols.sink import Draft, FinishedShard, Sink, sidecar_path
from shardpipe.engine.protocols.source import Source
from shardpipe.engine.protocols.stage import Stage
from shardpipe.engine.workers.nesting import reading_inside_engine
from shardpipe.engine.workers.processes import ProcessPool
from shardpipe.engine.write.append.part import NewPart
from shardpipe.engine.write.fitting import FitRecords, InlineFitter, survey_graph
from shardpipe.engine.write.options import RunSettings
from shardpipe.engine.write.plan import Plan
from shardpipe.engine.write.progress import ProgressBar
from shardpipe.engine.write.report_log import ReportLog
from shardpipe.engine.write.shard_writers import ShardWriters
from shardpipe.errors import InputError, NothingKeptError, SchemaError
from shardpipe.storage.output.growth import Growth
from shardpipe.storage.output.workspace import Workspace


class Conversion:
    """One run: what an engine needs to fill the staged folder, and to commit as it goes."""

    def __init__(
        self,
        graph: Node,
        epoch: int,
        sink: Sink,
        workspace: Workspace,
        settings: RunSettings,
        plan: Plan,
        journal: dict[str, Any] | None,
    ) -> None:
        self.graph, self.epoch, self.workspace, self.settings = graph, epoch, workspace, settings
        self.sink, self._plan = sink, plan
        self.report_log = ReportLog(
            workspace.scratch, journal and journal["ledger"], plan.history, settings
        )
        self.report_log.relabel(plan.labels)
        self.position: Any = journal and journal["position"]
        """The engine's own JSON data, as of the last commit."""
        self.draft = self._draft(journal["schema"][0]) if journal and journal["schema"] else None
        self.is_complete: bool = bool(journal and journal["complete"])
        self.declared: Mapping[str, Declared] = {}
        """What a survey of all records found, if there was one."""
        self.inline_stage: FitRecords | None = None
        """Without a survey, it runs outside the graph."""
        self.has_commit = journal is not None
        self._last_commit = time.monotonic()

    def plan_part(self) -> NewPart:
        """Leave out what the output holds already, if this run appends to it."""
        scratch, allow_changes = self.workspace.scratch, self.settings.allow_changes
        part = NewPart(self._plan.identity, self.sink, scratch, allow_changes=allow_changes)
        if self.sink.append:
            self.workspace.sink = part.sink
            self.workspace.refuse_existing()  # it may be the run that makes the dataset
        self.graph, self.sink = part.graph, part.sink
        changes = self.report_log.report.changes
        changes += [change for change in part.changes if change not in changes]
        return part

    def prepare(
        self, journal: Mapping[str, Any] | None, survey: Survey | None, *, is_fitted: bool
    ) -> None:
        """Tell the sink what is known of the records, and add the stage that precedes it."""
        sink, stage = self.sink, self.sink.encoder()
        if journal:
            stored = journal.get("declared", {})
            self.declared = {name: Declared.from_json(x) for name, x in stored.items()}
        elif survey:
            is_any = sink.holds.startswith("json")
            self.declared = survey.declare(
                keeps_strays=[*survey.profiles] if is_any else sink.as_json
            )
        if is_fitted:
            schemas = map(_arrow_schema, sources_of(self.graph))
            self.sink = sink.informed(self.declared, agreed(schemas, "the sources"))
            families = {name: each.family for name, each in self.declared.items()}
            fit = FitRecords(families, sink.holds, sink.as_json, is_surveyed=bool(families))
            stage, self.inline_stage = (fit, None) if families else (None, fit)
        if stage is not None:
            self.graph = attach(self.graph, stage)

    def survey_after_misfit(self) -> Survey | None:
        """A survey of all records, if one is wanted and a schema made from it may hold them."""
        # What is refused in the first block stays refused.
        is_late = self.draft is not None
        is_wanted = self.settings.scan == "auto" or _only_reads_gaps(self._plan.identity)
        if not is_wanted or self.inline_stage is None or not is_late:
            return None
        survey = survey_graph(self.graph, self.epoch, self.settings)
        return None if survey.is_uniform else survey

    def context(self, runner: Runner, scratch: Path | None = None) -> Context:
        is_old = self._plan.history.began_in_version_1
        return Context(runner, self.epoch, scratch=scratch, began_in_version_1=is_old)

    def _draft(self, schema: Any) -> Draft:
        return Draft(self.workspace.staged, self.workspace.scratch, schema)

    def begin_output(self, schema: Any) -> Draft:
        self.draft = self._draft(schema)
        return self.draft

    def refuse_empty(self) -> None:
        report = self.report_log.report
        # An append may well find only duplicates, and must still note their inputs as read.
        if not self.settings.allow_empty and (report.examples or not self.sink.append):
            what = f"none of the {report.read:,} records was kept" if report.read else None
            fate = "added to" if self.sink.append else "written"
            head = f"{what or 'the input holds no records'}, so {self.sink.path} was not {fate}"
            raise NothingKeptError("\n".join([head, *report.reasons()]))

    @property
    def is_commit_due(self) -> bool:
        return time.monotonic() - self._last_commit >= self.settings.commit_interval

    def commit(
        self, position: Any, finished: Mapping[int, FinishedShard], *, complete: bool = False
    ) -> None:
        """Journal the position with the report. Everything that it names must be durable."""
        mixed = self._plan.changed_while_read() if complete else []
        declared = {name: each.to_json() for name, each in self.declared.items()}
        journal = {
            "position": position,
            "ledger": self.report_log.commit(finished),
            "schema": [self.draft.schema] if self.draft else [],
            "complete": complete,
            **({"declared": declared} if declared else {}),
            **self._plan.journal_entries(),
            **({"changed_while_read": mixed} if mixed else {}),
        }
        self.has_commit = True
        self.workspace.commit(journal, list(finished.values()))
        self.position, self.is_complete = position, complete
        self._last_commit = time.monotonic()
        if mixed:
            raise InputError(
                f"{self.sink.path} was not published, since it may hold rows of two versions of an "
                f"input:{listed(mixed)}\nDelete {self.workspace.folder} and run again. To publish "
                "it as it is, run again with allow_changes=True (--allow-changes)."
            )

    def finish(self, draft: Draft, part: NewPart) -> Growth | None:
        """Store the rows' origins and models, and have the sink describe the whole dataset."""
        changes = self.report_log.report.changes
        changes += [x for x in part.store_models(self._plan.history.models) if x not in changes]
        outcome, origins = self.report_log.outcome(), self.report_log.origins
        if origins and self.report_log.report.written:
            path = sidecar_path(draft.scratch, origins_file.KIND)
            origins.finish(path, Ancestry(self.graph), self.sink.split_rows(outcome))
        return self.sink.finish(draft, outcome)


def _only_reads_gaps(identity: GraphIdentity) -> bool:
    """Whether a misfit was to be expected, and a scan would run none of the user's stages again."""
    (_, source), *stages = identity.parts
    is_bare = all(isinstance(x, Stage) and x._numbered_classes() for _, x in stages)
    return is_bare and isinstance(source, Source) and source.has_gaps


def _arrow_schema(source: Any) -> Any:
    stated = source.rows if isinstance(source, Stream) else source
    return stated.arrow_schema() if hasattr(stated, "arrow_schema") else None


def convert(
    graph: Node,
    epoch: int,
    sink: Sink,
    workspace: Workspace,
    settings: RunSettings,
    fill: Callable[[Conversion], None],
    survey: Survey | None = None,
) -> Report | Survey:
    """Lock the output, have `fill` write all shards, and publish them.

    With scan="auto", rows that outgrow the first block's schema end it with nothing written and
    a survey of all rows, to call it again with.
    """
    started = time.monotonic()
    workspace.refuse_overlap([path for source in sources_of(graph) for path in source.paths()])
    plan = Plan(graph, epoch, sink, settings)
    is_fitted = sink.holds != "anything" and sink.encoder() is None
    with contextlib.closing(workspace):
        if (journal := workspace.open(plan)) is None:
            plan.start_afresh()
        conversion = Conversion(graph, epoch, sink, workspace, settings, plan, journal)
        part = growth = None
        try:
            with contextlib.closing(conversion.report_log):
                part = None if workspace.is_publishing else conversion.plan_part()
                if part and part.is_empty:
                    workspace.discard()
                    return Report(notes=part.notes, output=sink.path)
                if is_fitted and settings.scan is True and not (journal or survey):
                    survey = survey_graph(conversion.graph, epoch, settings)
                conversion.prepare(journal, survey, is_fitted=is_fitted)
                try:
                    if not conversion.is_complete:
                        fill(conversion)
                except SchemaError:
                    if (survey := conversion.survey_after_misfit()) is None:
                        raise
                    conversion.report_log.close()
                    workspace.discard()
                    return survey
                if conversion.draft and part:
                    growth = conversion.finish(conversion.draft, part)
        except Exception as error:
            # With nothing to continue from, leave nothing that would refuse a mended graph.
            if not conversion.has_commit or isinstance(error, NothingKeptError):
                with contextlib.suppress(OSError):
                    workspace.discard()
            raise
        workspace.keep_changes()
        workspace.publish(growth)
        workspace.discard()
    report = conversion.report_log.report
    report.output, report.seconds = sink.path, time.monotonic() - started
    report.notes |= part.notes if part else {}
    if report.rejected:
        report.rejects_file = sink.rejects_path()
    return report


def fill_locally(conversion: Conversion) -> None:
    """Run the graph on this machine's threads or processes."""
    settings, report = conversion.settings, conversion.report_log.report
    position = conversion.position or {"graph": None, "shards": {}}
    budget = settings.memory // 4  # for the rows that wait to be written
    stage = conversion.inline_stage
    fitter = stage and InlineFitter(stage, position.get("families"), report)
    with contextlib.ExitStack() as stack:

        def closing(resource: Any) -> Any:
            return stack.enter_context(contextlib.closing(resource))

        def open_writers(first: Block) -> ShardWriters:
            draft = conversion.draft or conversion.begin_output(conversion.sink.begin(first))
            resumed = {"rows": report.written, "committed": position["shards"]}
            threads = settings.workers
            writers = ShardWriters(
                conversion.sink, draft, **resumed, threads=threads, budget=budget
            )
            stack.callback(writers.close)
            return writers

        def commit(state: State, *, complete: bool = False) -> None:
            shards, finished = writers.commit() if writers else ({}, {})
            for prepare in [] if complete else list(runner.before_checkpoint):
                prepare()
            fitted = {"families": fitter.families} if fitter and fitter.families else {}
            reached = {"graph": state, "shards": shards, **fitted}
            conversion.commit(reached, finished, complete=complete)

        stack.enter_context(reading_inside_engine())
        bar = closing(ProgressBar(settings.progress))
        processes = closing(ProcessPool()) if settings.engine == "processes" else None
        runner = Runner(settings.workers, settings.memory - budget, processes)
        context = conversion.context(runner, conversion.workspace.scratch)
        writers = open_writers(EMPTY) if conversion.draft else None
        steps = conversion.graph.run(context, state := position["graph"])
        for block, state, counts in closing(steps):
            conversion.report_log.add(counts)
            if fitter and len(block):
                block, misfits = fitter.fit(block)
                conversion.report_log.add(misfits)
            conversion.report_log.add_origins(block.origins, counts)
            if len(block):
                writers = writers or open_writers(block)
                writers.append(block)
                report.written += len(block)
            if conversion.is_commit_due:
                commit(state)
            fractions = list(runner.progress.values())
            bar.update(sum(fractions) / max(len(fractions), 1), report)
        if writers is None:
            conversion.refuse_empty()
            writers = open_writers(EMPTY)
        report.sources = Consumed(conversion.graph).at([state])
        writers.finish_all()
        commit(None, complete=True)
