"""Real ranks store what a local run stores, and end together."""

import contextlib
import io
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import shardpipe as sp
from engine.cluster.ranks.clip_tables import CLIPS, encoded, logged, make_table
from shardpipe.cli.main import main
from shardpipe.engine.cluster.ranks import job as ranks_job
from shardpipe.engine.cluster.ranks import rank_tasks
from shardpipe.engine.cluster.ranks.group import meeting_point
from support.forked_ranks import Ranks, on_ranks, srun_variables, torchrun_variables
from support.formats import FORMATS
from support.recipe_inputs import RECIPES, commands_of_two_days, recipe_command, stored_result
from support.s3_server import S3Server, find_rclone

pytestmark = pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")


def write(pipe, out, **options):
    return pipe.write(sp.LMDBSink(out, 2), engine="ranks", **options)


@pytest.fixture
def local(tmp_path):
    make_table(tmp_path)
    return encoded(tmp_path).write(sp.LMDBSink(tmp_path / "local", 2))


@pytest.mark.parametrize("launcher", [torchrun_variables, srun_variables])
def test_all_ranks_share_a_short_table_and_give_the_local_result(tmp_path, local, launcher):
    def job(rank):
        # Quick batches are joined into so few tasks that chance could leave a rank without one.
        report = write(encoded(tmp_path, rank, log="ranks", nap=0.3), tmp_path / "out")
        return report, dist.is_initialized()

    assert on_ranks(3, job, launcher) == [(local, False)] * 3
    assert stored_result(tmp_path / "out") == stored_result(tmp_path / "local")
    assert sum(logged(tmp_path, "ranks", "decode")[0].values()) == CLIPS
    for stage in ("decode", "encode"):
        assert logged(tmp_path, "ranks", stage) == (logged(tmp_path, "local", stage)[0], {0, 1, 2})
    assert not list(tmp_path.glob(".*"))


def test_the_users_own_group_works_before_and_after(tmp_path, local):
    def job(rank):
        early = write(encoded(tmp_path, rank), tmp_path / "early")
        dist.init_process_group("gloo")
        late = write(encoded(tmp_path, rank), tmp_path / "late")
        with pytest.raises(sp.OutputExistsError):
            write(encoded(tmp_path, rank), tmp_path / "late")
        dist.all_reduce(rows := torch.tensor(len(sp.open(tmp_path / "late"))))
        dist.destroy_process_group()
        return early, late, int(rows)

    assert on_ranks(2, job) == [(local, local, 2 * local.written)] * 2


def test_every_format_and_recipe(tmp_path):
    commands = {name: recipe_command(name, tmp_path / name / "in", 10) for name in RECIPES}

    def convert(name, engine):
        for format in FORMATS:
            pipe = sp.from_iterable(format.records(23))
            pipe.write(format.sink(tmp_path / f"format-{format}" / name), engine=engine)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            for recipe, command in commands.items():
                flags = ("--quiet", "--json", "--engine", engine)
                assert main(command(tmp_path / recipe / name, *flags)) == 0
        return printed.getvalue().count('"output"')

    assert on_ranks(2, lambda _: convert("ranks", "ranks")) == [convert("local", "threads"), 0]
    for folder in tmp_path.iterdir():
        assert stored_result(folder / "ranks") == stored_result(folder / "local"), folder


@pytest.mark.parametrize("recipe", ["lmdb", "pairs", "tokenize"])
def test_appends_store_what_local_ones_do_and_may_follow_them(tmp_path, recipe):
    """That covers the stored origins, and for lmdb the stored dedup keys."""
    engines = {"local": ("threads",) * 2, "ranks": ("ranks",) * 2, "mixed": ("ranks", "threads")}
    days = commands_of_two_days(recipe, tmp_path / "in", 12)
    for day, command in zip(range(2), days, strict=False):

        def append(engine, day=day, command=command):
            flags = ("--quiet", "--append", "--engine", engine)
            names = [name for name in engines if engines[name][day] == engine]
            return {main(command(tmp_path / name, *flags)) for name in names * 2}

        assert [append("threads"), *on_ranks(2, lambda _: append("ranks"))] == [{0}] * 3
    expected = stored_result(tmp_path / "local")
    assert len(sp.open(tmp_path / "local").manifest.parts) == 2
    assert stored_result(tmp_path / "ranks") == stored_result(tmp_path / "mixed") == expected


