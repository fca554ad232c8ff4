import contextlib
import json
import os
import shutil
import unicodedata
import warnings
from operator import itemgetter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torchvision.datasets import ImageFolder

import shardpipe as sp
from shardpipe import limits
from shardpipe.cli.main import main
from support.pictures import write_files
from support.web_server import serving

pytestmark = pytest.mark.filterwarnings("error::shardpipe.ShardpipeWarning")

TREE = ["cat/1.jpg", "cat/deep/2.JPG", "dog/1.png", "dog/é 2.jpeg"]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


def column(records, name):
    return [record[name] for record in records]


def written(pipe, root):
    report = pipe.write(sp.JSONLSink(root.parent / "out"))
    return list(sp.open(root.parent / "out", scalars="python")), report


def test_class_folders_are_numbered_as_torchvision_does(root):
    expected = ImageFolder(write_files(root, [*TREE, "Zebra/1.jpg"])).samples
    write_files(root, {"README.md": "x", "cat/Thumbs.db": "x", "cat/._1.jpg": "x"})
    records = list(sp.read_media(root))
    found = [(str(root / x["file_name"]), x["label"]) for x in records]
    assert found == expected
    assert column(records, "class") == ["Zebra", "cat", "cat", "dog", "dog"]
    assert all(x["image"] == (root / x["file_name"]).read_bytes() for x in records)


def test_chosen_classes(root):
    write_files(root, TREE)
    records, report = written(sp.read_media(root, classes=["bird", "dog"]), root)
    assert (column(records, "label"), report.rejected) == ([1, 1], {"other_class": 2})
    assert next(iter(sp.read_media(root, classes=[]))).keys() == {"file_name", "image"}
    with pytest.raises(sp.NoInputError, match="in a folder of Dog"):
        sp.read_media(root, classes=["Dog"])


def test_a_file_in_no_class_folder_is_told(root):
    with pytest.warns(sp.ShardpipeWarning, match=r"no label.*cover\.jpg"):
        assert sp.read_media(write_files(root, [*TREE, "cover.jpg"])).count() == 5


def test_labels_are_numbered_over_all_splits(root):
    write_files(root, [*(f"train/{x}" for x in TREE), "val/dog/3.jpg", "test/4.jpg"])
    assert column(sp.read_media(root, split="val"), "label") == [1]
    assert "label" not in next(iter(sp.read_media(root, split="test")))
    with pytest.raises(sp.UsageError, match="splits test, train, val"):
        sp.read_media(root)
    with pytest.raises(sp.NoInputError, match="no split 'dev'"):
        sp.read_media(root, split="dev")
    write_files(root, ["train/emu/5.jpg", "val/emu/6.jpg"])
    assert column(sp.read_media(root / "train"), "label") == [0, 0, 1, 1, 2]
    with pytest.warns(sp.ShardpipeWarning, match="lacks classes that train has"):
        sp.read_media(root / "val")


def test_sidecars(root):
    write_files(root, ["a.jpg", "b.v2.jpg", "c.jpg", "d.jpg", "e.jpg"])
    texts = {"a.txt": "\ufeff007\r\nbond\r\n", "b.v2.jpg.TXT": "é".encode("utf-16"), "d.txt": ""}
    write_files(root, {**texts, "a.json": '{"tags": [1]}', "e.json": "{broken"})
    records, report = written(sp.read_media(root), root)
    assert column(records, "text") == ["007\nbond", "é", None, ""]
    assert column(records, "json") == [{"tags": [1]}, None, None, None]
    assert report.rejected == {"bad JSON": 1}
    assert report.notes["files with no text sidecar"] == 1


def test_a_sidecar_in_another_encoding(root):
    write_files(root, {"a.wav": "x", "a.txt": "café".encode("cp1252")})
    assert column(sp.read_media(root, encoding="cp1252"), "text") == ["café"]
    with pytest.raises(sp.BadRecordError, match=r"a\.txt: not valid text"):
        sp.read_media(root).write(sp.LMDBSink(root.parent / "out"), strict=True)


