import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import shardpipe as sp
from support.texts import arrow_pipe, plain, run, token_pipe

# These tests truncate and leave out fields on purpose. Others check the warnings.
pytestmark = pytest.mark.filterwarnings("ignore:truncation cut", "ignore:parts of some")

lengths = st.lists(st.integers(0, 20), min_size=1, max_size=25)
cuts = st.lists(st.integers(1, 24), max_size=8)
WINDOW_STAGES = {
    "pack": lambda pipe: pipe.pack(6),
    "pack_documents": lambda pipe: pipe.pack_documents(8, window=5),
    "bucket": lambda pipe: pipe.bucket(2, window=5, seed=1),
    "padded_batch": lambda pipe: pipe.padded_batch(3, 0),
    "pack and batch": lambda pipe: pipe.pack(6).batch(4),
}


def documents_of(sizes):
    """Documents in which every id differs."""
    ids = itertools.count(1)
    return [list(itertools.islice(ids, size)) for size in sizes]


def some_labels(documents):
    return [[id_ if id_ % 11 > 7 else -100 for id_ in row] for row in documents]


def chunks(values, size):
    return [values[at : at + size] for at in range(0, len(values), size)]


def flat(rows):
    return [value for row in rows for value in row]


@given(lengths, cuts, st.integers(1, 9), st.booleans())
def test_pack_cuts_the_concatenation(sizes, cuts, length, drop_last):
    documents = documents_of(sizes)
    rows, report = run(token_pipe(cuts, input_ids=documents).pack(length, drop_last=drop_last))
    expected = [
        row for row in chunks(flat(documents), length) if len(row) == length or not drop_last
    ]
    assert rows == [{"input_ids": row} for row in expected]
    assert report.notes.get("dropped_tokens", 0) == sum(sizes) - len(flat(expected))


@given(lengths, cuts)
def test_pack_keeps_labels_and_counts_rows_with_no_target(sizes, cuts):
    documents = documents_of(sizes)
    labels = some_labels(documents)
    rows, report = run(token_pipe(cuts, input_ids=documents, labels=labels).pack(5))
    every = list(zip(chunks(flat(documents), 5), chunks(flat(labels), 5), strict=True))
    useful = [{"input_ids": x, "labels": y} for x, y in every if max(y[1:], default=0) > 0]
    assert rows == useful
    assert report.rejected.get("no_target", 0) == len(every) - len(useful)


@pytest.mark.parametrize("stage", WINDOW_STAGES)
@given(lengths, cuts)
def test_rows_and_origins_depend_on_neither_block_cuts_nor_form(stage, sizes, cuts):
    def outputs(pipe):
        drawn = WINDOW_STAGES[stage](pipe).map(lambda x, rng: (plain(x), rng.random()), seed=0)
        return list(drawn)

    documents = documents_of([size + 1 for size in sizes])
    whole = outputs(token_pipe(input_ids=documents))
    assert len({draw for _, draw in whole}) == len(whole)
    assert outputs(token_pipe(cuts, input_ids=documents)) == whole
    assert outputs(token_pipe(cuts, input_ids=documents).map(dict)) == whole
    assert outputs(arrow_pipe({"input_ids": documents}, cuts)) == whole


@pytest.mark.parametrize("stage", WINDOW_STAGES)
def test_every_position_resumes_exactly(stage):
    documents = documents_of([3, 20, 1, 6, 6, 2, 9, 14, 4, 1, 1, 7])

    def make():
        return WINDOW_STAGES[stage](token_pipe([2, 3, 7], input_ids=documents))

    whole = list(map(plain, make()))
    for stop in range(len(whole) + 1):
        first, second = make(), make()
        head = list(map(plain, itertools.islice(records := iter(first), stop)))
        second.load_state_dict(first.state_dict())
        assert head + list(map(plain, second)) == whole
        del records


@pytest.mark.parametrize(
    "between", [lambda pipe: pipe, lambda pipe: pipe.map(dict).shuffle(seed=3)]
)
def test_batch_pads_and_masks_the_short_last_row_of_pack(between):
    documents = documents_of([10, 13, 7])
    packed = token_pipe(input_ids=documents, labels=documents).pack(4)
    seen = []
    for batch in between(packed).batch(4):
        assert batch["input_ids"].shape == (4, 4)
        shown = batch.get("attention_mask", torch.ones(4, 4)).bool()
        assert torch.equal(batch["labels"], batch["input_ids"].where(shown, -100))
        seen += batch["input_ids"][shown].tolist()
    assert sorted(seen) == flat(documents)


