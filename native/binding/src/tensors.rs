//! Single-threaded kernels for the tensor stages.

use std::fs::File;
use std::path::PathBuf;

use numpy::{Element, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardpipe_core::mapped::Mapped;
use shardpipe_core::{halves, zip};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(halves_from_f32, module)?)?;
    module.add_function(wrap_pyfunction!(halves_from_bf16, module)?)?;
    module.add_function(wrap_pyfunction!(halves_are_finite, module)?)?;
    module.add_function(wrap_pyfunction!(is_intact_plain_zip, module)?)?;
    module.add_function(wrap_pyfunction!(crc32, module)?)
}

#[pyfunction]
fn halves_from_f32(
    values: PyReadonlyArray1<'_, f32>,
    halves: PyReadwriteArray1<'_, u16>,
) -> PyResult<bool> {
    convert(values, halves, halves::from_f32)
}

#[pyfunction]
fn halves_from_bf16(
    values: PyReadonlyArray1<'_, u16>,
    halves: PyReadwriteArray1<'_, u16>,
) -> PyResult<bool> {
    convert(values, halves, halves::from_bf16)
}

fn convert<Value: Element>(
    values: PyReadonlyArray1<'_, Value>,
    mut halves: PyReadwriteArray1<'_, u16>,
    kernel: fn(&[Value], &mut [u16]) -> bool,
) -> PyResult<bool> {
    let (py, values, halves) = (values.py(), values.as_slice()?, halves.as_slice_mut()?);
    if values.len() != halves.len() {
        return Err(PyValueError::new_err("the arrays differ in length"));
    }
    Ok(py.detach(|| kernel(values, halves)))
}

#[pyfunction]
fn halves_are_finite(py: Python<'_>, halves: PyReadonlyArray1<'_, u16>) -> PyResult<bool> {
    let halves = halves.as_slice()?;
    Ok(py.detach(|| halves::all_finite(halves)))
}

/// Whether nothing in a zip file is compressed, and all of it was read and matches its CRCs.
#[pyfunction]
fn is_intact_plain_zip(py: Python<'_>, path: PathBuf, size: usize) -> bool {
    py.detach(|| {
        let mapped = Mapped::new(&File::open(path).ok()?)?;
        let contents = zip::contents(mapped.get(0, size)?)?;
        Some((contents.iter()).all(|&(content, crc)| crc32fast::hash(content) == crc))
    }) == Some(true)
}

/// As `zlib.crc32`, which many builds of zlib compute without the processor's help.
#[pyfunction]
fn crc32(py: Python<'_>, data: &[u8], start: u32) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(start);
    py.detach(|| hasher.update(data));
    hasher.finalize()
}