ROWS = [{"file_name": "x/b.jpg", "n": 7}, {"file_name": "x/a.jpg", "n": 8}]
TABLES = {
    "metadata.csv": lambda path: path.write_text(
        "\ufefffile_name;n\r\nx\\b.jpg;7\r\n\r\n./x/a.jpg;8"
    ),
    "Metadata.JSONL": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "metadata.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_metadata_table_adds_its_columns(name, root):
    TABLES[name](write_files(root, {"x/a.jpg": "A", "x/b.jpg": "B"}) / name)
    expected = [{**row, "image": row["file_name"][2].upper().encode()} for row in ROWS[::-1]]
    assert list(sp.read_media(root, types={"n": int})) == expected
    sp.convert(root, root.parent / "out", "lmdb")
    assert column(sp.open(root.parent / "out"), "image") == [b"A", b"B"]


def test_rows_and_files_that_do_not_match_are_counted(root):
    write_files(root, ["a.jpg", "b.jpg", unicodedata.normalize("NFD", "é.jpg"), "../out.jpg"])
    rows = [
        "file_name,text",
        "a.jpg,01",
        "a.jpg,02",
        "é.jpg,03",
        "gone.jpg,x",
        "../out.jpg,x",
        "x,y,z",
    ]
    records, report = written(
        sp.read_media(write_files(root, {"metadata.csv": "\n".join(rows)})), root
    )
    assert column(records, "text") == ["01", "02", "03"]
    assert (report.rejected["missing"], report.rejected["no_metadata"]) == (2, 1)
    assert sum(report.rejected.values()) == 4


def test_rows_of_one_file_draw_apart(root):
    write_files(root, {"a.jpg": "x", "metadata.csv": "file_name,n\na.jpg,1\na.jpg,2"})
    assert len(set(sp.read_media(root).map(lambda _, rng: rng.random(), seed=0))) == 2


@pytest.mark.parametrize("tables", [["metadata.csv"], ["train/metadata.csv", "val/metadata.csv"]])
def test_a_split_takes_its_own_rows(tables, root):
    rows = ["train/a.jpg,1\nval/a.jpg,2"] if len(tables) == 1 else ["a.jpg,1", "a.jpg,2"]
    write_files(root, ["train/a.jpg", "val/a.jpg"])
    write_files(root, {x: f"file_name,n\n{y}" for x, y in zip(tables, rows, strict=True)})
    records, report = written(sp.read_media(root, split="val"), root)
    assert (column(records, "n"), report.rejected) == (["2"], {})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metadata.csv": "name,n\na.jpg,1"}, "column 'file_name'"),
        ({"metadata.csv": "file_name,text\na.jpg,red, big"}, r"no row.*metadata\.csv, line 2"),
        ({"metadata.csv": 'file_name,text\na.jpg,"red'}, r"no row.*metadata\.csv, line 2"),
        ({"metadata.csv": "file_name,image\na.jpg,1"}, "a column 'image'"),
        ({"metadata.csv": "file_name\na.jpg", "metadata.jsonl": "{}"}, "has both"),
        ({"a.mp4": "x", "b.mp4": "x"}, r'2 video and 1 image files.*kind="video"'),
    ],
)
def test_an_ambiguous_folder_is_refused(files, message, root):
    with pytest.raises(sp.InputError, match=message):
        sp.read_media(write_files(root, {"a.jpg": "x", **files}))


def test_kinds_paths_and_other_files(root, monkeypatch):
    write_files(root, {"a.mp4": "long" * 1000, "a.jpg": "x", "b.mp4": "", "c.mp4": "x"})
    monkeypatch.setattr(limits, "DECODED_BYTES", 3999)
    assert written(sp.read_media(root, kind="video"), root)[1].rejected == {
        "corrupt": 1,
        "too_large": 1,
    }
    assert next(iter(sp.read_media(root, kind="video", load=False)))["video"] == str(root / "a.mp4")
    with pytest.raises(sp.NoInputError, match="no audio file"):
        sp.read_media(root, kind="audio")
    with pytest.raises(sp.UsageError, match="needs one folder"):
        sp.read_media(root / "*.jpg")
    with pytest.warns(sp.ShardpipeWarning, match=r"d\.heic"):
        sp.read_media(write_files(root, {"d.heic": "x"}), kind="image")


