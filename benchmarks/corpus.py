"""Makes the text that the benchmarks run on: corpus.parquet and corpus.jsonl, column `text`.

With apt it is about 100 MB of prose and code in English, Chinese, Japanese and Russian, from
Debian's documentation packages. Without, it is the source of Python's standard library.

Usage: python benchmarks/corpus.py [FOLDER]
"""

from __future__ import annotations

import gzip
import json
import random
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import WORK

MANUALS = "man/*/man*/*.gz"
# Each package, and its text files below /usr/share.
PACKAGES = {
    "dict-gcide": "dictd/*.dz",
    "linux-doc-6.1": "doc/linux-doc-6.1/Documentation/**/*.rst.gz",
    "python3.11-doc": "doc/python3.11/html/_sources/**/*.txt",
    "manpages-zh": MANUALS,
    "manpages-ja": MANUALS,
    "manpages-ru": MANUALS,
}
DOCUMENT_CHARACTERS = 1800


def corpus(folder: Path = WORK / "corpus") -> Path:
    """The path of corpus.parquet, with corpus.jsonl beside it. Both are made on first use."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    parquet = folder / "corpus.parquet"
    if parquet.exists():
        return parquet
    try:
        files = list(_debian_files())
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Using Python's standard library, since apt failed: {error}", file=sys.stderr)
        files = list(_library_files())
    texts = [text for file in files for text in _cut(file.decode(errors="replace")) if text.strip()]
    random.Random(0).shuffle(texts)

    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "corpus.jsonl", "w", encoding="utf-8") as lines:
        for text in texts:
            print(json.dumps({"text": text}, ensure_ascii=False), file=lines)
    unfinished = parquet.with_suffix(".partial")
    pq.write_table(pa.table({"text": texts}), unfinished, row_group_size=5000)
    return unfinished.rename(parquet)


def _debian_files() -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=scratch, check=True)
        for package, pattern in PACKAGES.items():
            (archive,) = Path(scratch).glob(f"{package}_*.deb")
            root = Path(scratch, package)
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)
            for path in sorted((root / "usr/share").glob(pattern)):
                if not path.is_symlink():
                    data = path.read_bytes()
                    yield data if path.suffix == ".txt" else gzip.decompress(data)


def _library_files() -> Iterator[bytes]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    return (path.read_bytes() for path in paths if "site-packages" not in path.parts)


def _cut(text: str) -> Iterator[str]:
    """Documents of whole paragraphs, each just past the wanted length."""
    start = 0
    while (end := text.find("\n\n", start + DOCUMENT_CHARACTERS)) >= 0:
        yield text[start:end]
        start = end + 2
    yield text[start:]


if __name__ == "__main__":
    print(corpus(*map(Path, sys.argv[1:2])))
