"""Tokenizing and packing as training runs, in eight lanes, and resuming that on other ranks.

The text is in 16 Parquet files, and a batch is 4 x 2,048 tokens. A state is saved by one rank, and
loaded by the first of two. Zephon makes its pass over a quarter of the files, and would take most
of an hour to reach step 100,000. It does all of both under --whole.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import corpus
from harness import INPUTS, Case, Contender, is_wanted, main, measure, peer_python, timed

LANES, FILES, BATCH, LENGTH = 8, 16, 4, 2048
STEPS = (100, 1000, 100_000)
MOST_ZEPHON_STEPS = 1000
LONG_ROUNDS = 8
"""One round takes under a second, much of it the first filling of each lane's memory."""
MODEL = "openai-community/gpt2"
WORKERS = 2

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")


def shardpipe_loader(folder: str, tokenizer, lanes: int | None, rounds: int | None, world: int = 1):
    import shardpipe as sp

    pipe = sp.read_parquet(f"{folder}/text").tokenize(tokenizer)
    pipe = pipe if rounds == 1 else pipe.repeat(rounds)
    pipe = pipe.pack(LENGTH, drop_last=True).batch(BATCH, drop_last=True).shard(lanes=lanes)
    return sp.Loader(pipe, WORKERS, rank=0, world=world)


def our_tokenizer():
    import shardpipe as sp

    sp.Loader, sp.read_parquet  # noqa: B018 (imports are not timed)
    return sp.Tokenizer.from_pretrained(MODEL)


def zephon_pipeline(folder: str, tokenizer, repeats: bool, world: int = 1):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    ending = {"exhausted_policy": "repeat", "stop_after_passes": None} if repeats else {}
    texts = Dataset.from_path("text", f"{folder}/text")
    source = StaticMixtureWorkSource([texts], MixtureSpec({"text": 1.0}), 256, **ending)
    pipeline = Pipeline(source).tokenize(
        tokenizer, field="text", add_attention_mask=False, special_tokens="eos", return_tensors="np"
    )
    pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap", emit_positions=False).batch(BATCH)
    ranks = {"world_size": world, "global_rank": 0, "dp_degree": world, "dp_group_id": 0}
    shared = {"aggregate_dir": f"{folder}/zephon-ranks"} if world > 1 else {}
    return pipeline.options(canonical_replicas=LANES, **ranks, **shared)


def their_tokenizer():
    logging.getLogger("zephon").setLevel(logging.ERROR)  # it tells of each lane's short last rows
    import zephon  # noqa: F401
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL, model_max_length=10**9)


def zephon_ids(batch):
    import torch

    return torch.as_tensor(batch.to_training()["input_ids"])


def whole_pass(batches, tokens: int) -> str:
    """The two cut their rows at other places, so only the amounts can be compared."""
    with timed():
        delivered = sum(batch.numel() for batch in batches())
    if not 0.95 * tokens <= delivered <= tokens:
        raise ValueError(f"{delivered:,} of {tokens:,} tokens came out")
    return "all tokens but the tails"


def shardpipe_pass(folder: str, tokens: int, lanes: int | None, rounds: int = 1) -> str:
    tokenizer = our_tokenizer()

    def batches():
        return (batch["input_ids"] for batch in shardpipe_loader(folder, tokenizer, lanes, rounds))

    return whole_pass(batches, rounds * tokens)


def zephon_pass(folder: str, tokens: int) -> str:
    tokenizer = their_tokenizer()
    return whole_pass(lambda: map(zephon_ids, zephon_pipeline(folder, tokenizer, False)), tokens)


def digest(batch) -> str:
    return hashlib.sha256(batch.numpy().tobytes()).hexdigest()


def save_states(folder: str, name: str, steps: list[int], batches, state_dict) -> str:
    """Store the state at each step, with the next batch of every lane."""
    done = 0
    for step in steps:
        next(itertools.islice(batches, step - done - 1, None))
        state = state_dict()
        following, done = [digest(next(batches)) for _ in range(LANES)], step + LANES
        Path(folder, f"{name}-{step}.pickle").write_bytes(pickle.dumps((state, following)))
    return ""


def shardpipe_states(folder: str, steps: list[int]) -> str:
    with shardpipe_loader(folder, our_tokenizer(), LANES, None) as loader:
        batches = (batch["input_ids"] for batch in loader)
        return save_states(folder, "shardpipe", steps, batches, loader.state_dict)


