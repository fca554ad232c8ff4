"""Convert audio preference pairs, then train a reward model to rank them.

python recipes/train_preference_pairs.py                # on made-up clips
python recipes/train_preference_pairs.py --table pairs.parquet --npz_dir clips --out_dir out
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import shardpipe as sp


def make_up_clips(folder: Path, count: int = 24) -> Path:
    """Clips and their table, in which the preferred clips are a little louder in one channel."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    with open(folder / "table.jsonl", "w") as table:
        for row in range(2 * count):
            latents = rng.standard_normal((750, 128), np.float32)
            latents[:, 0] += 0.5 * (row % 2 == 0)
            np.savez(folder / f"{row:04}.npz", **{"v3.0_raw": rng.integers(4000, size=(750, 4))})
            np.savez(folder / f"{row:04}_vae.npz", vae_latents=latents)
            metadata = {"prompt": f"song {row // 2}", "tags": "folk"}
            print(json.dumps({"id_x": f"{row:04}", "metadata": metadata}), file=table)
    return folder / "table.jsonl"


def train(out_dir: Path, epochs: int, workers: int) -> None:
    torch.manual_seed(0)
    reward = torch.nn.Linear(128, 1)
    optimizer = torch.optim.Adam(reward.parameters(), lr=0.1)
    rows = sp.MemmapReader(out_dir, "train", columns=["vae"])
    batches = rows.pairs().stream(shuffle=True, seed=0).batch(8)
    loader = DataLoader(batches, batch_size=None, num_workers=workers)
    for epoch in range(epochs):
        batches.set_epoch(epoch)
        total_loss = ranked_right = seen = 0
        for batch in loader:
            positive = reward(batch["positive_vae"].float().mean(dim=1))
            negative = reward(batch["negative_vae"].float().mean(dim=1))
            loss = -torch.nn.functional.logsigmoid(positive - negative).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total_loss += loss.item() * len(positive)
            ranked_right += int((positive > negative).sum())
            seen += len(positive)
        print(f"epoch {epoch}: loss {total_loss / seen:.3f}, {ranked_right} of {seen} ranked right")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--table", type=Path)
    parser.add_argument("--npz_dir", type=Path)
    parser.add_argument("--out_dir", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()
    if (args.table is None) != (args.npz_dir is None):
        parser.error("--table and --npz_dir go together")
    with tempfile.TemporaryDirectory() as scratch:
        npz_dir = args.npz_dir or Path(scratch, "clips")
        out_dir = args.out_dir or Path(scratch, "out")
        try:
            print(sp.pairs(args.table or make_up_clips(npz_dir), npz_dir, out_dir, split="train"))
        except sp.OutputExistsError:
            print(f"{out_dir} is converted already")
        train(out_dir, args.epochs, args.workers)


if __name__ == "__main__":
    main()
