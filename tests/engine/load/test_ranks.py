"""Two real ranks under torchrun. They run every scenario of on_two_ranks.py in one launch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardpipe as sp
from support.ranks import torchrun

pytestmark = pytest.mark.timeout(240)
LOPSIDED = [n for n in range(40) if n % 2 == 0 or n < 6]


@pytest.fixture(scope="module")
def launch(stores, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("on_two_ranks.py")
    subprocess.run(**torchrun(2, script, stores, out), check=True, timeout=200)
    return out


@pytest.fixture
def ranks(launch):
    results = [json.loads((launch / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [result[name] for result in results] for name in results[0]}


def flat(*shares):
    return sorted(n for share in shares for batch in share for n in batch)


def test_shards_of_10_10_and_3_rows_give_equal_steps(ranks):
    first, second = ranks["uneven_shards"]
    assert len(first) == len(second) == 11
    assert len(set(flat(first, second))) == 22


def test_a_dropped_tail_is_reported_and_warned_of(ranks):
    for rank in ranks["drop"]:
        assert len(rank["seen"]) == 3
        assert rank["notes"] == {"tail_dropped": 17}
        assert "17 of 23 steps are left out" in rank["warnings"][0]


def test_short_ranks_go_round_again_and_nothing_is_missed(ranks):
    first, second = ranks["repeat"]
    assert flat(first) == list(range(0, 40, 2))
    assert second == ([[1], [3], [5]] * 7)[:20]


def test_a_rank_with_no_records_borrows_some(ranks):
    first, second = ranks["repeat_with_an_empty_rank"]
    assert flat(first) == flat(second) == list(range(0, 40, 2))


def test_keep_gives_unequal_steps_and_each_record_once(ranks):
    assert [len(share) for share in ranks["keep"]] == [20, 3]
    assert flat(*ranks["keep"]) == LOPSIDED


def test_one_rank_can_evaluate_alone(ranks):
    assert ranks["one_rank_alone"] == [list(range(23)), None]


def test_spawned_workers_know_their_rank_and_dedup_is_global(ranks):
    first, second = ranks["spawned_workers_with_dedup"]
    assert len(first) == len(second) == 23
    assert flat(first, second[:-1]) == list(range(45))


def test_an_indexed_stream_ends_evenly_in_a_stock_loader(ranks):
    first, second = ranks["indexed_in_a_stock_loader"]
    assert len(first) == len(second) == 13
    assert flat(first, second) == list(range(103))


@pytest.mark.parametrize("name", ["drop", "repeat", "even"])
def test_voting_ranks_resume_from_every_step(ranks, name):
    for rank in ranks["resumes"]:
        whole, stitched = rank[name]["whole"], rank[name]["stitched"]
        assert len(whole) > 4
        assert stitched == [whole] * (len(whole) + 1)


@pytest.mark.parametrize("name", ["indexed", "live"])
def test_state_goes_through_distributed_checkpoint(ranks, name):
    for rank in ranks["distributed_checkpoint"]:
        assert rank[name]["head"] + rank[name]["rest"] == rank[name]["whole"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("world", [1, 3])
def test_a_checkpoint_of_two_ranks_loads_on_others(ranks, launch, rows, world):
    shares = [rank["indexed"]["head"] for rank in ranks["distributed_checkpoint"]]
    pipe = rows.stream(shuffle=True).map(lambda row: row["n"]).batch(4)
    for rank in range(world):
        loader = sp.Loader(pipe, rank=rank, world=world, tail="keep")
        dcp.load({"loader": loader}, checkpoint_id=launch / "indexed")
        shares.append([batch.tolist() for batch in loader])
    assert flat(*shares) == list(range(103))


def test_an_error_on_one_rank_stops_the_other(ranks):
    first, second = ranks["an_error_on_one_rank"]
    assert first.startswith("WorkerError: loading failed on rank 1")
    assert second.startswith("StageError: stage map failed on from_iterable, row 9")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the names of threads in /proc")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch gives gloo's threads no names")
def test_no_group_of_a_loader_outlives_the_job():
    script = Path(__file__).with_name("on_ending_ranks.py")
    done = subprocess.run(**torchrun(2, script), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