def zephon_states(folder: str, steps: list[int]) -> str:
    pipeline = zephon_pipeline(folder, their_tokenizer(), True)
    return save_states(folder, "zephon", steps, map(zephon_ids, pipeline), pipeline.checkpoint)


def first_batch(folder: str, name: str, step: int, resume) -> str:
    state, following = pickle.loads(Path(folder, f"{name}-{step}.pickle").read_bytes())
    measure(state_bytes=len(pickle.dumps(state)))
    with timed():
        batch = next(batches := resume(state))  # noqa: F841 (closing them is not timed)
    if digest(batch) not in following:
        raise ValueError("the resumed run gave another batch than the unbroken one")
    return "a batch that followed"


def shardpipe_resume(folder: str, step: int) -> str:
    tokenizer = our_tokenizer()

    def resume(state):
        loader = shardpipe_loader(folder, tokenizer, LANES, None, world=2)
        loader.load_state_dict(state)
        return (batch["input_ids"] for batch in loader)

    return first_batch(folder, "shardpipe", step, resume)


def zephon_resume(folder: str, step: int) -> str:
    tokenizer = their_tokenizer()

    def resume(state):
        pipeline = zephon_pipeline(folder, tokenizer, True, world=2)
        pipeline.restore(state)
        return map(zephon_ids, pipeline)

    return first_batch(folder, "zephon", step, resume)


def make_files(table, folder: Path, files: int) -> dict:
    """Store the first of the 16 files, and count their tokens."""
    import pyarrow.parquet as pq

    import shardpipe as sp

    if not (counted := folder / "tokens.txt").exists():
        (folder / "text").mkdir(parents=True, exist_ok=True)
        rows = -(-len(table) // FILES)
        for number in range(files):
            part = table.slice(number * rows, rows)
            pq.write_table(part, folder / "text" / f"{number:02}.parquet", row_group_size=1000)
        documents = sp.Loader(sp.read_parquet(folder / "text").tokenize(MODEL))
        counted.write_text(str(sum(len(document["input_ids"]) for document in documents)))
    return {"folder": str(folder), "tokens": int(counted.read_text())}


def cases(options: argparse.Namespace) -> Iterator[Case]:
    import pyarrow as pa

    texts = corpus.prepared(options.corpus or corpus.corpus(), options)
    table = pa.table({"text": corpus.column(texts.arrow)})
    folder = INPUTS / f"lanes-{table.nbytes}"
    whole = make_files(table, folder, FILES)
    part = whole if options.whole else make_files(table, folder / "quarter", FILES // 4)
    has_peer = is_wanted("Zephon 0.2", options)
    python = peer_python("zephon", "zephon==0.2.0", beside_ours=True) if has_peer else ""
    contenders = [
        Contender(f"shardpipe, {LANES} lanes", shardpipe_pass, {"lanes": LANES}),
        Contender("shardpipe, no lanes", shardpipe_pass, {"lanes": None}),
        Contender("Zephon 0.2", zephon_pass, part, python, part["tokens"] / whole["tokens"]),
    ]
    yield Case("live tokenize and pack", whole["tokens"] / 1e6, "M tokens", contenders, whole)
    name, millions = f"live tokenize and pack, {LONG_ROUNDS} rounds", whole["tokens"] / 1e6
    arguments = {**whole, "rounds": LONG_ROUNDS}
    yield Case(name, LONG_ROUNDS * millions, "M tokens", contenders[:2], arguments)

    peer_steps = [x for x in STEPS if has_peer and (options.whole or x <= MOST_ZEPHON_STEPS)]
    for name, steps, run in (("shardpipe", STEPS, sys.executable), ("zephon", peer_steps, python)):
        if not all((folder / f"{name}-{step}.pickle").exists() for step in steps):
            call = json.dumps([f"{name}_states", {"folder": str(folder), "steps": steps}])
            subprocess.run([run, __file__, "--call", call], check=True, stdout=subprocess.DEVNULL)
    for step in STEPS:
        contenders = [Contender("shardpipe", shardpipe_resume)]
        contenders += [Contender("Zephon 0.2", zephon_resume, python=python)] * (step in peer_steps)
        arguments = {"folder": str(folder), "step": step}
        yield Case(
            f"first batch after a resume at step {step:,}", 1, "resumes", contenders, arguments
        )


if __name__ == "__main__":
    main(cases)
