"""Three trivial stages over small dicts: what the framework itself costs a record."""

from harness import Case, Contender, main, timed


def double(record):
    return {"n": record["n"], "x": record["x"] * 2}


def is_kept(record):
    return record["n"] % 4 != 0


def shift(record):
    return {"n": record["n"], "x": record["x"] + 1}


def records(rows):
    return [{"n": n, "x": n % 97} for n in range(rows)]


def consume(make):
    with timed():
        total = sum(record["x"] for record in make())
    return str(total)


def ours(rows):
    from shardpipe import from_iterable

    data = records(rows)
    return consume(lambda: from_iterable(data).map(double).filter(is_kept).map(shift))


def datapipes(rows):
    from torch.utils.data.datapipes.iter import IterableWrapper

    data = records(rows)
    return consume(
        lambda: IterableWrapper(data, deepcopy=False).map(double).filter(is_kept).map(shift)
    )


def torchdata_nodes(rows):
    from torchdata import nodes

    data = records(rows)

    def graph():
        doubled = nodes.Mapper(nodes.IterableWrapper(data), double)
        if hasattr(nodes, "Filter"):
            kept = nodes.Filter(doubled, is_kept)
        else:  # torchdata 0.11 has no filter node, so Python's own does the work
            kept = nodes.IterableWrapper(filter(is_kept, doubled))
        return nodes.Mapper(kept, shift)

    return consume(graph)


def hugging_face(rows):
    from datasets import IterableDataset

    data = records(rows)
    source = IterableDataset.from_generator(lambda: (yield from data))
    return consume(lambda: source.map(double).filter(is_kept).map(shift))


def cases(options):
    rows = int(500_000 * options.scale)
    contenders = [
        Contender("shardpipe", ours),
        Contender("torch DataPipes", datapipes),
        Contender("torchdata.nodes", torchdata_nodes),
        Contender("datasets IterableDataset", hugging_face),
    ]
    yield Case("three trivial stages", rows / 1e3, "k records", contenders, {"rows": rows})


if __name__ == "__main__":
    main(cases)
