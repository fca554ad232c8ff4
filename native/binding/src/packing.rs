//! Rows of whole documents, and the numbers of their tokens.

use numpy::{IntoPyArray, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use shardpipe_core::packing;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(best_fit, module)?)
}

/// The fields of a [`packing::Layout`], in order.
#[pyfunction]
fn best_fit<'py>(lengths: PyReadonlyArray1<'py, i64>, size: i64) -> PyResult<Bound<'py, PyTuple>> {
    let (py, lengths) = (lengths.py(), lengths.as_slice()?);
    let rows = py.detach(|| packing::layout(lengths, size));
    let fields = [
        rows.order,
        rows.shares,
        rows.parts,
        rows.sizes,
        rows.numbers,
    ];
    PyTuple::new(py, fields.map(|field| field.into_pyarray(py)))
}
