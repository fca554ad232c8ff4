"""Token rows give the same values, whether or not they have been copied yet."""

import gc
import pickle
import weakref

import numpy as np
import pytest

from shardpipe import _native
from shardpipe.data.columns import Pieced, Ragged, offsets_of
from shardpipe.data.pieced import COUNTED, PiecedArray

DTYPES = ["uint16", "int16", "uint32", "int32", "int64", "uint8", ">u2"]


def ragged(rng, dtype, width):
    lengths = rng.integers(0, 5, rng.integers(6)) if width is None else [width] * rng.integers(6)
    offsets = offsets_of(lengths)
    if rng.integers(3):
        return Ragged(rng.integers(0, 200, offsets[-1]).astype(dtype), offsets)
    array, _ = pieced(rng, np.dtype(dtype).newbyteorder("="), offsets[-1])
    return Pieced(array, offsets)


def pieced(rng, dtype, size):
    """An array of random pieces, and the values that it stands for."""
    sizes = np.diff([0, *sorted(rng.integers(0, size + 1, rng.integers(5))), size])
    arrays = [rng.integers(0, 99, size + 9).astype(rng.choice(DTYPES)) for _ in range(2)]
    which, firsts = rng.integers(COUNTED, 2, len(sizes)), rng.integers(0, 10, len(sizes))
    step, head, values = int(rng.integers(2)), [None, 101][rng.integers(2)], []
    for array, first, count in zip(which, firsts, sizes, strict=True):
        counted = first + step * np.arange(count)
        piece = (counted if array == COUNTED else arrays[array][first:][:count]).tolist()
        values += [head, *piece[1:]] if head and piece else piece
    return PiecedArray(dtype, arrays, which, firsts, sizes, step=step, head=head), values


def lists(rows):
    return [row.tolist() for row in rows.tolist()]


@pytest.mark.parametrize("width", [None, 0, 3])
def test_any_run_of_joins_slices_and_takes_agrees_with_lists(width):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        dtypes = rng.choice(DTYPES, rng.choice([1, 1, 2]))
        rows = ragged(rng, dtypes[0], width)
        model = lists(rows)
        for move in rng.integers(0, 6, 12):
            if move < 2:
                more = [ragged(rng, rng.choice(dtypes), width) for _ in range(rng.choice([1, 9]))]
                rows = Ragged.concat([rows, *more])
                model += [row for part in more for row in lists(part)]
            elif move == 2:
                start, stop = sorted(rng.integers(0, len(model) + 1, 2))
                rows, model = rows.slice(start, stop), model[start:stop]
            elif move == 3:
                order = rng.permutation(len(model))[: rng.choice([2, len(model)])]
                rows, model = rows.take(order), [model[at] for at in order]
            elif move == 4:
                assert lists(pickle.loads(pickle.dumps(rows))) == model, seed
            elif model and width is not None:
                assert rows.table_maker()(1, len(model)).tolist() == model[1:], seed
        assert lists(rows) == model, seed


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_pieces_give_their_values_as_an_array_and_as_a_table(dtype):
    for seed in range(200):
        array, values = pieced(np.random.default_rng(seed), np.dtype(dtype), 90)
        table = Pieced(array, np.arange(0, 91, 30)).table_maker()(1, 3)
        assert table.tolist() == [values[30:60], values[60:]], seed
        assert np.asarray(array).dtype == dtype and np.asarray(array).tolist() == values, seed


def test_a_table_maker_keeps_the_arrays_of_its_pieces():
    ids, zero = np.arange(4), np.zeros(1, np.int64)
    rows = Pieced(PiecedArray(ids.dtype, [ids], zero, zero, zero + 4), np.array([0, 4]))
    alive, make = weakref.ref(ids), rows.table_maker()
    del ids, rows
    assert alive() is not None and make(0, 1).tolist() == [[0, 1, 2, 3]]
    del make
    assert alive() is None


@pytest.mark.parametrize(
    ("which", "first", "size"), [(1, 0, 1), (0, 3, 2), (0, -1, 1), (-1, 0, -1)]
)
def test_a_piece_outside_its_array_is_refused(which, first, size):
    with pytest.raises(IndexError):
        PiecedArray(np.dtype("i8"), [np.arange(4)], *np.array([[which], [first], [size]]))


def test_a_few_rows_do_not_keep_the_others_in_memory():
    parts = [Ragged(np.arange(100), np.arange(101)) for _ in range(2)]
    alive, few = weakref.ref(parts[0].values), Ragged.concat(parts).take(np.array([3, 150]))
    del parts
    gc.collect()
    assert alive() is None and lists(few) == [[3], [50]]


@pytest.mark.parametrize(("which", "start", "last"), [(1, 0, 1), (0, 3, 1), (0, -1, 1), (0, 0, 2)])
def test_a_row_outside_its_array_is_refused(which, start, last):
    with pytest.raises(IndexError):
        _native.TableMaker([np.arange(4)], np.array([which]), np.array([start]), 2)(0, last)