@pytest.mark.parametrize("in_object_storage", [False, True])
def test_a_killed_job_continues_on_other_ranks(tmp_path, monkeypatch, in_object_storage):
    (bucket := tmp_path / "buckets" / "bucket").mkdir(parents=True)
    (bucket / "in").mkdir()
    make_table(bucket / "in")
    root = "s3://bucket" if in_object_storage else str(bucket)

    def pipe(rank=0, **options):
        return encoded(tmp_path, rank, table=f"{root}/in/clips.csv", pixels=8, **options)

    def job(log, **options):
        return lambda rank: write(pipe(rank, log=log, **options), f"{root}/out", commit_interval=0)

    with contextlib.ExitStack() as stack:
        if in_object_storage:
            find_rclone()
            for name, value in stack.enter_context(S3Server(tmp_path)).environment().items():
                monkeypatch.setenv(name, value)
        local = pipe().write(sp.LMDBSink(tmp_path / "local", 2))
        results = Ranks(2, job("first", dies_at=CLIPS - 2)).results()
        error = results[1 - (dead := results.index(None))]
        assert isinstance(error, sp.WorkerError)
        assert f"rank {dead} was killed" in str(error)
        assert on_ranks(3, job("second")) == [local] * 3
    assert stored_result(bucket / "out") == stored_result(tmp_path / "local")
    assert 0 < len(logged(tmp_path, "second", "encode")[0]) < CLIPS * 0.7
    assert not list(bucket.rglob("*.blocks"))


def test_one_ranks_failure_ends_all_with_its_message(tmp_path):
    def job(rank):
        def failing(error):
            def check(number):
                if rank == 2:
                    raise error
                return {"number": number}

            return sp.from_iterable(range(64)).map(check)

        numbers = sp.from_iterable([{"number": number} for number in range(9)])
        cases = [
            (failing(OSError("the disk is gone")).dedup(), "out"),
            (failing(SystemExit(3)), "out"),
            (numbers, f"out-{rank}"),
            (sp.from_iterable([{"number": number} for number in range(rank, 9, 3)]), "out"),
            (numbers.shuffle(4, seed=rank), "out"),
        ]
        errors = []
        for pipe, name in cases:
            with pytest.raises(sp.ShardpipeError) as caught:
                write(pipe, tmp_path / name, commit_interval=600)
            errors.append(f"{caught.typename}: {caught.value}")
        return errors

    first, *others = on_ranks(3, job)
    assert others == [first] * 2
    assert first[0].startswith("StageError") and first[0].endswith("OSError: the disk is gone")
    assert first[1] == "WorkerError: rank 2 could not run its task: SystemExit(3)"
    assert f"the output is {tmp_path}/out-0 on rank 0, and {tmp_path}/out-1 on rank 1" in first[2]
    assert first[3].startswith("UsageError: input 1 (from_iterable) is")
    assert "seed of shuffle is 0 on rank 0, and 1 on rank 1" in first[4]
    assert not list(tmp_path.iterdir())


def test_a_failure_does_not_wait_for_a_rank_that_hangs(tmp_path):
    def job(rank):
        rank_tasks._TURN_SECONDS = rank_tasks.STOPPING_SECONDS = ranks_job.STOPPING_SECONDS = 0.5
        pipe = sp.from_iterable(range(64)).map(lambda n: 1 // 0 if n else time.sleep(600))
        return write(pipe, tmp_path / "out")

    for error in Ranks(2, job).results():
        assert isinstance(error, sp.StageError)
        assert "row 1: ZeroDivisionError" in str(error)


@pytest.mark.parametrize("stopped", [0, 1])
def test_ctrl_c_on_one_rank_ends_all(tmp_path, stopped):
    def job(rank):
        def slow(row):
            if rank == stopped and not (tmp_path / "sent").exists():
                (tmp_path / "sent").touch()
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.02)
            return row

        return write(sp.read_jsonl(tmp_path / "in.jsonl").map(slow), tmp_path / "out")

    (tmp_path / "in.jsonl").write_text('{"a": 1}\n' * 10**5)
    results = Ranks(2, job).results()
    assert isinstance(results[stopped], KeyboardInterrupt)
    assert isinstance(results[0], sp.WorkerError if stopped else KeyboardInterrupt)
    assert isinstance(results[1], KeyboardInterrupt)


SCRIPT = """
import dataclasses, os, sys, time
import shardpipe as sp

RANK = int(os.environ["RANK"])

@dataclasses.dataclass
class Clip:
    number: int

def describe(clip):
    time.sleep(0.005)
    return {"is_ours": isinstance(clip, Clip), "rank": RANK}

pipe = sp.from_iterable(range(40)).map(Clip).shuffle(5).map(describe)
pipe.write(sp.JSONLSink(sys.argv[1]), engine="ranks")
"""


def test_a_stage_sees_the_globals_and_classes_of_its_own_rank(tmp_path):
    def job(_):
        sys.argv[1:] = [str(tmp_path / "out")]
        sys.modules["__main__"] = module = type(sys)("__main__")
        exec(SCRIPT, vars(module))
        return True

    on_ranks(2, job)
    rows = {(bool(row["is_ours"]), int(row["rank"])) for row in sp.open(tmp_path / "out")}
    assert rows == {(True, 0), (True, 1)}


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("gpu[07-09,12],other", "gpu07"), ("a1,b[2-3]", "a1"), ("r[1-2]n[03,05]", "r1n03")],
)
def test_ranks_of_srun_meet_on_its_first_host(monkeypatch, nodes, host):
    for name in ("MASTER_ADDR", "MASTER_PORT", "SLURM_STEP_NODELIST"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(sp.UsageError, match="MASTER_ADDR"):
        meeting_point()
    monkeypatch.setenv("SLURM_STEP_NODELIST", nodes)
    assert meeting_point()[0] == host
