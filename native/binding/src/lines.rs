//! The lines of a text, and the rows of CSV.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use shardpipe_core::csv::{self, Dialect};

type Numbers<'py> = Bound<'py, PyArray1<i64>>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(count_newlines, module)?)?;
    module.add_function(wrap_pyfunction!(find_csv_rows, module)?)
}

#[pyfunction]
fn count_newlines(py: Python<'_>, data: PyReadonlyArray1<'_, u8>) -> PyResult<usize> {
    let data = data.as_slice()?;
    Ok(py.detach(|| memchr::memchr_iter(b'\n', data).count()))
}

/// Each row's end, first line and size, then the number of lines that all of them take.
#[pyfunction]
fn find_csv_rows<'py>(
    py: Python<'py>,
    data: &[u8],
    delimiter: u8,
    is_quoted: bool,
    is_named: Vec<bool>,
) -> Option<(Numbers<'py>, Numbers<'py>, Numbers<'py>, i64)> {
    let dialect = Dialect {
        delimiter,
        is_quoted,
        is_named: &is_named,
    };
    let rows = py.detach(|| csv::find_rows(data, &dialect))?;
    Some((
        rows.ends.into_pyarray(py),
        rows.first_lines.into_pyarray(py),
        rows.sizes.into_pyarray(py),
        rows.lines,
    ))
}
