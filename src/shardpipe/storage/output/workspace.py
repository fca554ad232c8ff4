"""The hidden folder beside an output that holds its lock, its journal and its unfinished files."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from shardpipe.errors import (
    WRITE_TOGETHER,
    DamagedDataError,
    OutputError,
    OutputExistsError,
    StateError,
    UnfinishedError,
    warn,
)
from shardpipe.storage.local.disk import FileLock, make_folder, replace_file, sync_path
from shardpipe.storage.output.as_found import AsFound
from shardpipe.storage.output.dataset import OutputDataset, ShardFiles
from shardpipe.storage.output.growth import Growth, as_moves, check_room, grow_in_steps, swap_in
from shardpipe.storage.output.publish import INNER_WORK_PREFIX, files_in, plan_moves, publish
from shardpipe.storage.output.remote_publish import unfinished_plan
from shardpipe.storage.urls import Url, is_url, redact

JOURNAL_VERSION = 2


class Description(Protocol):
    """What a conversion makes. The engine compares it with an earlier one."""

    @property
    def description(self) -> dict[str, Any]:
        """JSON data for the plan."""

    def refusal(
        self, plan: Mapping[str, Any], journal: Mapping[str, Any] | None, fix: str
    ) -> str | None:
        """What differs from a stored plan and its last commit; None if this run continues them."""


def work_folders(target: Path, part: str = "") -> tuple[Path, Path]:
    """Where work on an output lives: beside it, or inside it where that cannot serve."""
    suffix = f".{part}" if part else ""
    beside = target.parent / f".{target.name}.shardpipe{suffix}"
    return beside, target / f"{INNER_WORK_PREFIX}{suffix}"


def refuse_unfinished(path: str, part: str = "", *, is_readable: bool) -> None:
    """Raise if a conversion into `path` is under way, unless an older dataset is still whole."""
    if is_url(path):
        if (plan := unfinished_plan(Url(path), part, is_readable=is_readable)) is not None:
            raise _unfinished(Url(path), f"on {plan['host']}, in {plan['directory']}", plan)
        return
    for folder in work_folders(Path(os.path.realpath(path)), part):
        plan = read_json(folder / "plan.json")
        if plan is not None and (not is_readable or (folder / "moves.json").exists()):
            raise _unfinished(path, f"in {plan['directory']}", plan)


def _unfinished(path: str, where: str, plan: dict[str, Any]) -> UnfinishedError:
    return UnfinishedError(
        f"{path} is unfinished: its conversion is still running, or was interrupted. "
        f"To finish it, run this {where}:\n  {plan['command']}"
    )


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise DamagedDataError(
            f"{path} is damaged ({error}). Delete {path.parent} to start the conversion again."
        ) from error


class Workspace:
    """One conversion's hold on a local output.

    `plan.json` says what is being made, `journal.json` how far it got, and `moves.json` that it
    is being published. An append says that in `growth.json`, which keeps no reader out. Each is
    replaced atomically, after all that it names is durable.
    """

    def __init__(self, sink: OutputDataset, command: str | None = None) -> None:
        self.sink = sink
        words = [os.path.basename(sys.executable), *sys.orig_argv[1:]]
        self.command = redact(command or shlex.join(words))
        self.folder = self._choose_folder()
        self.staged = self.folder / "new"
        self.scratch = self.folder / "scratch"
        self._lock = FileLock(self.folder / "lock")
        self._as_found: AsFound | None = None

    @property
    def target(self) -> Path:
        return Path(os.path.realpath(self.sink.path))

    def _choose_folder(self) -> Path:
        target = self.target
        beside, inside = work_folders(target, self.sink.part)
        if target.exists() and not target.is_dir():
            raise OutputExistsError(f"{self.sink.path} is a file. Name a folder as the output.")
        stands_alone = os.path.ismount(target) or not os.access(target.parent, os.W_OK)
        return inside if inside.exists() or (target.is_dir() and stands_alone) else beside

    def refuse_overlap(self, inputs: Sequence[str]) -> None:
        target = self.target
        for name in inputs:
            source = Path(os.path.realpath(name))
            is_nested = source.is_relative_to(target) or target.is_relative_to(source)
            if is_nested and not is_url(name):
                raise self._overlap(name)

    def _overlap(self, name: str) -> OutputError:
        return OutputError(
            f"the output {self.sink.path} overlaps the input {name}. "
            "Choose an output folder that neither holds the input nor lies in it."
        )

    def _take_lock(self) -> None:
        make_folder(self.folder)
        if not self._lock.acquire(wait=False):
            raise OutputError(
                f"another process is writing {self.sink.path}. Wait for it, or stop it first. "
                f"{WRITE_TOGETHER}"
            )

    def open(self, description: Description) -> dict[str, Any] | None:
        """Take the lock, and return the last commit of an earlier run if there is one."""
        self._take_lock()
        plan = read_json(self.folder / "plan.json")
        if plan is not None and self._continues(plan, description, self.folder):
            journal: dict[str, Any] | None = read_json(self.folder / "journal.json")
            if journal is not None:
                return journal
        self._start_afresh()
        replace_file(self.folder / "plan.json", json.dumps(self._new_plan(description)).encode())
        return None

    def _start_afresh(self) -> None:
        try:
            self.refuse_existing()
        except OutputError:
            self.discard()
            raise
        self._clear()
        make_folder(self.staged)
        make_folder(self.scratch)

    def _new_plan(self, description: Description) -> dict[str, Any]:
        plan = {
            "version": JOURNAL_VERSION,
            "description": description.description,
            "command": self.command,
        }
        return plan | {"directory": os.getcwd(), "overwrite": self.sink.overwrite}

    def _continues(self, plan: dict[str, Any], description: Description, work: Path | Url) -> bool:
        if plan["version"] > JOURNAL_VERSION:
            raise StateError(f"a newer shardpipe began {self.sink.path}. Upgrade to finish it.")
        may_overwrite = not (plan["overwrite"] or self.sink.append)
        restart = f"delete {work}" + " or pass overwrite=True (--overwrite)" * may_overwrite
        journal = plan.get("journal") or read_json(self.folder / "journal.json")
        refusal = description.refusal(
            plan, journal, f"Undo the change to continue it, or {restart} to start again."
        )
        if refusal is None:
            self._as_found = AsFound(self.folder) if journal and not self.is_publishing else None
            return True
        if self.is_publishing:  # the earlier dataset is complete, and half in place
            self.publish()
            if not (self.sink.overwrite or self.sink.append):
                warn(f"{self.sink.path} is now finished as it was begun, without your changes.")
            return False
        # Discard earlier work only if `overwrite` was added on this run.
        if self.sink.overwrite and not plan["overwrite"]:
            return False
        raise StateError(f"{self.sink.path} was begun with other inputs or settings:{refusal}")

    def present_files(self) -> list[str]:
        return files_in(self.target)

    def refuse_existing(self) -> None:
        if self.sink.overwrite or self.sink.append:
            return
        present = self.present_files()
        ours = self.sink.old_files(present)
        if in_the_way := ours or ([] if self.sink.part else present):
            or_append = ", or append=True to add to it, as tokenize --append or convert --append do"
            plainest = min(in_the_way, key=lambda name: name.startswith("."))
            raise OutputExistsError(
                f"{self.sink.path} already exists, and holds {plainest}. Choose another "
                "output, or pass --overwrite (overwrite=True) to replace the dataset there"
                f"{or_append if ours else ''}."
            )

    @property
    def is_publishing(self) -> bool:
        return any((self.folder / name).exists() for name in ("moves.json", "growth.json"))

    @property
    def scratch_url(self) -> str | None:
        """Scratch space that all machines reach, for an output in object storage."""
        return None

    def uploader(self) -> Callable[[Path, ShardFiles], None] | None:
        """Picklable; stages a shard from a folder on any machine. None if `staged` is shared."""
        return None

    def commit(self, journal: dict[str, Any], finished: Sequence[ShardFiles]) -> None:
        """Record progress. `finished` are the shards that were completed since the last commit."""
        self.keep_changes()
        replace_file(self.folder / "journal.json", json.dumps(journal).encode())

    def keep_changes(self) -> None:
        """From here on, a failure does not put the folder back as this run found it."""
        self._as_found = None

    def publish(self, growth: Growth | None = None) -> None:
        """Put the staged dataset in place, or with `growth`, add it to the one that is there."""
        if growth is not None:
            taken = (name for name in growth["added"] if os.path.lexists(self.target / name))
            check_room(self.sink, growth, taken)
            replace_file(self.folder / "growth.json", json.dumps(growth).encode())
        moves = read_json(self.folder / "moves.json")
        if moves is None and (growth := read_json(self.folder / "growth.json")):
            twin = self.folder / "twin"
            if not self.sink.part and swap_in(growth, self.staged, self.target, twin):
                return
            if not growth["replaces_rows"]:
                grow_in_steps(growth, self.staged, self.target, self.sink.part)
                return
            moves = as_moves(self.sink, growth)
            replace_file(self.folder / "moves.json", json.dumps(moves).encode())
        if moves is None:
            sync_path(self.staged)
            self.refuse_existing()
            moves = plan_moves(self.sink, self.staged, self.target)
            replace_file(self.folder / "moves.json", json.dumps(moves).encode())
        publish(moves, self.staged, self.target, self.folder / "old", self.sink.part)

    def discard(self) -> None:
        """Remove the workspace, once the output is published or nothing in it is worth keeping."""
        self._clear()
        self._remove_folder()

    def _remove_folder(self) -> None:
        self._lock.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # another writer has just arrived
            self.folder.rmdir()

    def _clear(self) -> None:
        # The replaced dataset goes first, since only a run that finds the plan would remove it;
        # its marker stays, so that publishing again moves nothing.
        shutil.rmtree(self.folder / "old" / "files", ignore_errors=True)
        if not (self.folder / "old" / "done").exists():
            shutil.rmtree(self.folder / "old", ignore_errors=True)
        (self.folder / "plan.json").unlink(missing_ok=True)
        self._empty_folder()

    def _empty_folder(self) -> None:
        self.keep_changes()
        sync_path(self.folder)
        for entry in self.folder.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
            elif entry != self._lock.path:
                entry.unlink()

    def close(self) -> None:
        try:
            if self._as_found is not None:
                self._as_found.restore()
        finally:
            self._lock.release()
