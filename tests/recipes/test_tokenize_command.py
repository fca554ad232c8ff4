import csv
import gzip
import json
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zstandard
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.cli.main import main
from shardpipe.storage.output.workspace import Workspace
from shardpipe.text import pretrained
from support.texts import (
    GPT2,
    SMOL,
    chat,
    gpt2_document,
    ours,
    plain,
    run,
    some_texts,
    target_runs,
)

TEXTS = some_texts(60)
EOS = 50256
CHATS = [chat(f"Question {n}?" * (n % 4 + 1), f"Answer {n}." * (n % 3 + 1)) for n in range(30)]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    """A folder with corpus.jsonl. Tokenizers named on the hub are loaded once for all tests."""
    loaded, find = {name: ours(name) for name in (GPT2, SMOL)}, pretrained.find_files
    monkeypatch.setattr(pretrained, "find_files", lambda name: loaded.get(name) or find(name))
    monkeypatch.chdir(tmp_path)
    write_jsonl("corpus.jsonl", [{"text": text, "id": n // 3} for n, text in enumerate(TEXTS)])


def write_jsonl(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def command(*flags, dataset="corpus.jsonl", tokenizer=GPT2, out="out"):
    inputs = ["--dataset", dataset, "--tokenizer", tokenizer, "--output_dir", out]
    return main(["tokenize", *inputs, "--quiet", *map(str, flags)])


def stored(out="out", split=None):
    return [plain(row) for row in DataLoader(sp.open(out, split=split), batch_size=None)]


def stored_ids(out="out", split=None):
    return [row["input_ids"] for row in stored(out, split)]


def test_documents_come_back_through_dataloader_workers_and_plain_zstd(capsys):
    assert command("--batch-size", 25, "--max-length", 30, "--json", "--workers", 2) == 0
    expected = [gpt2_document(text, 30) for text in TEXTS]
    loader = DataLoader(sp.open("out"), batch_size=None, num_workers=2)
    assert [row["input_ids"].tolist() for row in loader] == expected
    notes = json.loads(capsys.readouterr().out)["notes"]
    assert notes["truncated"] == sum(len(gpt2_document(text)) > 30 for text in TEXTS) > 0
    with zstandard.open("out/shard_00002.bin.zst") as shard:
        ids = b"".join(iter(shard.read, b""))
    assert np.frombuffer(ids, "<u2").tolist() == [id_ for row in expected[50:] for id_ in row]


@pytest.mark.filterwarnings("default::shardpipe.ShardpipeWarning")
def test_documents_that_no_token_ends_are_warned_of(capsys):
    Path("alone.json").write_text(ours(GPT2).to_json())
    assert command(tokenizer="alone.json") == 0
    assert "warning: alone.json names no EOS token" in capsys.readouterr().err
    assert command("--eos-token", "<|endoftext|>", tokenizer="alone.json", out="ended") == 0
    assert capsys.readouterr().err == ""
    assert stored_ids("ended") == [[*ids, EOS] for ids in stored_ids()]


@pytest.mark.filterwarnings("default::shardpipe.ShardpipeWarning")
def test_a_lost_input_file_is_warned_of_even_in_a_quiet_run(capsys):
    Path("cut.parquet").write_bytes(b"PAR1 and no more")
    assert command("--dataset", "cut.parquet") == 0
    message = capsys.readouterr().err
    assert "warning: rows of damaged input files are missing" in message
    assert "cut.parquet" in message


def test_a_second_run_names_a_visible_file_and_offers_to_append(capsys):
    assert (command(), command()) == (0, 1)
    message = capsys.readouterr().err
    assert "already exists, and holds shard" in message
    assert "tokenize --append" in message


@pytest.mark.filterwarnings("default::shardpipe.ShardpipeWarning")
def test_a_changed_run_says_that_it_finished_the_one_before(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "discard", lambda _: signal.default_int_handler(2, None))
        assert command() == 130
    assert command("--max-length", 7) == 1
    assert "out is now finished as it was begun" in capsys.readouterr().err
    assert max(map(len, stored_ids())) > 7


def test_padded_rows_keep_their_true_lengths():
    assert command("--layout", "padded", "--max-length", 40, "--level", 0) == 0
    (batch,) = DataLoader(sp.open("out"), batch_size=len(TEXTS))
    rows = [gpt2_document(text, 40) for text in TEXTS]
    assert batch["input_ids"].tolist() == [row + [EOS] * (40 - len(row)) for row in rows]
    assert batch["attention_mask"].sum(1).tolist() == list(map(len, rows))
    assert np.fromfile("out/shard_00000.bin", "<u2").tolist() == batch["input_ids"].ravel().tolist()


def test_packed_rows_hold_whole_documents_and_batch_to_the_end():
    assert command("--layout", "packed", "--max-length", 16) == 0
    stream = [id_ for text in TEXTS for id_ in gpt2_document(text)]
    assert len(stream) % 16
    assert stored_ids() == [stream[at : at + 16] for at in range(0, len(stream), 16)]
    batches = list(sp.open("out").stream(shuffle=True, seed=1).batch(8))
    masks = [batch.get("attention_mask", torch.ones_like(batch["input_ids"])) for batch in batches]
    assert sum(int(mask.sum()) for mask in masks) == len(stream)


def test_the_live_graph_gives_every_token_once_under_workers():
    Path("corpus").mkdir()
    pq.write_table(pa.table({"text": TEXTS}), "corpus/a.parquet", row_group_size=7)
    pipe = sp.read_parquet("corpus/").to_text().clean_text().tokenize(ours(GPT2)).pack(32).batch(4)
    seen = []
    for batch in DataLoader(pipe, batch_size=None, num_workers=2):
        ids = batch["input_ids"]
        seen += ids[batch.get("attention_mask", torch.ones_like(ids)).bool()].tolist()
    assert sorted(seen) == sorted(id_ for text in TEXTS for id_ in gpt2_document(text))


def test_a_folder_of_every_format_is_read_in_order():
    (folder := Path("data")).mkdir()
    pq.write_table(pa.table({"content": ["one"], "image": [b"\xff"]}), folder / "a.parquet")
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "two"}\n'))
    (folder / "c.jsonl.zst").write_bytes(zstandard.compress(b'{"text": "three"}\n'))
    (folder / "d.json").write_text('[{"output": "four"}, "five"]')
    with open(folder / "e.csv", "w", encoding="utf-8-sig", newline="") as table:
        csv.writer(table, delimiter=";").writerows([["id", "Text"], ["1", "006"]])
    (folder / "f.txt").write_text("seven\neight\n")
    assert command("--text-by", "file", dataset="data") == 0
    texts = ["one", "two", "three", "four", "five", "006", "seven\neight"]
    assert stored_ids() == list(map(gpt2_document, texts))


def test_only_the_needed_parquet_columns_are_read():
    pq.write_table(pa.table({"url": ["u"], "text": ["t"], "id": [1], "html": ["h"]}), "a.parquet")
    assert list(sp.read_corpus("a.parquet")) == [{"text": "t"}]
    assert list(sp.read_corpus("a.parquet", field="html", keep=["id"])) == [{"html": "h", "id": 1}]


def test_a_damaged_parquet_file_is_a_reject():
    Path("cut.parquet").write_bytes(b"PAR1 cut short")
    assert run(sp.read_corpus("cut.parquet"))[1].rejected == {"damaged file": 1}


def test_a_split_of_a_folder_is_streamed_by_datasets():
    Path("repo").mkdir()
    for split in ("train", "test"):
        pq.write_table(pa.table({"text": [f"for {split}"]}), f"repo/{split}.parquet")
    assert command("--split", "test", dataset="repo") == 0
    assert stored_ids() == [gpt2_document("for test")]


def test_a_name_that_is_no_path_goes_to_the_hub_with_its_flags(monkeypatch, capsys):
    calls = []

    def read_huggingface(name, **options):
        calls.append((name, options))
        raise RuntimeError("401 Client Error")

    monkeypatch.setattr("shardpipe.formats.corpus.read_huggingface", read_huggingface)
    assert command("--config", "en", "--trust-remote-code", dataset="org/corpus") == 1
    assert calls == [("org/corpus", {"config": "en", "split": "train", "trust_remote_code": True})]
    assert "org/corpus is no file or folder" in capsys.readouterr().err
    Path("data").mkdir()
    for mistyped in ("corpsu.jsonl", "data/corpsu", "./corpsu", "corpsu/", "corpsu/*.txt"):
        assert command(dataset=mistyped) == 1
        assert "does not exist" in capsys.readouterr().err
    assert len(calls) == 1


def test_cleaning_special_tokens_and_the_column_follow_their_flags():
    write_jsonl("corpus.jsonl", [{"text": "no", "body": " a\r\nb<|endoftext|>"}])
    assert command("--text-col", "body") == 0
    assert stored_ids() == [gpt2_document("a\nb<|endoftext|>")]
    assert command("--text_col", "body", "--no-clean", "--parse-special", "--overwrite") == 0
    assert stored_ids() == [gpt2_document(" a\r\nb")]


def test_max_shards_keeps_the_first_rows():
    assert command("--batch-size", 7, "--max-shards", 2) == 0
    assert stored_ids() == list(map(gpt2_document, TEXTS[:14]))
    assert len(list(Path("out").glob("*.bin.zst"))) == 2


@pytest.mark.parametrize("key", ["text", "id"])
def test_validation_rows_are_those_of_split_by(key):
    assert command("--val-fraction", 0.3, *["--val-key", key] * (key != "text")) == 0
    records = list(sp.read_jsonl("corpus.jsonl").split_by(key, 0.3))
    for split in ("train", "val"):
        expected = [gpt2_document(x["text"]) for x in records if x["split"] == split]
        assert stored_ids(split=split) == expected != []


@pytest.mark.parametrize(("fraction", "split"), [(1e-9, "val"), (1 - 1e-9, "train")])
def test_a_split_that_gets_no_rows_is_warned_of(fraction, split):
    with pytest.warns(sp.ShardpipeWarning, match=f"none of the 60 rows .* split {split}"):
        sp.tokenize("corpus.jsonl", GPT2, "out", val_fraction=fraction)


@pytest.mark.parametrize("template", [[], ["--chat-template"]])
@pytest.mark.parametrize("layout", ["documents", "padded", "packed"])
def test_labels_are_stored_in_every_layout(layout, template):
    write_jsonl("corpus.jsonl", [*CHATS, chat("Unanswered")])
    flags = ["--labels", "--layout", layout, "--max-length", 80, *template]
    assert command(*flags, tokenizer=SMOL) == 0
    targets = "".join(text for row in stored() for text in target_runs(row, ours(SMOL)))
    answers = (record["messages"][1]["content"] for record in CHATS)
    assert targets == "".join(f"{'' if template else ' '}{x}<|im_end|>" for x in answers)


def test_chats_are_split_by_their_text():
    write_jsonl("corpus.jsonl", CHATS * 2)
    assert command("--chat-template", "--labels", "--val-fraction", 0.3, tokenizer=SMOL) == 0
    train, val = stored(split="train"), stored(split="val")
    assert len(train) + len(val) == 60
    assert val
    assert not any(row in train for row in val)


def test_best_fit_rows_survive_storage():
    rows = sp.from_iterable(CHATS).tokenize_chat(ours(SMOL), labels=True).pack_documents(150)
    rows.write(sp.TokenSink("out", ours(SMOL)))
    assert stored() == list(map(plain, rows))


def test_workers_and_engines_store_the_same_rows():
    options = {"layout": "packed", "max_length": 20, "batch_size": 9}
    sp.tokenize("corpus.jsonl", GPT2, "one", workers=1, **options)
    records = sp.from_iterable([{"text": text} for text in TEXTS])
    sp.tokenize(records, GPT2, "three", workers=3, **options)
    assert stored("one") == stored("three")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layout", "packed", "--val-fraction", 0.1], "windows"),
        (["--layout", "packed", "--max-length", 0], "--max-length"),
        (["--layout", "padded", "--max-length", 0], "--max-length"),
        (["--max-length", -1], "--max-length"),
        (["--batch-size", 0], "--batch-size"),
        (["--max-shards", 0], "--max-shards"),
        (["--val-fraction", 1], "--val-fraction"),
        (["--val-key", "id"], "--val-fraction"),
        (["--val-key", "di", "--val-fraction", 0.1], "no field 'di'"),
        (["--text-col", "body"], "no field 'body'. Its fields are ['text', 'id']"),
        (["--chat-template"], "no default chat template"),
        (["--chat-template", "--parse-special"], "--parse-special"),
        (["--labels"], "no_target"),
        (["--split", "test"], "no splits"),
        (["--eos-token", "<nope>"], "<nope>"),
    ],
)
def test_what_cannot_work_fails_with_a_message_and_no_output(flags, message, capsys):
    assert command(*flags) != 0
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_special_token_is_never_guessed(capsys):
    vocab = {"a": 0, "b": 1, "#": 2, "_": 3, "<UNK>": 4}
    Path("bare.json").write_text(sp.Tokenizer(vocab, []).to_json())
    write_jsonl("corpus.jsonl", [{"text": "ab"}])
    for layout, flag in (("packed", "--eos-token"), ("padded", "--pad-token")):
        assert command("--layout", layout, tokenizer="bare.json") == 2
        assert flag in capsys.readouterr().err
    flags = ["--layout", "padded", "--max-length", 5, "--eos-token", "#", "--pad-token", "_"]
    assert command(*flags, tokenizer="bare.json") == 0
    assert stored_ids() == [[0, 1, 2, 3, 3]]


def test_bad_records_are_counted_or_fail_a_strict_run(capsys):
    Path("corpus.jsonl").write_text('{"text": "a"}\n{"text": " "}\n{broken\n{"text": "b"}\n')
    assert command("--strict") == 1
    assert "corpus.jsonl, line" in capsys.readouterr().err
    assert command("--json", out="lenient") == 0
    assert json.loads(capsys.readouterr().out)["rejected"] == {"bad JSON": 1, "empty": 1}
    assert command(out="lenient") == 1
    assert stored_ids("lenient") == [gpt2_document("a"), gpt2_document("b")]


def test_the_finetuning_script_learns_with_documents_kept_apart(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["finetune_chat.py"])
    script = runpy.run_path(str(Path(__file__).parents[2] / "recipes/finetune_chat.py"))
    script["main"]()
    lines = [line for line in capsys.readouterr().out.splitlines() if "loss" in line]
    first, validation = (float(line.split("loss ")[1].split()[0]) for line in (lines[0], lines[-1]))
    assert 0 < validation < first - 1

    model, _ = script["make_model"](script["parser"].parse_args(), ours(SMOL))
    chats = sp.from_iterable(CHATS[:2]).tokenize_chat(ours(SMOL), labels=True)
    (packed,), (padded,) = chats.pack_documents(128).batch(1), chats.padded_batch(2, 0)
    shown = packed.pop("document_ids") >= 0
    together, apart = model(**packed, use_cache=False), model(**padded)
    torch.testing.assert_close(together.loss, apart.loss)
    torch.testing.assert_close(together.logits[shown], apart.logits[padded["attention_mask"] > 0])


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.txt", '"Café" au lait\n'.encode("cp1252"), "--encoding cp1252"),
        (
            "a.json",
            '{"n": 1, "rows": [{"text": "\\"Café\\" au lait"}]}'.encode(),
            "--json-field rows",
        ),
        (
            "a.csv",
            'Title\nid:text\n1:"Café" au lait\n'.encode(),
            "--skip-lines 1 --delimiter : --no-quotes",
        ),
    ],
)
def test_flags_say_how_to_read_a_file(name, content, flags):
    Path(name).write_bytes(content)
    assert command(*flags.split(), dataset=name) == 0
    assert stored_ids() == [gpt2_document('"Café" au lait')]
    assert main(["convert", name, "copy", "--to", "parquet", *flags.split()]) == 0
    assert [row["text"] for row in sp.open("copy")] == ['"Café" au lait']


