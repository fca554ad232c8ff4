//! Reading the leading rows of an `.npz` member in one step without the GIL.

use std::path::PathBuf;

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use shardpipe_core::npz;

/// A dtype, a shape and the bytes.
type Rows<'py> = (String, Vec<usize>, Bound<'py, PyArray1<u8>>);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(npz_leading_rows, module)?)
}

#[pyfunction]
fn npz_leading_rows<'py>(
    py: Python<'py>,
    path: PathBuf,
    member: &str,
    most: usize,
    most_bytes: usize,
) -> Option<Rows<'py>> {
    let rows = py.detach(|| npz::leading_rows(&path, member, most, most_bytes))?;
    Some((rows.dtype, rows.shape, rows.bytes.into_pyarray(py)))
}