def test_a_folder_on_a_web_server(root):
    write_files(write_files(root, TREE), {"dog/é 2.txt": "a dog"})
    with serving(root.parent) as server:
        assert list(sp.read_media(f"{server.url}/photos")) == list(sp.read_media(root))


def test_a_small_window_mixes_the_classes(root):
    write_files(root, {f"{n // 50}/{n}.jpg": "x" for n in range(100)})
    assert 4 <= sum(column(sp.read_media(root).shuffle(4), "label")[:20]) <= 16


def test_a_moved_folder_resumes_and_a_changed_caption_does_not(root):
    def loader(folder):
        return sp.Loader(sp.read_media(folder).shuffle(2).decode_image(size=8, crop="random"))

    write_files(write_files(root, TREE), {"cat/1.txt": "a cat"})
    whole, first = column(loader(root), "image"), loader(root)
    next(iter(first))
    resumed = loader(moved := shutil.copytree(root, root.parent / "moved"))
    resumed.load_state_dict(state := first.state_dict())
    assert torch.equal(torch.stack(column(resumed, "image")), torch.stack(whole[1:]))
    with pytest.raises(sp.StateError, match=r"1\.txt"):
        loader(write_files(moved, {"cat/1.txt": "a tiger"})).load_state_dict(state)


def test_an_append_adds_new_files_and_keeps_labels_right(root):
    def append(folder=root, **options):
        return sp.read_media(folder, **options).write(sp.LMDBSink(out, append=True)).written

    out = root.parent / "out"
    assert append(write_files(root, TREE)) == 4
    assert append(write_files(root, {"cat/3.jpg": "new"})) == 1
    with pytest.raises(sp.UsageError, match=r"(?s)was 'cat'.*classes=\['cat', 'dog', 'ant'\]"):
        append(write_files(root, {"ant/1.jpg": "ant"}))
    with pytest.warns(sp.ShardpipeWarning, match="number_classes"):
        assert append(classes=["cat", "dog", "ant"]) == 1
    assert column(sp.open(out, scalars="python"), "label") == [0, 0, 1, 1, 0, 2]
    with pytest.raises(sp.UsageError, match="label 0 was 'cat', and is now 'dog'"):
        append(write_files(root.parent / "more", {"dog/7.jpg": "7", "emu/8.jpg": "8"}))


@pytest.mark.parametrize("days", [["abc", "bc"], ["abc", "ab", "abd"], ["ab", "ba"]])
def test_an_append_never_gives_a_label_to_two_classes(days, root):
    def append(day, **options):
        files = {f"{name}/{day}.jpg": f"{name}{day}" for name in days[day]}
        pipe = sp.read_media(write_files(root / str(day), files), classes=list(days[day]))
        return pipe.write(sp.LMDBSink(root / "out", append=True), **options)

    for day in range(last := len(days) - 1):
        with pytest.warns(match="number_classes") if day else contextlib.nullcontext():
            append(day)
    with pytest.raises(sp.UsageError, match="one label to two classes"):
        append(last)
    assert len(sp.open(root / "out")) == len("".join(days[:-1]))
    assert "label" in append(last, allow_changes=True).changes[0]


def test_a_split_that_lacks_a_class_can_be_appended_to(root):
    write_files(root, ["train/cat/1.jpg", "train/dog/1.jpg"])
    for name in ("val/dog/2.jpg", "val/dog/3.jpg"):
        pipe = sp.read_media(write_files(root, {name: name}), split="val")
        pipe.write(sp.LMDBSink(root.parent / "out", append=True))
    assert column(sp.open(root.parent / "out"), "label") == [1, 1]


