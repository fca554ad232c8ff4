"""Tokenize chats once, with labels on the assistant's turns, and fine-tune on packed rows.

    python recipes/finetune_chat.py --dataset chats.jsonl --output-dir chat-tokens \
        --model HuggingFaceTB/SmolLM2-135M-Instruct

With no flags it makes up a few chats and trains a tiny new model on them.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import shardpipe as sp

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--dataset", help="files of chats, or a Hugging Face dataset")
parser.add_argument("--output-dir", type=Path, help="where the token shards are kept")
parser.add_argument("--model", help="a pretrained chat model")
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--epochs", type=int, default=1)


def made_up_chats():
    for number in range(20):
        question = {"role": "user", "content": f"What follows {number}?"}
        yield {"messages": [question, {"role": "assistant", "content": f"It is {number + 1}."}]}


def convert(args, tokenizer, folder):
    chats = sp.read_corpus(args.dataset) if args.dataset else sp.from_iterable(made_up_chats)
    rows = chats.tokenize_chat(tokenizer, args.length, labels=True, keep=["text"])
    rows = rows.split_by("text", 0.1).select("input_ids", "labels", "split")
    print(rows.write(sp.TokenSink(folder, tokenizer, split_field="split")))


def make_model(args, tokenizer):
    if args.model:
        return AutoModelForCausalLM.from_pretrained(args.model), 2e-5
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=tokenizer.vocab_size, num_hidden_layers=1, **sizes)
    return AutoModelForCausalLM.from_config(config), 3e-2


def train(args, tokenizer, folder):
    model, rate = make_model(args, tokenizer)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate)
    rows = sp.open(folder, split="train").stream(shuffle=True, seed=0)
    loader = sp.Loader(rows.pack_documents(args.length).batch(args.batch_size))
    for epoch in range(args.epochs):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            # Given position ids, no mask and no cache, transformers keeps documents apart.
            del batch["document_ids"]
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")
    return model


@torch.no_grad()
def validate(args, model, tokenizer, folder):
    total = targets = 0
    rows = sp.open(folder, split="val").stream()
    for batch in rows.padded_batch(args.batch_size, tokenizer.eos_id):
        count = int((batch["labels"][:, 1:] != -100).sum())
        total += model.eval()(**batch).loss.item() * count
        targets += count
    print(f"validation loss {total / max(targets, 1):.3f} over {targets} targets")


def main():
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = sp.Tokenizer.from_pretrained(args.model or "HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.output_dir or Path(scratch, "tokens")
        if not folder.exists():
            convert(args, tokenizer, folder)
        validate(args, train(args, tokenizer, folder), tokenizer, folder)


if __name__ == "__main__":
    main()
