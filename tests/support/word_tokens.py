"""Small token datasets, with a tokenizer that needs no download."""

import tokenizers
import torch

import shardpipe as sp

WORDS = ["<EOS>", "red", "green", "blue", "\x1b[31m"]


def word_tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<EOS>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return sp.Tokenizer.from_json(tokenizer.to_str(), name="words")


def write_splits(path, shift=0, **options):
    """Nine rows of 1 to 9 ids, every third in "val". Gives each split's rows."""
    rows = [(torch.arange(1 + row) + 1 + shift) % len(WORDS) for row in range(9)]
    splits = ["train", "train", "val"] * 3
    records = [{"input_ids": ids, "to": to} for ids, to in zip(rows, splits, strict=True)]
    sink = sp.TokenSink(path, word_tokenizer(), split_field="to", rows_per_shard=4, **options)
    sp.from_iterable(records).write(sink)
    return {x: [row["input_ids"].tolist() for row in records if row["to"] == x] for x in splits}