@pytest.mark.filterwarnings("always::shardpipe.ShardpipeWarning")
def test_held_out_files_never_pass_for_training_data(capsys):
    Path("data").mkdir()
    write_jsonl("data/train.jsonl", [{"text": "seen"}])
    assert command("--split", "train", "--encoding", "cp1252", dataset="data", out="only") == 0
    write_jsonl("data/test.jsonl", [{"text": "unseen"}])
    assert command("--split", "train", dataset="data") == 0
    assert stored_ids() == stored_ids("only") == [gpt2_document("seen")]
    assert "warning" not in capsys.readouterr().err
    assert command(dataset="data", out="all") == 0
    assert len(stored_ids("all")) == 2
    assert "read whole, with test.jsonl" in capsys.readouterr().err
    assert command("--split", "train", "--encoding", "cp1252", dataset="data", out="no") == 2


def test_chats_are_read_from_the_csv_that_pandas_writes(capsys):
    with open("chats.csv", "w", newline="") as file:
        rows = [[chat("It's?", "Yes.")["messages"], "title"], ["[{'role': 'us", "title"]]
        csv.writer(file).writerows([["messages", "text"], *rows])
    assert command("--json", dataset="chats.csv") == 0
    assert stored_ids() == [gpt2_document("User: It's?\nAssistant: Yes.")]
    assert json.loads(capsys.readouterr().out)["rejected"] == {"bad_text": 1}


