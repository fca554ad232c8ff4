//! Decoding gzip and zstd input.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardpipe_core::gzip::Member;
use shardpipe_core::zstd_blocks::Decoder;

use crate::output::Output;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<GzipMember>()?;
    module.add_class::<ZstdDecoder>()
}

#[pyclass(module = "shardpipe._native")]
struct GzipMember(Member);

#[pymethods]
impl GzipMember {
    #[new]
    fn new() -> Self {
        Self(Member::default())
    }

    /// The bytes read and written, and whether the member has ended.
    fn inflate(
        &mut self,
        py: Python<'_>,
        data: &[u8],
        mut output: Output<'_, u8>,
    ) -> PyResult<(usize, usize, bool)> {
        let output = output.items();
        let done = py.detach(|| self.0.inflate(data, output));
        let done = done.map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok((done.read, done.written, done.has_ended))
    }
}

#[pyclass(module = "shardpipe._native")]
struct ZstdDecoder(Decoder);

#[pymethods]
impl ZstdDecoder {
    #[new]
    fn new() -> Self {
        Self(Decoder::default())
    }

    /// The bytes read, and the content of each block among them.
    fn decode<'py>(
        &mut self,
        py: Python<'py>,
        data: &[u8],
    ) -> PyResult<(usize, Vec<Bound<'py, PyBytes>>)> {
        let read = py.detach(|| self.0.decode(data));
        let read = read.map_err(PyValueError::new_err)?;
        Ok((
            read,
            self.0
                .blocks()
                .map(|block| PyBytes::new(py, block))
                .collect(),
        ))
    }

    #[getter]
    fn is_inside_frame(&self) -> bool {
        self.0.is_inside_frame()
    }
}
