"""Runs contenders side by side: each run in a fresh process, alternating, with equal outputs.

A benchmark script defines its contenders as functions, and calls `main` with a function that
yields its cases. A contender does its imports first and its work inside `with timed():`, then
returns a digest of its output, which must be the same for all. This module needs only the
standard library, so a peer can run it from an environment of its own.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import operator
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

WORK = Path(os.environ.get("SHARDPIPE_BENCH_DIR", Path(__file__).parent / "work")).absolute()
OUTPUT = WORK / "output"
"""Contenders write here. It is removed before each run."""
INPUTS = WORK / "inputs"
"""Made inputs, which stay for the next run of a script. `run_all.py` removes them."""
RESULTS = WORK / "results"

_SAMPLE_SECONDS = 0.02
_measured: dict[str, float] = {}


@dataclass(frozen=True)
class Contender:
    """`function(**case.arguments, **arguments)`. The first contender of a case is ours.

    One that is too slow to wait for may do only the first `share` of the work. Its rate is that
    of the share, and its digest must be the start of the others'.
    """

    name: str
    function: Callable[..., str]
    arguments: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable
    share: float = 1.0


@dataclass(frozen=True)
class Case:
    """`amount` of work, in `unit`s such as MB or rows, done by each contender."""

    name: str
    amount: float
    unit: str
    contenders: Sequence[Contender]
    arguments: dict[str, Any] = field(default_factory=dict)


def peer_python(name: str, *requirements: str, beside_ours: bool = False) -> str:
    """An environment for peers whose versions clash with ours. It can see our torch if asked."""
    folder = WORK / "environments" / name
    python, marker = folder / "bin" / "python", folder / "requirements.txt"
    if not marker.exists() or marker.read_text().split() != list(requirements):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        if beside_ours:
            (packages,) = folder.glob("lib/*/site-packages")
            ours = [path for path in sys.path if path.endswith("site-packages")]
            (packages / "ours.pth").write_text("\n".join(ours))
        subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True)
        marker.write_text("\n".join(requirements))
    return str(python)


def private_bytes(pid: int | str = "self") -> int:
    """Anonymous and shared memory of a process and its children, without mapped files."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        tasks = Path(f"/proc/{pid}/task").glob("*/children")
        children = [child for task in tasks for child in task.read_text().split()]
    except OSError:
        return 0
    own = sum(int(x.split()[1]) for x in lines if x.startswith(("RssAnon", "RssShmem"))) * 1024
    return own + sum(map(private_bytes, children))


@contextlib.contextmanager
def timed(passes: int = 1) -> Iterator[None]:
    """Measure a pass's wall time and CPU time, and the private memory held before and after."""
    gc.collect()  # or the imports' objects are swept during some contender's turn
    base, cpu, start = private_bytes(), sum(os.times()[:4]), time.monotonic()
    yield
    stop, cpu = time.monotonic(), sum(os.times()[:4]) - cpu
    _measured.update(start=start, stop=stop, seconds=(stop - start) / passes, cpu=cpu / passes)
    _measured.update(base_bytes=base, last_bytes=private_bytes())


def measure(**figures: float) -> None:
    """Store more figures of a run, such as a size, beside its time."""
    _measured.update(figures)


def _warm(path: Path) -> None:
    """Bring an input into the page cache, so that no contender pays for the next one's reads."""
    with open(os.devnull, "wb") as nowhere:
        for each in filter(Path.is_file, [path, *path.rglob("*")]):
            with open(each, "rb", buffering=0) as file:
                while os.sendfile(nowhere.fileno(), file.fileno(), None, 2**30):
                    pass


