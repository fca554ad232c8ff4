"""The progress of a conversion, on stderr: a bar on a terminal, and plain lines in a log."""

from __future__ import annotations

import datetime
import sys
import time

from shardpipe.data.report import Report

_FORMAT = "{percentage:3.0f}%|{bar:24}| {elapsed}<{remaining}{postfix}"
_LINE_SECONDS = 30


class ProgressBar:
    """Shown always if `show` is True, never if False, and on a terminal if None."""

    def __init__(self, show: bool | None) -> None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._prints_lines = bool(show) and not is_terminal
        self._started = self._line_due = time.monotonic()
        self._bar = None
        if is_terminal and show is not False:
            from tqdm import tqdm  # it is slow to import

            self._bar = tqdm(
                total=1.0, disable=False, bar_format=_FORMAT, leave=False, miniters=0, smoothing=0
            )

    def update(self, fraction: float, report: Report) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(_counts(report), refresh=False)
            self._bar.update(max(min(fraction, 0.999) - self._bar.n, 0))
        elif self._prints_lines and (now := time.monotonic()) >= self._line_due:
            self._line_due = now + _LINE_SECONDS
            elapsed = str(datetime.timedelta(seconds=int(now - self._started))).removeprefix("0:")
            done = f"{min(fraction, 0.99):.0%} after {elapsed}"
            print(f"shardpipe: {done}, {_counts(report)}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _counts(report: Report) -> str:
    rejected = sum(sum(stage.rejected.values()) for stage in report.stages)
    return f"{report.written:,} rows written, {rejected:,} rejected"
