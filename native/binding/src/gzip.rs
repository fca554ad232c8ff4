//! Inflating gzip.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardpipe_core::gzip::Member;

use crate::output::Output;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<GzipMember>()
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
