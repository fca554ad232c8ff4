"""The account of a run: rows read, written, and rejected by reason."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from shardpipe.data.counts import PAST_LIMIT, Counts, Dropped
from shardpipe.data.volumes import Volumes, summed, volume_lines
from shardpipe.printing import printable

_EXAMPLES_PER_REASON = 5
_EXAMPLE_CHARS = 400
_LIMITS = (PAST_LIMIT, "drop_last")
_TOLERATED_CUT = 0.01

DAMAGED = "damaged file"
"""The reason for a reject that may stand for any number of records."""
UNUSED = "unused "
"""Starts the name of a note that counts records of which a stage left out a part."""
TOKENS_SEEN, TOKENS_CUT = "tokens_seen", "tokens_cut"
"""Notes that go to the attributes of those names."""


@dataclass
class StageReport:
    """One stage's account. Unless it splits or joins records, in = out + rejected."""

    name: str
    kind: str
    rows_in: int = 0
    rows_out: int = 0
    rejected: dict[str, int] = field(default_factory=dict)
    seconds: float = field(default=0.0, compare=False, repr=False, kw_only=True)
    """Its time in this run, added up over the workers."""


@dataclass(frozen=True)
class SourceReport:
    """What one pipe of a mix has given in this epoch, over all ranks and resumes."""

    rows: int
    tokens: int
    passes: float
    """How often it has been read through. Where its length is unknown, only whole passes count."""

    def __str__(self) -> str:
        tokens = f"{self.tokens:,} tokens, " if self.tokens else ""
        return f"{self.rows:,} rows, {tokens}{self.passes:.2f} passes"


def _without_time(stage: StageReport) -> dict[str, Any]:
    return {name: value for name, value in asdict(stage).items() if name != "seconds"}


