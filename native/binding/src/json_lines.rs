//! JSON Lines as columns.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardpipe_core::json_lines::{self, Column, Values};

type Field<'py> = (Bound<'py, PyBytes>, Bound<'py, PyAny>);
type Table<'py> = (Vec<Field<'py>>, Bound<'py, PyArray1<i64>>);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(json_columns, module)?)?;
    module.add_function(wrap_pyfunction!(json_is_too_deep, module)?)
}

#[pyfunction]
fn json_columns<'py>(
    py: Python<'py>,
    data: PyReadonlyArray1<'py, u8>,
    max_depth: usize,
) -> PyResult<Option<Table<'py>>> {
    let data = data.as_slice()?;
    let Some(table) = py.detach(|| json_lines::to_columns(data, max_depth)) else {
        return Ok(None);
    };
    let fields = table.columns.into_iter().map(|it| to_field(py, it));
    let fields = fields.collect::<PyResult<_>>()?;
    Ok(Some((fields, table.lines.into_pyarray(py))))
}

fn to_field<'py>(py: Python<'py>, column: Column) -> PyResult<Field<'py>> {
    let values = match column.values {
        Values::Json(bytes) => PyBytes::new(py, &bytes).into_any(),
        Values::Text {
            bytes,
            offsets,
            is_valid,
        } => (
            is_valid.into_pyarray(py),
            offsets.into_pyarray(py),
            bytes.into_pyarray(py),
        )
            .into_bound_py_any(py)?,
    };
    Ok((PyBytes::new(py, column.key), values))
}

#[pyfunction]
fn json_is_too_deep(data: &[u8], max_depth: usize) -> bool {
    json_lines::is_too_deep(data, max_depth)
}