@pytest.mark.parametrize("to", ["lmdb", "parquet", "webdataset", "jsonl", "memmap", "zarr"])
def test_convert_takes_a_media_folder(to, root):
    write_files(write_files(root, TREE), {"cat/1.txt": "a cat", "dog/1.txt": "a dog", "x.txt": ""})
    with pytest.warns(sp.ShardpipeWarning, match=r"x\.txt"):
        sp.convert(root, out := root.parent / "out", to)
        expected = list(sp.read_media(root))
    assert list(sp.open(out, scalars="python")) == expected


def test_the_command_picks_a_kind_a_split_and_fields(root, capsys):
    write_files(root, {"train/a/1.wav": "1", "val/b/2.wav": "2", "train/b/3.wav": "3"})
    command = ["convert", str(root), str(out := root.parent / "out"), "--to", "lmdb"]
    assert main(command) and "splits train, val" in capsys.readouterr().err
    write_files(root, {"val/b/2.png": "x"})
    assert main([*command, "--split", "val"]) and "--media audio" in capsys.readouterr().err
    assert not main([*command, "--split", "val", "--media", "audio", "--fields", "audio,label"])
    assert list(sp.open(out, scalars="python")) == [{"audio": b"2", "label": 1}]


@pytest.mark.parametrize("name", ["train.json", "data.jsonl", "metadata.jsonl"])
def test_convert_still_reads_data_that_has_pictures_beside_it(name, root):
    write_files(write_files(root, TREE), {name: '{"image": "cat/1.jpg"}'})
    with (
        pytest.warns(sp.ShardpipeWarning, match="skipped as"),
        pytest.warns(sp.ShardpipeWarning, match="4 media files.*--media image"),
    ):
        sp.convert(root, root.parent / "out", "lmdb")
    assert list(sp.open(root.parent / "out")) == [{"image": "cat/1.jpg"}]


def test_worker_processes_get_the_same_records(root):
    pipe = sp.read_media(write_files(root, TREE)).decode_image(size=8, crop="random")
    pipe.write(sp.MemmapSink(root.parent / "out"), engine="processes", workers=1)
    stored = column(sp.open(root.parent / "out"), "image")
    assert torch.equal(torch.stack(stored), torch.stack(column(pipe, "image")))


@pytest.mark.parametrize("tops", [["seg_train", "seg_test"], ["train", "val2017", "extra"]])
def test_splits_that_would_be_classes_are_told(tops, root):
    write_files(root, [f"{top}/{name}" for top in tops for name in TREE])
    with pytest.warns(sp.ShardpipeWarning, match="look like splits"):
        sp.read_media(root)
    for to in ("lmdb", "memmap"):
        sp.convert(root, root.parent / to, to, split=tops[0])
        assert column(sp.open(root.parent / to), "class") == ["cat", "cat", "dog", "dog"]


def test_classes_that_are_meant_draw_no_warning(root):
    write_files(root, ["bus/1.jpg", "train/1.jpg", "freight_train/1.jpg"])
    assert sp.read_media(root).count() == 3
    assert sp.convert(root, root.parent / "out", "memmap", split="train").written == 3


def test_a_class_in_two_spellings_is_told(root):
    write_files(root, ["train/cat/1.jpg", "train/dog/1.jpg", "val/Cat/1.jpg", "val/dog/1.jpg"])
    for options in ({"split": "train"}, {"split": "val", "classes": ["cat", "dog"]}):
        with pytest.warns(sp.ShardpipeWarning, match="'Cat' and 'cat'"):
            sp.read_media(root, **options)


def test_the_thumbnails_of_a_nas_are_no_records(root):
    write_files(root, [*TREE, "cat/@eaDir/1.jpg/SYNOPHOTO_THUMB_M.jpg"])
    assert column(sp.read_media(root), "file_name") == TREE


def test_errors_on_the_way_name_the_call_for_media(root):
    with pytest.raises(sp.InputError, match=r"sp\.read_media"):
        sp.open(write_files(root, TREE))
    sounds = sp.read_media(root).map(lambda x: {"audio": torch.ones(len(x["file_name"]))})
    with pytest.raises(sp.StageError, match="batch_by_budget"):
        list(sounds.batch(4))
    with pytest.raises(sp.SchemaError, match=r"ragged=\['audio'\]"):
        sounds.write(sp.LMDBSink(root.parent / "out"))
    assert sounds.write(sp.LMDBSink(root.parent / "ragged", ragged=["audio"])).written == 4


