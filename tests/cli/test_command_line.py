import json
import os
import re
import signal
import subprocess
import sys

import pytest

import shardpipe as sp
from shardpipe.cli import verify
from shardpipe.cli.main import build_parser, main
from support.recipe_inputs import recipe_command, stored_result


def imports_and_output(*words):
    command = [sys.executable, "-X", "importtime", "-m", "shardpipe", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}, done.stdout


def test_help_imports_no_torch():
    imported, output = imports_and_output("--help")
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "pyarrow"}
    assert "lmdb-shards" in output


@pytest.mark.parametrize("flags", [(), ("--dedup", "--near-dedup")])
def test_tokenize_and_verify_import_no_torch(tmp_path, flags):
    command = recipe_command("tokenize", tmp_path / "input")
    for words in (command(tmp_path / "out", *flags), ("verify", tmp_path / "out")):
        imported, _ = imports_and_output(*words)
        assert "numpy" in imported
        assert not {name for name in imported if name.partition(".")[0] == "torch"}
    assert main(command(tmp_path / "with torch", *flags)) == 0
    assert stored_result(tmp_path / "out") == stored_result(tmp_path / "with torch")


def test_tokenize_imports_only_the_slow_libraries_that_its_input_needs(tmp_path):
    slow = {"pyarrow._compute", "pyarrow._parquet", "tqdm"}
    command = recipe_command("tokenize", tmp_path / "unused")
    tokenizer = (words := command(tmp_path / "unused"))[words.index("--tokenizer") + 1]
    for last, needed in (("two", set()), (" ", {"pyarrow._compute"})):
        (texts := tmp_path / "texts.jsonl").write_text(f'{{"text": "one"}}\n{{"text": "{last}"}}\n')
        flags = "--tokenizer", tokenizer, "--output-dir", tmp_path / f"out{len(last)}"
        imported, output = imports_and_output("tokenize", "--dataset", texts, "--json", *flags)
        assert imported & slow == needed
        assert json.loads(output)["written"] == 2 - len(needed)


@pytest.mark.parametrize(
    ("words", "chosen", "pool"),
    [("", None, "system"), ("", "mimalloc", "mimalloc"), ("sys.argv[1:]", None, "unset")],
)
def test_only_a_command_that_owns_its_process_picks_arrows_allocator(words, chosen, pool, tmp_path):
    name = "ARROW_DEFAULT_MEMORY_POOL"
    script = (
        f"import os, sys; from shardpipe.cli.main import main; main({words});"
        f"import pyarrow as pa; print(pa.default_memory_pool().backend_name"
        f" if {name!r} in os.environ else 'unset')"
    )
    environment = {k: v for k, v in {**os.environ, name: chosen}.items() if v is not None}
    command = [sys.executable, "-c", script, "verify", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-1] == pool


def test_ctrl_c_while_the_commands_load_gives_one_line(monkeypatch, capsys):
    monkeypatch.setattr(verify, "register", lambda _: signal.default_int_handler(2, None))
    assert main(["verify", "out"]) == 130
    assert capsys.readouterr().err.strip().startswith("shardpipe: interrupted")


def test_every_flag_takes_both_spellings():
    (commands,) = build_parser()._subparsers._group_actions
    for parser in commands.choices.values():
        flags = {flag[2:] for flag in parser._option_string_actions if flag.startswith("--")}
        assert flags >= {x.replace("_", "-") for x in flags} | {x.replace("-", "_") for x in flags}


def test_every_public_name_loads():
    assert [name for name in sp.__all__ if getattr(sp, name) is None] == []


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(sp.MissingExtraError, match=r"pip install .*\[datasets\]"):
        list(sp.read_huggingface("json"))


def test_the_demo_converts_and_learns(tmp_path, capsys):
    assert main(["demo", "--keep", str(tmp_path / "demo")]) == 0
    losses = re.findall(r"loss ([\d.]+) > ([\d.]+)", capsys.readouterr().out)
    assert [float(last) < 0.7 * float(first) for first, last in losses] == [True] * 3
    assert len(sp.open(tmp_path / "demo" / "latents")) == 58
    tokens = sp.open(tmp_path / "demo" / "tokens")
    assert "import" in tokens.tokenizer.decode(tokens[0]["input_ids"])
    assert main(["demo", "--keep", str(tmp_path / "demo")]) == 1
    assert "is not empty" in capsys.readouterr().err
