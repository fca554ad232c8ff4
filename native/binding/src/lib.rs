//! `shardpipe._native`: converts arguments, releases the GIL and calls the other crates.

use pyo3::prelude::*;

mod order;
mod tokenizer;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    order::register(module)?;
    tokenizer::register(module)?;
    Ok(())
}
