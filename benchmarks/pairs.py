"""The `pairs` recipe beside a plain script and the floor: 3,000 clips of 3,000 frames."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from harness import INPUTS, OUTPUT, Case, Contender, main, timed

CLIPS, CLIP_FRAMES, FRAMES, WIDTH, CODEBOOKS = 3000, 3000, 750, 128, 13
SEMANTIC, VAE, METAS = "data_semantic_val.bin", "data_vae_val.bin", "metas_val.jsonl"


def make_input(clips: int, compressed: bool) -> Path:
    folder = INPUTS / f"pairs-{clips}-{'compressed' if compressed else 'stored'}"
    if not (folder / "table.parquet").exists():
        (folder / "npz").mkdir(parents=True, exist_ok=True)
        rng, save = np.random.default_rng(0), np.savez_compressed if compressed else np.savez
        ids = [f"{number:08}" for number in range(clips)]
        for clip in ids:
            codes = rng.integers(0, 4000, (CLIP_FRAMES, CODEBOOKS))
            latents = rng.standard_normal((CLIP_FRAMES, WIDTH), np.float32)
            save(folder / "npz" / f"{clip}.npz", **{"v3.0_raw": codes})
            save(folder / "npz" / f"{clip}_vae.npz", vae_latents=latents)
        metadata = [{"prompt": f"verse {clip} " * 20, "tags": "folk, slow"} for clip in ids]
        pd.DataFrame({"id_x": ids, "metadata": metadata}).to_parquet(folder / "table.parquet")
    return folder


def digest() -> str:
    hasher = hashlib.sha256()
    for name in (SEMANTIC, VAE, METAS):
        with open(OUTPUT / name, "rb") as file:
            while data := file.read(2**20):
                hasher.update(data)
    return hasher.hexdigest()


def meta_line(metadata: dict[str, str], clip: str, row: int) -> bytes:
    meta = {"text": metadata["prompt"], "tags": metadata["tags"], "n_vae_tokens": FRAMES}
    meta |= {"start_s": 0.0, "end_s": 30.0, "id": clip, "role": ("positive", "negative")[row % 2]}
    return json.dumps(meta).encode() + b"\n"


def ours(folder: str) -> str:
    import shardpipe as sp
    from shardpipe.recipes.pairs import pairs

    _ = sp.MemmapSink, sp.read_files, sp.load_npz_rows  # imported on first use
    with timed():
        pairs(f"{folder}/table.parquet", f"{folder}/npz", OUTPUT)
    return digest()


def plain_script(folder: str) -> str:
    """Loads each array with NumPy, and fills two memmaps. It checks no value."""
    import pyarrow.dataset  # noqa: F401  (pandas imports it on first use)

    with timed():
        table = pd.read_parquet(f"{folder}/table.parquet")
        ids, metadata = table["id_x"].tolist(), table["metadata"].tolist()
        OUTPUT.mkdir()
        semantic = np.memmap(OUTPUT / SEMANTIC, np.uint16, "w+", shape=(len(ids), FRAMES))
        vae = np.memmap(OUTPUT / VAE, np.float16, "w+", shape=(len(ids), FRAMES, WIDTH))
        with open(OUTPUT / METAS, "wb") as metas:
            for row, clip in enumerate(ids):
                with np.load(f"{folder}/npz/{clip}.npz") as arrays:
                    semantic[row] = arrays["v3.0_raw"][:FRAMES, 0]
                with np.load(f"{folder}/npz/{clip}_vae.npz") as arrays:
                    vae[row] = arrays["vae_latents"][:FRAMES]
                metas.write(meta_line(metadata[row - row % 2], clip, row))
        semantic.flush()
        vae.flush()
    return digest()


def floor(folder: str) -> str:
    """Two threads that read known bytes of stored files, cast, write in place and sync."""
    import pyarrow.parquet as pq
    import torch

    def leading_rows(path: str, dtype: type, width: int) -> np.ndarray:
        with open(path, "rb", buffering=0) as file:
            head = file.read(256)
            start = head.index(b"\x93NUMPY")
            file.seek(start + 10 + struct.unpack_from("<H", head, start + 8)[0])
            file.readinto(rows := np.empty((FRAMES, width), dtype))
        return rows

    def convert(rows: range) -> None:
        for row in rows:
            codes = leading_rows(f"{folder}/npz/{ids[row]}.npz", np.int64, CODEBOOKS)
            latents = leading_rows(f"{folder}/npz/{ids[row]}_vae.npz", np.float32, WIDTH)
            os.pwrite(semantic, codes[:, 0].astype(np.uint16), row * FRAMES * 2)
            os.pwrite(vae, torch.from_numpy(latents).half().numpy(), row * FRAMES * WIDTH * 2)

    torch.set_num_threads(1)
    with timed():
        table = pq.ParquetFile(f"{folder}/table.parquet").read().to_pydict()
        ids, metadata = table["id_x"], table["metadata"]
        OUTPUT.mkdir()
        files = [
            os.open(OUTPUT / name, os.O_WRONLY | os.O_CREAT) for name in (SEMANTIC, VAE, METAS)
        ]
        semantic, vae, metas = files
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(convert, [range(first, len(ids), 2) for first in range(2)]))
        lines = (meta_line(metadata[row - row % 2], clip, row) for row, clip in enumerate(ids))
        os.write(metas, b"".join(lines))
        for file in files:
            os.fsync(file)
    return digest()


def cases(options: argparse.Namespace) -> Iterator[Case]:
    rivals = [Contender("shardpipe", ours), Contender("plain script", plain_script)]
    for kind, share, contenders in (
        ("stored", 1.0, [*rivals, Contender("floor", floor)]),
        ("compressed", 0.05, rivals),
    ):
        clips = 2 * max(1, round(CLIPS * share * options.scale / 2))
        name = f"pairs, {clips:,} {kind} clips of {CLIP_FRAMES:,} frames"
        if options.only in name:
            folder = make_input(clips, kind == "compressed")
            yield Case(name, clips, "clips", contenders, {"folder": str(folder)})


if __name__ == "__main__":
    main(cases)
