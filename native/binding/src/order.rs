//! Dedup keys and permutations.

use std::path::PathBuf;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use shardpipe_core::keys;
use shardpipe_core::permutation::Permutation;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<KeySet>()?;
    module.add_function(wrap_pyfunction!(digest_spans, module)?)?;
    module.add_function(wrap_pyfunction!(permute, module)?)
}

#[pyclass(module = "shardpipe._native")]
struct KeySet {
    keys: Box<dyn keys::KeySet>,
    row_words: usize,
}

#[pymethods]
impl KeySet {
    #[new]
    fn new(
        key_words: usize,
        row_words: usize,
        is_numbered: bool,
        memory: usize,
        folder: PathBuf,
    ) -> PyResult<Self> {
        if !matches!(key_words, 1 | 2) || row_words == 0 || !row_words.is_multiple_of(key_words) {
            return Err(PyValueError::new_err(
                "a row must hold keys of 1 or 2 words",
            ));
        }
        let keys = keys::key_set(key_words == 2, is_numbered, memory, folder);
        Ok(Self { keys, row_words })
    }

    /// For each record its match, and whether it brings a new key.
    fn add<'py>(
        &mut self,
        py: Python<'py>,
        keys: PyReadonlyArray1<'py, u64>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let keys = keys.as_slice()?;
        let added = py.detach(|| self.keys.add(keys, self.row_words))?;
        let matches = added.matches.into_pyarray(py);
        (matches, added.brings_key.into_pyarray(py)).into_pyobject(py)
    }

    fn bytes(&self) -> (usize, u64) {
        self.keys.bytes()
    }
}

#[pyfunction]
fn digest_spans<'py>(
    py: Python<'py>,
    data: PyReadonlyArray1<'py, u8>,
    offsets: PyReadonlyArray1<'py, i64>,
) -> PyResult<Bound<'py, PyArray1<u64>>> {
    let (data, offsets) = (data.as_slice()?, offsets.as_slice()?);
    let digests: Option<Vec<_>> = py.detach(|| {
        let spans = offsets.windows(2).map(|at| at[0] as usize..at[1] as usize);
        spans
            .map(|span| Some(keys::digest(data.get(span)?)))
            .collect()
    });
    let digests = digests.ok_or_else(|| PyValueError::new_err("offsets outside the data"))?;
    Ok(digests.into_flattened().into_pyarray(py))
}

#[pyfunction]
fn permute<'py>(
    py: Python<'py>,
    positions: PyReadonlyArray1<'py, i64>,
    size: u64,
    seed: u64,
) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let order = Permutation::new(size, seed);
    let values = order.at(positions.as_slice()?.iter().map(|&at| at as u64).collect());
    let values = values.ok_or_else(|| PyIndexError::new_err("position out of range"))?;
    Ok(Vec::from_iter(values.into_iter().map(|value| value as i64)).into_pyarray(py))
}
