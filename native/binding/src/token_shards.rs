//! Mapping, compressing and reading token shards.

use std::fs::File;
use std::path::PathBuf;

use memmap2::Mmap;
use numpy::ndarray::ArrayView1;
use numpy::{IntoPyArray, PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use shardpipe_core::frames;
use shardpipe_core::gather::{self, Error, Runs, Shard, Span};

use crate::output::{Output, input};

type Bytes<'py> = PyReadonlyArray1<'py, u8>;
type Numbers<'py> = PyReadonlyArray1<'py, i64>;
type Array<'py, T> = Bound<'py, PyArray1<T>>;
/// For each span: its shard's position in a list, its first token, and the one after its last.
type Spans<'py> = (Numbers<'py>, Numbers<'py>, Numbers<'py>);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(map_file, module)?)?;
    module.add_function(wrap_pyfunction!(compress_frames, module)?)?;
    module.add_function(wrap_pyfunction!(gather_offsets, module)?)?;
    module.add_function(wrap_pyfunction!(gather_ids, module)?)?;
    module.add_function(wrap_pyfunction!(gather_run_zeros, module)?)?;
    module.add_function(wrap_pyfunction!(gather_runs, module)?)
}

#[pyclass(frozen, module = "shardpipe._native")]
struct Mapping(Mmap);

/// Unlike Python's `mmap`, this keeps no file descriptor.
#[pyfunction]
fn map_file(py: Python<'_>, path: PathBuf) -> PyResult<Array<'_, u8>> {
    // SAFETY: a map is unsound if its file changes, and finished shards are only ever replaced
    // by renaming.
    let mapping = py.detach(|| unsafe { Mmap::map(&File::open(path)?) })?;
    let owner = Bound::new(py, Mapping(mapping))?;
    let view = ArrayView1::from(&owner.get().0[..]);
    // SAFETY: the array keeps its owner alive, and the mapping never moves.
    let array = unsafe { PyArray1::borrow_from_array(&view, owner.clone().into_any()) };
    array.readwrite().make_nonwriteable();
    Ok(array)
}

#[pyfunction]
fn compress_frames<'py>(
    py: Python<'py>,
    data: Bytes<'py>,
    frame_bytes: usize,
    id_bytes: usize,
    level: i32,
    threads: usize,
) -> PyResult<(Array<'py, u8>, Array<'py, i64>)> {
    let data = data.as_slice()?;
    let settings = frames::Settings {
        frame_bytes,
        id_bytes,
        level,
    };
    let frames = py.detach(|| frames::compress(data, settings, threads))?;
    Ok((frames.bytes.into_pyarray(py), frames.sizes.into_pyarray(py)))
}

#[pyfunction]
fn gather_offsets<'py>(
    py: Python<'py>,
    tables: Vec<Numbers<'py>>,
    shards: Numbers<'py>,
    rows: Numbers<'py>,
) -> PyResult<(Array<'py, i64>, Array<'py, i64>)> {
    let edges: Option<(Vec<_>, Vec<_>)> = (shards.as_slice()?.iter().zip(rows.as_slice()?))
        .map(|(&shard, &row)| {
            let table = tables.get(shard as usize)?.as_slice().ok()?;
            let [start, stop] = *table.get(row as usize..)?.first_chunk()?;
            Some((start, stop))
        })
        .collect();
    let (starts, stops) = edges.ok_or_else(|| to_python(Error::Bounds))?;
    Ok((starts.into_pyarray(py), stops.into_pyarray(py)))
}

#[pyfunction]
fn gather_ids<'py>(
    py: Python<'py>,
    shards: Vec<(Bytes<'py>, usize, usize, Numbers<'py>)>,
    spans: Spans<'py>,
    id_bytes: usize,
    mut output: Output<'py, u8>,
) -> PyResult<usize> {
    let shards = (shards.iter())
        .map(|(file, tokens, frame_tokens, frame_offsets)| {
            Ok(Shard {
                file: input(file)?,
                tokens: *tokens,
                frame_tokens: *frame_tokens,
                frame_offsets: input(frame_offsets)?,
            })
        })
        .collect::<PyResult<Vec<_>>>()?;
    let (spans, output) = (to_spans(&spans)?, output.items());
    py.detach(|| gather::ids(&shards, &spans, id_bytes, output))
        .map_err(to_python)
}

#[pyfunction]
fn gather_runs<'py>(
    py: Python<'py>,
    shards: Vec<(Numbers<'py>, Numbers<'py>)>,
    spans: Spans<'py>,
    step: i64,
    mut output: Output<'py, i64>,
) -> PyResult<()> {
    let (shards, spans, output) = (to_runs(&shards)?, to_spans(&spans)?, output.items());
    py.detach(|| gather::run_values(&shards, &spans, step, output))
        .map_err(to_python)
}

#[pyfunction]
fn gather_run_zeros<'py>(
    py: Python<'py>,
    shards: Vec<(Numbers<'py>, Numbers<'py>)>,
    spans: Spans<'py>,
) -> PyResult<Array<'py, i64>> {
    let (shards, spans) = (to_runs(&shards)?, to_spans(&spans)?);
    let zeros = py.detach(|| gather::run_zeros(&shards, &spans));
    Ok(zeros.map_err(to_python)?.into_pyarray(py))
}

fn to_runs<'a>(shards: &'a [(Numbers, Numbers)]) -> PyResult<Vec<Runs<'a>>> {
    let runs = shards.iter().map(|(starts, values)| {
        let (starts, values) = (input(starts)?, input(values)?);
        Ok(Runs { starts, values })
    });
    runs.collect()
}

fn to_spans((shards, starts, stops): &Spans) -> PyResult<Vec<Span>> {
    let edges = input(starts)?.iter().zip(input(stops)?);
    let spans = (input(shards)?.iter().zip(edges)).map(|(&shard, (&start, &stop))| Span {
        shard: shard as usize,
        tokens: start as usize..stop as usize,
    });
    Ok(spans.collect())
}

fn to_python(error: Error) -> PyErr {
    match error {
        Error::Bounds => PyIndexError::new_err("a span lies outside its shard"),
        Error::Frame {
            shard,
            frame,
            cause,
        } => PyValueError::new_err((shard, frame, cause)),
    }
}
