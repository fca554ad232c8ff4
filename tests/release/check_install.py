"""Installs the wheel, the sdist or a git URL outside the checkout, and uses it as a user would.

Run `make check-dist`, which builds dist/ first. Each environment is new, and gets shardpipe's
declared dependencies alone. Only torch, which is several GB, is linked from the running one.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
SOURCES = {
    "wheel": lambda: str(next((ROOT / "dist").glob("*.whl"))),
    "sdist": lambda: str(next((ROOT / "dist").glob("*.tar.gz"))),
    "git": lambda: f"git+{ROOT.as_uri()}",
}
READ_BACK = """
import sys, torch, shardpipe as sp
assert sp.__file__.startswith(sys.prefix), sp.__file__
(row,) = sp.open("out")
assert row["prompts"] == "a cat" and torch.equal(row["latents"], torch.ones(2, 3).half())
"""


def needed_by(name, found, extras=()):
    """An installed distribution and all that it requires, by name."""
    distribution = found[name] = metadata.distribution(name)
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        applies = not marker or any(marker.evaluate({"extra": x}) for x in ("", *extras))
        if applies and (requirement.extras or requirement.name not in found):
            needed_by(requirement.name, found, requirement.extras)
    return found


def link_torch(packages):
    ours = Path(sysconfig.get_path("purelib"))
    distributions = needed_by("torch", {}).values()
    entries = {file.parts[0] for distribution in distributions for file in distribution.files}
    for entry in entries - {"..", "__pycache__"}:
        if not (packages / entry).exists() and not entry.startswith("setuptools"):
            (packages / entry).symlink_to(ours / entry)


def check(kind, folder):
    # Both builds from source share the checkout's compiled crates.
    environment = {**os.environ, "CARGO_TARGET_DIR": str(ROOT / "native" / "target")}
    environment.pop("PYTHONPATH", None)

    def run(*command):
        options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, check=True, **options).stdout

    python, shardpipe = (folder / "env" / "bin" / name for name in ("python", "shardpipe"))
    run(sys.executable, "-m", "venv", "env")
    link_torch(next(folder.glob("env/lib/*/site-packages")))
    run(python, "-m", "pip", "install", "--quiet", SOURCES[kind]())
    print(run(shardpipe, "demo"))
    (folder / "in").mkdir()
    run(python, "-c", "import torch; torch.save({'a cat': torch.ones(1, 2, 3)}, 'in/0.pt')")
    report = run(shardpipe, "lmdb", "--data_path", "in", "--lmdb_path", "out", "--json", "--quiet")
    assert json.loads(report)["written"] == 1
    run(python, "-c", READ_BACK)
    print(f"{kind}: installed, and ran the demo and a recipe", flush=True)


if __name__ == "__main__":
    for kind in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            check(kind, Path(folder))
