//! Single-threaded kernels for the tensor stages.

use std::fs::File;
use std::path::PathBuf;

use numpy::{Element, PyReadonlyArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardpipe_core::mapped::Mapped;
use shardpipe_core::resize::{self, Rectangle, Rgbx};
use shardpipe_core::{float16, zip};

use crate::output::{Output, input};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(float16_from_f32, module)?)?;
    module.add_function(wrap_pyfunction!(float16_from_bf16, module)?)?;
    module.add_function(wrap_pyfunction!(float16_is_finite, module)?)?;
    module.add_function(wrap_pyfunction!(resize_rgb, module)?)?;
    module.add_function(wrap_pyfunction!(is_intact_plain_zip, module)?)
}

#[pyfunction]
fn float16_from_f32(values: PyReadonlyArray1<'_, f32>, output: Output<'_, u16>) -> PyResult<bool> {
    convert(values, output, float16::from_f32)
}

#[pyfunction]
fn float16_from_bf16(values: PyReadonlyArray1<'_, u16>, output: Output<'_, u16>) -> PyResult<bool> {
    convert(values, output, float16::from_bf16)
}

fn convert<Value: Element>(
    values: PyReadonlyArray1<'_, Value>,
    mut output: Output<'_, u16>,
    kernel: fn(&[Value], &mut [u16]) -> bool,
) -> PyResult<bool> {
    let (py, values, output) = (values.py(), input(&values)?, output.items());
    if values.len() != output.len() {
        return Err(PyValueError::new_err("the arrays differ in length"));
    }
    Ok(py.detach(|| kernel(values, output)))
}

#[pyfunction]
fn float16_is_finite(py: Python<'_>, values: PyReadonlyArray1<'_, u16>) -> PyResult<bool> {
    let values = values.as_slice()?;
    Ok(py.detach(|| float16::all_finite(values)))
}

/// Fills `planes` (3, rows, columns) from an image of `width` RGBX pixels, flattened.
#[pyfunction]
fn resize_rgb(
    pixels: PyReadonlyArray1<'_, u8>,
    width: usize,
    crop: Rectangle<u32>,
    region: Rectangle<f64>,
    mirrored: bool,
    mut planes: Output<'_, u8>,
) -> PyResult<()> {
    let (py, bytes) = (pixels.py(), input(&pixels)?);
    let (columns, planes) = (planes.shape().last().map_or(0, |&x| x), planes.items());
    let image = Rgbx { bytes, width };
    py.detach(|| resize::into_planes(&image, crop, region, mirrored, planes, columns))
        .ok_or_else(|| PyValueError::new_err("a rectangle is empty, or lies outside the image"))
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