@dataclass
class Report:
    """What a run did. Two runs of the same graph compare equal, however they were run."""

    written: int = 0
    stages: list[StageReport] = field(default_factory=list)
    notes: dict[str, int] = field(default_factory=dict)
    """Things done to kept records, such as truncation, and totals such as tokens."""
    examples: dict[str, list[str]] = field(default_factory=dict)
    """For each reason of bad records, the first few that differ in detail."""
    output: str = field(default="", compare=False)
    rejects_file: str | None = field(default=None, compare=False)
    changes: list[str] = field(default_factory=list, compare=False, kw_only=True)
    """The edits and changes of data that `allow_changes` let the run go on in spite of."""
    sources: dict[str, SourceReport] = field(default_factory=dict, compare=False, kw_only=True)
    """For each pipe of a mix, by its name or its place in the list, what has been consumed."""
    seconds: float = field(default=0.0, compare=False)
    resumed_at: int = field(default=0, compare=False)
    """The rows that an earlier, interrupted run had committed."""
    tokens_seen: int = field(default=0, compare=False)
    """The tokens of the kept rows that were held to a maximum length, before they were cut."""
    tokens_cut: int = field(default=0, compare=False)
    """How many of those the maximum length cut off."""
    waited: float = field(default=0.0, compare=False, kw_only=True)
    """How many of a loader's `seconds` the training loop waited for it."""
    bottleneck: str = field(default="", compare=False, kw_only=True)
    """For a loader, a line that names what holds it back and the setting to try."""
    curation: dict[str, Volumes] = field(default_factory=dict, kw_only=True)
    """For each curation stage and each source, the documents and bytes that came and were kept."""

    @property
    def waited_share(self) -> float:
        return self.waited / self.seconds if self.waited else 0.0

    @property
    def rejected(self) -> dict[str, int]:
        """Records skipped, by reason."""
        return dict(sum((Counter(stage.rejected) for stage in self.stages), Counter()))

    @property
    def read(self) -> int:
        """Records that entered the graph, where one that a stage splits counts as its parts.

        Unless a stage joins records, as `batch` and `pack` do, read = written + rejected.
        """
        sourced = sum(stage.rows_in for stage in self.stages if stage.kind == "source")
        return sourced + sum(
            max(stage.rows_out + sum(stage.rejected.values()) - stage.rows_in, 0)
            for stage in self.stages
            if stage.kind == "record"
        )

    @property
    def mostly_dropped(self) -> bool:
        """Whether over half of the input was rejected, not counting what `take` left."""
        rejected = self.rejected
        left = sum(rejected.pop(reason, 0) for reason in _LIMITS)
        return 2 * sum(rejected.values()) > self.read - left

    def add(self, tally: Counts) -> None:
        for count in tally:
            stage = next((stage for stage in self.stages if stage.name == count.stage), None)
            if stage is None:
                self.stages.append(stage := StageReport(count.stage, count.kind))
            stage.rows_in += count.rows_in
            stage.rows_out += count.rows_out
            stage.seconds += count.seconds
            for name, number in count.notes.items():
                if name in (TOKENS_SEEN, TOKENS_CUT):
                    setattr(self, name, getattr(self, name) + number)
                else:
                    self.notes[name] = self.notes.get(name, 0) + number
            if count.volumes:
                self.curation[stage.name] = summed(self.curation.get(stage.name, {}), count.volumes)
            if count.abandoned:
                stage.rejected[PAST_LIMIT] = stage.rejected.get(PAST_LIMIT, 0) + count.abandoned
            for dropped in count.dropped:
                reason = dropped.reason
                stage.rejected[reason] = stage.rejected.get(reason, 0) + len(dropped.origins)
                if dropped.bad:
                    self._add_example(dropped)

    def _add_example(self, dropped: Dropped) -> None:
        examples = self.examples.setdefault(dropped.reason, [])
        detail = f": {dropped.detail}" if dropped.detail else ""
        if len(examples) < _EXAMPLES_PER_REASON and not any(x.endswith(detail) for x in examples):
            examples.append(f"{dropped.origins[0]}{detail}")

    def counts(self) -> dict[str, Any]:
        """The part that is the same in every run, as JSON data."""
        return {
            "read": self.read,
            "written": self.written,
            **({"changes": list(self.changes)} if self.changes else {}),
            "rejected": self.rejected,
            "notes": dict(self.notes),
            "stages": [_without_time(stage) for stage in self.stages],
            **({"curation": dict(self.curation)} if self.curation else {}),
            "examples": {reason: list(texts) for reason, texts in self.examples.items()},
            **{name: count for name in (TOKENS_SEEN, TOKENS_CUT) if (count := getattr(self, name))},
        }

    @classmethod
    def from_counts(cls, counts: dict[str, Any]) -> Report:
        stages = [StageReport(**stage) for stage in counts["stages"]]
        report = cls(counts["written"], stages, dict(counts["notes"]), dict(counts["examples"]))
        report.curation = dict(counts.get("curation", {}))
        report.tokens_seen = counts.get(TOKENS_SEEN, 0)
        report.tokens_cut = counts.get(TOKENS_CUT, 0)
        return report

    def to_dict(self) -> dict[str, Any]:
        run = ("output", "rejects_file", "seconds", "resumed_at")
        times = {"stage_seconds": {stage.name: stage.seconds for stage in self.stages}}
        return {**self.counts(), **{name: getattr(self, name) for name in run}, **times}

    def timing(self) -> str:
        """Each stage's time, and for a loader how long the training loop waited, and why."""
        width = max((len(stage.name) for stage in self.stages), default=0)
        lines = [f"{stage.name:{width}}  {stage.seconds:8.2f} s" for stage in self.stages]
        if self.bottleneck:
            lines.append(f"the loop waited for {self.waited_share:.0%} of {self.seconds:.2f} s")
            lines.append(self.bottleneck)
        return "\n".join(lines)

    def reasons(self) -> list[str]:
        """Lines that list the rejects by reason, with examples."""
        lines = []
        for reason, count in Counter(self.rejected).most_common():
            examples = self.examples.get(reason, ())
            lines.append(f"  rejected {count:,}: {reason}")
            lines += [f"      {printable(text[:_EXAMPLE_CHARS])}" for text in examples]
        return lines

    def losses(self, told: set[str], *, is_final: bool = True) -> list[str]:
        """Warnings about losses that no count shows, except on the topics in `told`, which grows.

        While a run goes on, the share of tokens that were cut is judged only once it is steady.
        """
        messages = []
        if DAMAGED in self.examples and DAMAGED not in told:
            told.add(DAMAGED)
            messages.append(
                "rows of damaged input files are missing, and may be far more than the rejects "
                "count. A write lists each such file among its rejects, or with --strict "
                f"(strict=True) stops at one. The first is {printable(self.examples[DAMAGED][0])}"
            )
        if new := sorted(x for x in self.notes if x.startswith(UNUSED) and x not in told):
            told.update(new)
            parts = ", ".join(printable(name.removeprefix(UNUSED)) for name in new[:10])
            messages.append(
                f"parts of some records are left out, and counted in the report: {parts}. To use "
                "a field, put it into the text with .map(). To do without the other fields, name "
                "the one that you want with --text-col, or drop them with .select()."
            )
        is_steady = is_final or self.tokens_seen > 10**6
        is_much = self.tokens_cut > _TOLERATED_CUT * self.tokens_seen
        if is_much and is_steady and TOKENS_CUT not in told:
            told.add(TOKENS_CUT)
            packs = any(stage.name.startswith("pack_documents") for stage in self.stages)
            more = ' In pack_documents, pass overlong="split".' if packs else ""
            messages.append(
                f"truncation cut {self._cut_in_words()}. To keep them, raise --max-length "
                f"(max_length= in Python), or set it to 0 for no limit.{more}"
            )
        return messages

    def _cut_in_words(self) -> str:
        share = self.tokens_cut / max(self.tokens_seen, self.tokens_cut)
        return f"{self.tokens_cut:,} of {self.tokens_seen:,} tokens ({share:.1%})"

    def __str__(self) -> str:
        head = f"read {self.read:,}, wrote {self.written:,}"
        if self.output:
            rate = (self.written - self.resumed_at) / max(self.seconds, 1e-9)
            head += " row" if self.written == 1 else " rows"
            head += f" to {self.output} in {self.seconds:.2f} s ({rate:,.0f} rows/s)"
        lines = [head, *(f"  {name}: {count:,}" for name, count in self.notes.items())]
        if self.tokens_cut:
            lines.append(f"  truncation cut {self._cut_in_words()}")
        if self.resumed_at:
            lines.append(f"  continued an earlier run from row {self.resumed_at:,}")
        lines += volume_lines({x.name: v for x in self.stages if (v := self.curation.get(x.name))})
        lines += [f"  source {printable(name)}: {each}" for name, each in self.sources.items()]
        lines += self.reasons()
        lines += [f"  went on after a change: {printable(change)}" for change in self.changes]
        if self.rejects_file:
            lines.append(f"  every reject is listed in {self.rejects_file}")
        if self.bottleneck:
            lines += [f"  {line}" for line in self.timing().splitlines()]
        if self.mostly_dropped:
            lines.append("WARNING: most of the input was dropped. Check the reasons above.")
        return "\n".join(lines)
