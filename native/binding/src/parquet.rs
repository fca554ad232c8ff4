//! Parquet columns of text.

use numpy::IntoPyArray;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use shardpipe_core::parquet::{Column, Texts};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<ParquetTexts>()
}

#[pyclass(module = "shardpipe._native", frozen)]
struct ParquetTexts(Texts);

#[pymethods]
impl ParquetTexts {
    #[staticmethod]
    fn decode(
        py: Python<'_>,
        chunk: &[u8],
        rows: usize,
        is_nullable: bool,
        most_bytes: usize,
    ) -> Option<Self> {
        let column = Column {
            rows,
            is_nullable,
            most_bytes,
        };
        py.detach(|| Texts::decode(chunk, &column)).map(Self)
    }

    fn strings<'py>(
        &self,
        py: Python<'py>,
        first: usize,
        count: usize,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let rows = py.detach(|| self.0.strings(first, count));
        let (offsets, bytes) = (rows.offsets.into_pyarray(py), rows.bytes.into_pyarray(py));
        (rows.is_valid.into_pyarray(py), offsets, bytes).into_pyobject(py)
    }
}
