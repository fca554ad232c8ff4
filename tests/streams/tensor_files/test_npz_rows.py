import errno
import io
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import shardpipe as sp
from shardpipe.streams.tensor_files import npz

SAVERS = [np.savez, np.savez_compressed]


def npy_bytes(array, version=None):
    np.lib.format.write_array(buffer := io.BytesIO(), array, version=version)
    return buffer.getvalue()


def write_zip(path, content, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("a.npy", content)
    return path


def with_header(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + data


@given(
    array=hnp.arrays(
        hnp.scalar_dtypes().filter(lambda dtype: dtype.kind in "biufc"),
        hnp.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=6),
    ),
    order=st.sampled_from("CF"),
    save=st.sampled_from(SAVERS),
    rows=st.none() | st.integers(0, 7),
    check_crc=st.booleans(),
)
def test_equals_numpy(tmp_path, array, order, save, rows, check_crc):
    save(tmp_path / "x.npz", before=np.arange(3), a=np.asarray(array, order=order), after=array)
    found = sp.load_npz_rows(tmp_path / "x.npz", "a", rows, check_crc=check_crc)
    np.testing.assert_array_equal(found, array[:rows])
    assert found.dtype == array.dtype.newbyteorder("=")
    assert found.shape == array[:rows].shape and found.flags.c_contiguous and found.flags.writeable


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("chunk", [7, 100, 500])
def test_arrays_larger_than_a_chunk(tmp_path, monkeypatch, save, order, chunk):
    monkeypatch.setattr(npz, "_CHUNK_BYTES", chunk)
    array = np.arange(30 * 7 * 2, dtype=">i4").reshape(30, 7, 2)
    save(tmp_path / "x.npz", a=np.asarray(array, order=order))
    np.testing.assert_array_equal(sp.load_npz_rows(tmp_path / "x.npz", "a", 11), array[:11])


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_header_version_in_a_zip64_directory(tmp_path, monkeypatch, version):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        path = write_zip(tmp_path / "x.npz", npy_bytes(np.arange(9), version))
    assert b"PK\x06\x06" in path.read_bytes()
    assert sp.load_npz_rows(path, "a", 4).tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*created on Python 2")
def test_python_2_header_and_single_number(tmp_path):
    header = b"{'shape': (2L, 1L), 'fortran_order': False, 'descr': '|u1'}\n"
    path = write_zip(tmp_path / "x.npz", with_header(header, b"\x05\x06"))
    assert sp.load_npz_rows(path, "a").tolist() == [[5], [6]]
    assert sp.load_npz_rows(write_zip(path, npy_bytes(np.array(2.5))), "a", 3).tolist() == 2.5


@pytest.mark.parametrize("save", SAVERS)
def test_damage_past_the_rows_is_seen_only_by_the_crc(tmp_path, save):
    array = np.random.default_rng(0).integers(0, 256, (400, 1000), np.uint8)
    save(path := tmp_path / "x.npz", a=array)
    data = bytearray(path.read_bytes())
    data[-2000] ^= 1
    path.write_bytes(data)
    np.testing.assert_array_equal(sp.load_npz_rows(path, "a", 5), array[:5])
    with pytest.raises(sp.InputError, match="CRC"):
        sp.load_npz_rows(path, "a", 5, check_crc=True)


def test_refusals_name_the_file_and_the_cause(tmp_path):
    path = tmp_path / "x.npz"
    np.savez(path, a=np.array([{"pickled": 1}]), b=np.zeros(2, "i4,f4"))
    for member, cause in [("a", "no array of numbers"), ("b", "numbers"), ("c", r"\['a', 'b'\]")]:
        with pytest.raises(sp.InputError, match=rf"x\.npz.*{cause}"):
            sp.load_npz_rows(path, member)
    with pytest.raises(sp.InputError, match="compressed in a way"):
        sp.load_npz_rows(write_zip(path, npy_bytes(np.arange(3)), zipfile.ZIP_BZIP2), "a")
    huge = with_header(b"{'descr': '<f8', 'fortran_order': False, 'shape': (9, 99999999999)}")
    with pytest.raises(sp.InputError, match="are no float64 array"):
        sp.load_npz_rows(write_zip(path, huge), "a")
    with pytest.raises(FileNotFoundError):
        sp.load_npz_rows(tmp_path / "absent.npz", "a")


def test_a_failing_disk_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    class FailingFile(io.FileIO):
        def read(self, *_):
            raise OSError(errno.EIO, "Input/output error")

    np.savez(path := tmp_path / "x.npz", a=np.arange(3))
    monkeypatch.setattr(npz, "_read_usual", lambda *_: None)  # as it gives when a read fails
    monkeypatch.setattr(npz, "_open", FailingFile)
    with pytest.raises(OSError, match="Input/output"):
        sp.load_npz_rows(path, "a")


def test_a_directory_of_many_pages(tmp_path):
    np.savez(path := tmp_path / "x.npz", **{f"a{n}": np.arange(n) for n in range(300)})
    for n in (0, 150, 299):
        assert sp.load_npz_rows(path, f"a{n}", 200).tolist() == list(range(n))[:200]


def test_decoded_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("shardpipe.limits.DECODED_BYTES", 1000)
    np.savez_compressed(path := tmp_path / "x.npz", a=np.zeros((100, 100), np.uint8))
    assert sp.load_npz_rows(path, "a", 10).shape == (10, 100)
    with pytest.raises(sp.InputError, match="past the limit"):
        sp.load_npz_rows(path, "a", 11)


def mutations(data, rng, count):
    yield from (data[:size] for size in range(0, len(data), 9))
    for _ in range(count):
        damaged = bytearray(data)
        for at in rng.integers(len(data), size=rng.integers(1, 4)):
            patch = [rng.bytes(1), b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"9", b"\0"]
            new = patch[rng.integers(len(patch))]
            damaged[at : at + len(new)] = new
        yield bytes(damaged)


def test_the_native_path_reads_only_what_the_general_one_reads_alike(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "x.npz", b=np.ones(2), a=np.arange(24, dtype="f4").reshape(6, 4))
    read_usual, accepted = npz._read_usual, 0
    assert read_usual(path, "a", 3).shape == (3, 4)
    monkeypatch.setattr(npz, "_read_usual", lambda *_: None)
    for number, data in enumerate(mutations(path.read_bytes(), np.random.default_rng(1), 1500)):
        (path := tmp_path / f"{number}.npz").write_bytes(data)
        if (found := read_usual(path, "a", 3)) is not None:
            np.testing.assert_array_equal(found, sp.load_npz_rows(path, "a", 3), strict=True)
            accepted += 1
    assert accepted > 100


def test_the_native_path_inflates_damaged_rows_only_as_zlib_does(tmp_path):
    """`zipfile` inflates past the rows, and so may see damage that does not touch them."""
    array = np.arange(24, dtype="f4").reshape(6, 4)
    np.savez_compressed(path := tmp_path / "x.npz", a=array)
    np.testing.assert_array_equal(npz._read_usual(path, "a", 3), array[:3], strict=True)
    accepted, wanted = 0, len(npy_bytes(array[:3]))
    for number, data in enumerate(mutations(path.read_bytes(), np.random.default_rng(1), 1500)):
        (path := tmp_path / f"{number}.npz").write_bytes(data)
        if (found := npz._read_usual(path, "a", 3)) is not None:
            start = 30 + sum(struct.unpack_from("<HH", data, 26))
            inflated = zlib.decompressobj(-15).decompress(data[start:], wanted)
            assert inflated[-found.nbytes :] == found.tobytes()
            accepted += 1
    assert accepted > 100


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("order", "CF")
def test_fuzzed_files_give_errors_only(tmp_path, save, order):
    array = np.asarray(np.arange(24, dtype=np.int16).reshape(6, 4), order=order)
    save(path := tmp_path / "x.npz", a=array)
    refused = 0
    tracemalloc.start()
    try:
        for number, data in enumerate(mutations(path.read_bytes(), np.random.default_rng(0), 500)):
            (path := tmp_path / f"{number}.npz").write_bytes(data)
            for check_crc in (False, True):
                try:
                    found = sp.load_npz_rows(path, "a", 3, check_crc=check_crc)
                except sp.InputError:
                    refused += 1
                else:
                    assert not check_crc or np.array_equal(found, array[:3])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused > 400 and peak < 8 * 2**20
