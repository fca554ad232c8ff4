"""The real `Trainer` of transformers, accelerate and Lightning, on two ranks in one launch."""

import json
import subprocess
from pathlib import Path

import pytest

import shardpipe as sp
from support.ranks import torchrun
from support.rows import numbered

pytestmark = pytest.mark.timeout(400)
ROWS, STEPS, EPOCHS = 24, 4, 3

EXACT = {
    "transformers": [
        "live",
        "indexed",
        "slicing",
        "accumulating",
        "shard(0, 1)",
        "loader as dataset",
        "own loader",
    ],
    "accelerate": [
        "live",
        "batched in the pipe",
        "spawned",
        "slicing",
        "stateful",
        "loader",
        "skipping loader",
    ],
    "lightning": [
        "live loader",
        "indexed loader",
        "validating",
        "estimating",
        "pipe",
        "dataloader",
        "persistent",
        "evened",
        "stateful",
    ],
}
WARNED = {
    "transformers: other batch": "had world_size=2, per_device_train_batch_size=3",
    "transformers: other workers": "dataloader_num_workers=2. Keep",
    "transformers: own loader, accumulating": "this resume repeats or skips records",
    "transformers: own live loader": "Pass the pipe as train_dataset",
    "transformers: old release": "transformers 4.57.1 may let a step span two epochs",
    "accelerate: old release": "accelerate 1.9.0 may lose the place",
    "accelerate: chosen rank": "only a part of the data is seen",
    "accelerate: stateful dispatch": "Set dispatch_batches=False",
    "accelerate: registered pipe": "Resume with skip_first_batches()",
    "accelerate: stateful with no epoch": "Call set_epoch(epoch) on the prepared loader",
    "lightning: dataloader in mid-epoch": "a DataLoader has no state",
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("trainers")
    sp.from_iterable(numbered(ROWS)).write(sp.LMDBSink(out / "rows"))
    script = Path(__file__).with_name("under_trainers.py")
    subprocess.run(**torchrun(2, script, out / "rows", out), check=True, timeout=380)
    return [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", [f"{x}: {case}" for x, cases in EXACT.items() for case in cases])
def test_each_record_comes_once_in_a_new_order_and_a_resume_is_exact(ranks, name):
    if name == "transformers: accumulating":
        pytest.importorskip("transformers", minversion="5.27")  # older ones draw a warning
    runs = [rank[name] for rank in ranks]
    assert [len(run["whole"]) for run in runs] == [EPOCHS * STEPS] * 2
    epochs = [
        tuple(n for run in runs for batch in run["whole"][at : at + STEPS] for n in batch)
        for at in range(0, EPOCHS * STEPS, STEPS)
    ]
    assert [sorted(epoch) for epoch in epochs] == [list(range(ROWS))] * EPOCHS
    assert len(set(epochs)) == EPOCHS
    for run in runs:
        assert run["warnings"] == []
        for stop, rest in run["resumed"].items():
            # Three steps of three batches each are an epoch of 3 and 1, and 3 of the next.
            batches = STEPS + 3 if "accumulating" in name else int(stop.split()[0])
            assert rest == run["whole"][batches:], f"after step {stop}"


@pytest.mark.parametrize("name", WARNED)
def test_what_a_wrapper_makes_impossible_is_warned_of_with_the_fix(ranks, name):
    (warning,) = ranks[0][name]["warnings"]
    assert WARNED[name] in warning


def test_the_trainer_resumes_exactly_with_other_factors_of_its_global_batch(ranks):
    runs = [rank["transformers: same product"] for rank in ranks]

    def steps(batches_of_ranks, per_step):
        rows = [sorted(x + y) for x, y in zip(*batches_of_ranks, strict=True)]
        starts = range(0, len(rows), per_step)
        return [sorted(n for row in rows[at : at + per_step] for n in row) for at in starts]

    resumed = steps([run["resumed"]["1"] for run in runs], 3)
    assert resumed == steps([run["whole"] for run in runs], 1)[1:]
    assert [run["warnings"] for run in runs] == [[], []]


def test_every_case_is_checked(ranks):
    assert len(ranks[0]) == len(WARNED) + sum(map(len, EXACT.values())) + 1