def test_the_share_of_tokens_that_the_limit_cut_is_reported_and_warned_of_past_a_hundredth(capsys):
    write_jsonl("corpus.jsonl", [{"text": "word" + " word" * 98}] * 10)  # 100 tokens with EOS
    assert command("--max-length", 99) == 0
    assert "warning" not in capsys.readouterr().err
    assert command("--max-length", 83, "--overwrite") == 0
    printed = capsys.readouterr()
    assert printed.err.count("warning: truncation cut 170") == 1 and "--max-length" in printed.err
    with pytest.warns(sp.ShardpipeWarning):
        report = sp.tokenize("corpus.jsonl", GPT2, "again", max_length=83)
    assert (report.tokens_cut, report.tokens_seen) == (170, 1000)
    assert "truncation cut 170 of 1,000 tokens (17.0%)" in str(report)


def test_several_datasets_are_read_in_order():
    write_jsonl("b.jsonl", [{"text": "second"}])
    write_jsonl("a.jsonl", [{"text": "third"}])
    assert command("--dataset", "b.jsonl", "a.jsonl", "--max-length", 0) == 0
    assert stored_ids() == [gpt2_document(text) for text in [*TEXTS, "second", "third"]]
    for paths, split in ((["b.jsonl", Path("a.jsonl"), "b.jsonl"], None), (["b*", "a*"], "train")):
        assert [x["text"] for x in sp.read_corpus(paths, split=split)] == ["second", "third"]


def test_preference_pairs_are_sent_to_tokenize_pairs(capsys):
    write_jsonl("pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    assert command("--labels", dataset="pairs.jsonl") != 0
    said = capsys.readouterr().err
    assert "tokenize_pairs" in said and "--text-col" not in said
