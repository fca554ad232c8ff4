"""What each of two real ranks runs: `on_ranks.py SEED...`, in a folder that holds the inputs."""

import itertools
import random
import sys

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardpipe as sp
from graphs import conditions
from graphs.checks import TAIL_LOSES, random_legs
from graphs.graph import random_graph
from graphs.model import Run, assert_same, plain


def check_on_ranks(seed, graph, tail):
    with sp.Loader(graph.build(), tail=tail) as loader:
        records = [plain(record) for record in loader]
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, records)
    assert tail == "keep" or len(set(map(len, shares))) == 1, "ranks took unequal steps"
    expected = graph.expected(Run(0, is_shared=True)).without(TAIL_LOSES[tail])
    expected.check([record for share in shares for record in share])

    found = []
    # The ranks of an indexed stream share one key, which serves while they are all in step.
    lengths = list(map(len, shares))
    in_step = min(lengths) - 1 if graph.build().graph.is_indexed else max(lengths)
    for leg, steps in enumerate(random_legs(random.Random(seed), in_step)):
        with sp.Loader(graph.build(), workers=leg % 3, tail=tail) as loader:
            if leg:
                dcp.load({"loader": loader}, checkpoint_id=f"{seed}-{tail}-{leg - 1}")
            items = iter(loader)
            found += map(plain, itertools.islice(items, steps))
            dcp.save({"loader": loader}, checkpoint_id=f"{seed}-{tail}-{leg}")
    assert_same(found, records, "the resumed pass and the unbroken one")


def check_lanes(seed, graph):
    """Two ranks, then each alone, then two again, each time with another batch size."""

    def items_of(legs, name):
        found = []
        for leg, (size, world, steps) in enumerate(legs):
            pipe = graph.build().batch(size, collate=list).shard(lanes=3, tail="repeat")
            with sp.Loader(pipe, leg, rank=dist.get_rank() % world, world=world) as loader:
                if leg:
                    dcp.load({"loader": loader}, checkpoint_id=f"{seed}-{name}-{leg - 1}")
                items = iter(loader)
                own = [plain(item) for item in itertools.islice(items, steps)]
                dcp.save({"loader": loader}, checkpoint_id=f"{seed}-{name}-{leg}")
            dist.all_gather_object(shares := [None, None], own)
            found += [item for step in zip(*shares[:world], strict=True) for item in step]
        return found

    alone = items_of([(2, 1, 4), (1, 1, 3), (3, 1, None)], "alone")
    found = items_of([(2, 2, 2), (1, 1, 3), (3, 2, None)], "changing")
    assert len(found) - len(alone) in (0, 1), "more than one batch evened the ranks out"
    assert_same(found[: len(alone)], alone, "the lanes on changing ranks and on one")


def main():
    dist.init_process_group("gloo")
    for seed, tail in itertools.product(map(int, sys.argv[1:]), TAIL_LOSES):
        graph = random_graph(seed)
        try:
            with conditions.quiet(), conditions.time_limit():
                check_on_ranks(seed, graph, tail)
                if tail == "repeat":
                    check_lanes(seed, graph)
        except BaseException:
            print(f"seed {seed}, rank {dist.get_rank()}, tail={tail!r}:\n{graph}", file=sys.stderr)
            raise
        if dist.get_rank() == 0:
            print("passed", seed, tail)
    dist.barrier()  # torch 2.6 hangs if a group ends while its thread is freeing what was gathered
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
