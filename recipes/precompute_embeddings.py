"""Embed text once with a model, into a memmap. If it is killed, the same command continues.

    python recipes/precompute_embeddings.py [--input FILES] [--out OUT] [--batch-size 32]

The input is Parquet, JSON Lines, CSV or text with a `text` field; by default a few sentences.
It needs transformers, and runs on every GPU or else on the CPU.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import shardpipe as sp

SENTENCES = ["A cat sleeps on the sofa.", "Interest rates rose again.", "The kitten is napping."]


def build(name, device):
    return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).to(device).eval()


def embed(built, batch, context):
    tokenizer, model = built
    tokens = tokenizer(batch["text"], padding=True, truncation=True, return_tensors="pt")
    tokens = tokens.to(context.device)
    summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return {"text": batch["text"], "embedding": torch.nn.functional.normalize(summed, dim=1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--input")
    parser.add_argument("--out")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--micro-batch-size", type=int, help="lower it if the device runs out")
    args = parser.parse_args()

    examples = sp.from_iterable([{"text": sentence} for sentence in SENTENCES])
    pipe = (sp.read_files(args.input) if args.input else examples).map_model(
        partial(build, args.model),
        embed,
        batch_size=args.batch_size,
        micro_batch_size=args.micro_batch_size,
    )
    with tempfile.TemporaryDirectory() as scratch:
        output = args.out or Path(scratch, "embeddings")
        print(pipe.write(sp.MemmapSink(output)))
        rows = sp.open(output)
        for row in rows.__getitems__(range(min(len(rows), 3))):
            print(f"{row['embedding'] @ rows[0]['embedding']:5.2f}  {row['text'][:60]!r}")


if __name__ == "__main__":
    main()