def many_files(root, count=150):
    """Every seventh is empty, and so a reject."""
    files = {f"{n % 3}/{n:03}.jpg": "x" * (n % 7) for n in range(count)}
    write_files(root, files)
    return sorted(name for name, content in files.items() if content)


def twice(record):
    return [record["file_name"]] * 2


def block_sizes(pipe):
    sizes = []

    class Sizes(sp.RecordStage):
        def apply(self, block, context):
            sizes.append(len(block))
            yield block

    assert len(list(sp.Loader(pipe.through(Sizes()), workers=0))) == sum(sizes)
    return sizes


def test_small_files_share_a_block_and_large_ones_do_not(root):
    write_files(root, {f"{n:03}.jpg": "x" for n in range(100)})
    assert max(block_sizes(sp.read_media(root))) > 8
    for path in root.iterdir():
        os.truncate(path, 3 * 2**20)
    assert block_sizes(sp.read_media(root, load=False)) == [1] * 100


@pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")
@pytest.mark.parametrize("shape", ["plain", "shuffled", "expanded", "lanes"])
def test_files_that_share_blocks_resume_from_any_step(shape, root):
    names = many_files(root)
    files = sp.read_media(root)
    pipe = {
        "plain": files.map(itemgetter("file_name")),
        "shuffled": files.shuffle(9).map(itemgetter("file_name")),
        "expanded": files.flat_map(twice),
        "lanes": files.map(itemgetter("file_name")).shard(lanes=4),
    }[shape]
    loader, records, states = sp.Loader(pipe, workers=2), [], []
    for record in loader:
        records.append(record)
        states.append(loader.state_dict())
    assert sorted(records) == sorted(names * (1 + (shape == "expanded")))
    assert loader.report.rejected == {"corrupt": 150 - len(names)}
    for step in range(0, len(states), 5):
        loader = sp.Loader(pipe, workers=0)
        loader.load_state_dict(states[step])
        assert list(loader) == records[step + 1 :]


@pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")
def test_a_file_is_added_only_past_the_blocks_that_a_position_has_touched(root):
    def loader():
        names = sp.read_media(root, classes=[]).map(itemgetter("file_name"))
        return sp.Loader(names.batch(20), workers=0)

    names, first = many_files(root), loader()
    states = [first.state_dict() for _ in first]
    outcomes = set()
    for added in ("0/0605.jpg", "1/0605.jpg", "2/0005.jpg", "2/1000.jpg", "2/999.jpg"):
        write_files(root, {added: "x"})
        for step, state in enumerate(states, 1):
            resumed = loader()
            try:
                resumed.load_state_dict(state, allow_changes=True)
            except sp.StateError as error:
                assert f"{added} is not after the position" in str(error)
                outcomes.add("refused")
            else:
                rest = [name for batch in resumed for name in batch]
                assert rest == sorted([*names[20 * step :], added])
                outcomes.add("resumed")
        (root / added).unlink()
    assert outcomes == {"refused", "resumed"}


def test_a_caption_on_only_the_first_file_is_stored(root):
    write_files(write_files(root, TREE), {"cat/1.txt": "a cat"})
    sp.read_media(root).write(sp.LMDBSink(root.parent / "out"))
    assert column(sp.open(root.parent / "out"), "text") == ["a cat", None, None, None]


def test_the_command_appends_a_new_class_last(root):
    command = ["convert", str(write_files(root, TREE)), str(root.parent / "out"), "--to", "jsonl"]
    main(command)
    write_files(root, ["bird/1.jpg"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the rows in .* stay as other stages made them")
        main([*command, "--append", "--classes", "cat,dog,bird"])
    assert column(sp.open(root.parent / "out", scalars="python"), "label") == [0, 0, 1, 1, 2]
