"""Runs one stage on one block, to see what becomes of each record."""

import shardpipe as sp


def outcomes(stage, data):
    """For records or columns: each record's output, or the reason that it was dropped for."""
    rows = len(data if isinstance(data, list) else next(iter(data.values())))
    context = sp.StageContext(stage.name, stage.kind, 0)
    found = {}
    for block in stage.apply(sp.Block(data, sp.Origins.at(sp.Place("test"), range(rows))), context):
        found.update(zip(block.origins.rows.tolist(), block.records(), strict=True))
    for dropped in context.count.dropped:
        found.update(dict.fromkeys(dropped.origins.rows.tolist(), dropped.reason))
    return [found[row] for row in range(rows)]