def test_batch_points_rows_of_many_lengths_to_padded_batch():
    with pytest.raises(sp.StageError, match="padded_batch"):
        list(token_pipe(input_ids=documents_of([1, 2, 3])).batch(3))


def documents_in(row):
    ids, numbers = np.array(row["input_ids"]), np.array(row["document_ids"])
    return [ids[numbers == number].tolist() for number in range(numbers.max() + 1)]


def test_a_warning_of_truncated_documents_names_the_setting_that_keeps_them():
    pipe = token_pipe(input_ids=documents_of([20] * 2000)).pack_documents(8, overlong="truncate")
    with pytest.warns(sp.ShardpipeWarning, match='truncation cut .* overlong="split"'):
        list(pipe)


@given(lengths, st.sampled_from(["split", "truncate"]), st.booleans())
def test_best_fit_rows_hold_whole_documents_with_their_boundaries(sizes, overlong, has_labels):
    documents = documents_of(sizes)
    given_labels = some_labels(documents) if has_labels else documents
    label_of = dict(zip(flat(documents), flat(given_labels), strict=True))
    pipe = token_pipe(input_ids=documents, **{"labels": given_labels} if has_labels else {})
    rows, report = run(pipe.pack_documents(8, pad_id=999, window=10, overlong=overlong))

    pieces = flat(chunks(row, 8)[: 1 if overlong == "truncate" else None] for row in documents)
    useful = [x for x in pieces if not has_labels or any(label_of[id_] > 0 for id_ in x[1:])]
    assert sorted(flat(map(documents_in, rows))) == useful
    assert report.rejected.get("no_target", 0) == len(pieces) - len(useful)
    note = "truncated" if overlong == "truncate" else "split_documents"
    assert report.notes.get(note, 0) == sum(size > 8 for size in sizes)
    for row in rows:
        held = documents_in(row)
        spare = 8 - len(flat(held))
        assert row["input_ids"] == flat(held) + [999] * spare
        assert row["position_ids"] == flat(range(len(x)) for x in [*held, [0] * spare])
        assert (
            row["labels"] == flat([-100, *map(label_of.get, x[1:])] for x in held) + [-100] * spare
        )


@given(st.lists(st.integers(1, 10), max_size=30))
def test_best_fit_matches_a_search_of_every_row(sizes):
    rows = []
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        fitting = [row for row in rows if sum(sizes[x] for x in row) + sizes[item] <= 10]
        if not fitting:
            rows.append([item])
        else:
            max(fitting, key=lambda row: sum(sizes[x] for x in row)).append(item)
    documents = [{"input_ids": [item + 1] * size} for item, size in enumerate(sizes)]
    packed = [set(x["input_ids"].tolist()) for x in sp.from_iterable(documents).pack_documents(10)]
    assert [sorted(id_ - 1 for id_ in row - {0}) for row in packed] == sorted(map(sorted, rows))


def test_padded_batch_masks_padding_and_collates_the_other_fields():
    records = [
        {"input_ids": [5, 0, 7], "labels": [-100, 0, 7], "id": "a"},
        {"input_ids": [8, 9, 9], "labels": [8, -100, -100], "id": "b"},
    ]
    masks = [{"attention_mask": [1, 1, 1]}, {"attention_mask": [1, 0, 0]}]
    pipe = sp.from_iterable([x | mask for x, mask in zip(records, masks, strict=True)])
    assert [plain(batch) for batch in pipe.padded_batch(2, 1, multiple_of=4)] == [
        {
            "input_ids": [[5, 0, 7, 1], [8, 1, 1, 1]],
            "labels": [[-100, 0, 7, -100], [8, -100, -100, -100]],
            "attention_mask": [[1, 1, 1, 0], [1, 0, 0, 0]],
            "id": ["a", "b"],
        }
    ]


