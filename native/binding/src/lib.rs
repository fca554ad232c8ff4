//! `shardpipe._native`: converts arguments, releases the GIL and calls the other crates.

use pyo3::prelude::*;
use shardpipe_tokenizer::Recycling;

mod buffers;
mod files;
mod json_lines;
mod lmdb;
mod order;
mod tensors;
mod token_shards;
mod tokenizer;

#[global_allocator]
static ALLOCATOR: Recycling = Recycling::new();

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    buffers::register(module)?;
    files::register(module)?;
    json_lines::register(module)?;
    lmdb::register(module)?;
    order::register(module)?;
    tensors::register(module)?;
    token_shards::register(module)?;
    tokenizer::register(module)?;
    Ok(())
}