def _run_once(case: Case, contender: Contender) -> dict[str, Any]:
    """Memory is sampled from out here, where it cannot take the contender's GIL."""
    shutil.rmtree(OUTPUT, ignore_errors=True)
    os.sync()
    for argument in case.arguments.values():
        if isinstance(argument, str) and os.path.isabs(argument):
            _warm(Path(argument))
    call = json.dumps([contender.function.__name__, {**case.arguments, **contender.arguments}])
    command, samples = [contender.python, sys.argv[0], "--call", call], []
    with tempfile.TemporaryFile() as stdout, subprocess.Popen(command, stdout=stdout) as process:
        while process.poll() is None:
            samples.append((time.monotonic(), private_bytes(process.pid)))
            time.sleep(_SAMPLE_SECONDS)
        if process.returncode:
            sys.exit(f"{case.name}: {contender.name} ended with status {process.returncode}")
        stdout.seek(0)
        run = dict(json.loads(stdout.readlines()[-1]))
    start, stop, base = run.pop("start"), run.pop("stop"), run["base_bytes"]
    during = [size for at, size in samples if start <= at <= stop]
    return {"peak_bytes": max(base, run.pop("last_bytes"), *during) - base, **run}


def compare(case: Case, repeats: int) -> list[dict[str, Any]]:
    rounds = [[_run_once(case, each) for each in case.contenders] for _ in range(repeats)]
    shutil.rmtree(OUTPUT, ignore_errors=True)
    rows = []
    for contender, runs in zip(case.contenders, zip(*rounds, strict=True), strict=True):
        agrees = operator.eq if contender.share == 1 else str.startswith
        if not all(agrees(rounds[0][0]["digest"], run["digest"]) for run in runs):
            sys.exit(
                f"{case.name}: {contender.name} and {case.contenders[0].name} differ in output"
            )
        medians = {
            key: statistics.median(run[key] for run in runs) for key in runs[0].keys() - {"digest"}
        }
        rate = case.amount * contender.share / medians["seconds"]
        seconds = [run["seconds"] for run in runs]
        rows.append(
            {
                "name": contender.name,
                "rate": rate,
                "share": contender.share,
                "runs": seconds,
                **medians,
            }
        )
    return rows


def is_wanted(name: str, options: argparse.Namespace) -> bool:
    """Whether a contender runs. Ask before installing a peer or making its input."""
    is_picked = name.startswith("shardpipe") or any(x in name for x in options.against or [""])
    return is_picked and not any(word in name for word in options.skip)


def _machine() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB of memory, Linux {platform.release().partition('-')[0]}, "
        f"Python {platform.python_version()}, torch {version('torch')}, NumPy {version('numpy')}"
    )


def _show(case: Case, rows: list[dict[str, Any]]) -> None:
    print(f"\n{case.name}")
    for row in rows:
        print(
            f"  {row['name']:<34}{row['seconds']:8.3f} s{row['cpu']:8.2f} s CPU"
            f"{row['rate']:12,.1f} {case.unit}/s"
            f"{row['base_bytes'] / 1e6:7,.0f} +{row['peak_bytes'] / 1e6:6,.0f} MB"
            f"   ours is {rows[0]['rate'] / row['rate']:.2f}x",
            flush=True,
        )


def main(cases: Callable[[argparse.Namespace], Iterable[Case]]) -> None:
    """Run a script's cases, print them, and store them in RESULTS."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--skip", default=[], action="append", help="leave such contenders out")
    parser.add_argument("--against", action="append", help="run only ours and such contenders")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink or grow made inputs")
    parser.add_argument("--corpus", type=Path, help="a Parquet file with a text column")
    parser.add_argument("--whole", action="store_true", help="slow scripts do all of their work")
    parser.add_argument("--prepare", action="store_true", help="only make inputs and install peers")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        name, arguments = json.loads(options.call)
        digest = getattr(sys.modules["__main__"], name)(**arguments)
        print(json.dumps({"digest": digest, **_measured}))
        return
    for folder in (INPUTS, RESULTS):
        folder.mkdir(parents=True, exist_ok=True)
    for case in cases(options):
        if options.only in case.name and not options.prepare:
            kept = [x for x in case.contenders if is_wanted(x.name, options)]
            case = Case(case.name, case.amount, case.unit, kept, case.arguments)
            _show(case, rows := compare(case, options.repeats))
            result = {"name": case.name, "unit": case.unit, "amount": case.amount}
            result |= {"scale": options.scale, "machine": _machine(), "contenders": rows}
            stem = "".join(char if char.isalnum() else "-" for char in case.name)
            (RESULTS / f"{stem}.json").write_text(json.dumps(result, indent=1))
