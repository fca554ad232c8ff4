"""A sink that stores any JSON records, a line each, to test the engine apart from the formats."""

import json
from pathlib import Path

import shardpipe as sp


class LinesWriter(sp.ShardWriter):
    def __init__(self, path, committed):
        self.rows = committed["rows"] if committed else 0
        self.file = sp.AppendFile(path, committed and committed["file"])

    def append(self, block):
        lines = (json.dumps(record, default=lambda x: x.tolist()) for record in block.records())
        self.file.append("".join(line + "\n" for line in lines).encode())
        self.rows += len(block)

    def commit(self):
        return {"rows": self.rows, "file": self.file.commit()}

    def finish(self):
        files = {self.file.path.name: self.file.commit()}
        return {"rows": self.rows, "files": files, "details": {}}

    def close(self):
        self.file.close()


class LinesSink(sp.ManifestSink):
    format = "lines"
    file_pattern = r"part-\d+\.jsonl"

    def __init__(self, path, *, rows=None, shards=1, overwrite=False):
        super().__init__(path, overwrite=overwrite)
        self.rows, self.shards = rows, shards

    def schema(self, first):
        return {}

    def placement(self, schema):
        return sp.Consecutive(self.rows) if self.rows else sp.RoundRobin(self.shards)

    def open_shard(self, draft, shard, committed):
        return LinesWriter(draft.folder / f"part-{shard:04}.jsonl", committed)

    def describe(self, draft, manifest):
        return manifest


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_shards(folder):
    return [read_lines(path) for path in sorted(Path(folder).glob("part-*.jsonl"))]


def read_rows(folder):
    return [row for shard in read_shards(folder) for row in shard]