def test_padded_batch_makes_labels_on_request_and_leaves_class_labels_alone():
    (batch,) = token_pipe(input_ids=[[5, 6], [7]]).padded_batch(2, 6, labels=True)
    assert batch["labels"].tolist() == [[5, 6], [7, -100]]
    records = [{"input_ids": [5, 6], "labels": 1}, {"input_ids": [7], "labels": 0}]
    (batch,) = sp.from_iterable(records).padded_batch(2, 0)
    assert batch["labels"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "no field 'input_ids'"),
        ({"input_ids": [0.5]}, "row of integers"),
        ({"input_ids": [[1], [2]]}, "row of integers"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
    ],
)
def test_rows_that_are_not_tokens_are_named(record, message):
    with pytest.raises(sp.SchemaError, match=message):
        list(sp.from_iterable([record]).pack(4))


def test_a_missing_pad_id_is_not_guessed():
    with pytest.raises(sp.UsageError, match="eos_id"):
        sp.from_iterable([]).padded_batch(2, None)


def test_bucketing_cuts_padding_and_varies_by_epoch():
    documents = documents_of(np.random.default_rng(0).integers(1, 100, 403))
    pipe = token_pipe([50, 170], input_ids=documents).bucket(8, window=195).padded_batch(8, 0)
    epochs = []
    for epoch in (0, 1, 0):
        pipe.set_epoch(epoch)
        batches = [batch["input_ids"] for batch in pipe]
        assert sorted(flat(x[x > 0].tolist() for x in batches)) == flat(documents)
        assert sum(x.numel() for x in batches) < 1.06 * len(flat(documents))
        epochs.append([x.shape[1] for x in batches])
    assert epochs[0] == epochs[2] != epochs[1]
    assert epochs[0][:25] != sorted(epochs[0][:25])


def test_a_split_is_a_fixed_function_of_the_key():
    texts = [f"text {number % 1500}" for number in range(2000)]
    hashes = (xxhash.xxh3_128_intdigest(text.encode()) % 2**64 for text in texts)
    expected = ["val" if hashed < 0.2 * 2**64 else "train" for hashed in hashes]
    assert 330 < Counter(expected)["val"] < 470
    by_id = arrow_pipe({"id": texts, "text": ["same"] * 2000}, [7]).split_by("id", 0.2)
    for pipe in (sp.from_iterable(texts).split_by(val_fraction=0.2), by_id):
        assert [record["split"] for record in pipe] == expected


@pytest.mark.parametrize("fraction", [-0.1, 1.5, float("nan"), "0.1"])
def test_a_fraction_out_of_range_is_refused(fraction):
    with pytest.raises(sp.UsageError, match="val_fraction"):
        sp.from_iterable([]).split_by("id", fraction)


@pytest.mark.parametrize("verb", ["pack", "pack_documents"])
def test_packing_refuses_to_mix_splits(verb):
    pipe = arrow_pipe({"input_ids": [[1, 2], [3]], "split": ["train", "val"]})
    with pytest.raises(sp.UsageError, match="each split apart"):
        list(getattr(pipe, verb)(4))
    (row,) = getattr(pipe.filter(lambda record: record["split"] == "train"), verb)(2)
    assert row["input_ids"].tolist() == [1, 2]


PLAIN = {"input_ids": [1, 2, 3]}
MASKED = {"labels": [-100, -100, -100, 7], "attention_mask": [0, 1, 1, 1]}


@pytest.mark.parametrize("verb", ["pack", "pack_documents"])
@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("form", ["absent", "last", "none", "parquet"])
def test_a_mask_that_only_some_records_have_is_refused(tmp_path, verb, name, form):
    plain = PLAIN if form in ("absent", "last") else {**PLAIN, name: None}
    records = [plain, {"input_ids": [4, 5, 6, 7], name: MASKED[name]}]
    pipe = sp.from_iterable(records[::-1] if form == "last" else records)
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
        pipe = sp.read_parquet(tmp_path / "a.parquet")
    with pytest.raises(sp.SchemaError, match=f"has {name}, but .* has none"):
        list(getattr(pipe, verb)(7))


def test_text_with_the_advised_labels_mixes_with_chats():
    text = sp.from_iterable([PLAIN]).map(lambda row: {**row, "labels": row["input_ids"]})
    chats = sp.from_iterable([{"input_ids": [4, 5, 6, 7], "labels": MASKED["labels"]}])
    (row,) = sp.mix([text, chats]).pack_documents(7)
    assert sorted(x for x in row["labels"].tolist() if x != -100) == [2, 3, 7]
