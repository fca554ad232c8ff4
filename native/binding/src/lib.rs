//! The Python module `shardpipe._native`, whose types are in `src/shardpipe/_native.pyi`.
//!
//! Each function borrows its arguments as slices, releases the GIL once, calls one of the other
//! crates, and hands the resulting vectors to NumPy without a copy. The algorithms live in those
//! crates, where they can be tested and fuzzed without Python.
//!
//! A function that fills an array of the caller's takes an [`output::Output`], and reads its other
//! arrays through [`output::input`]. Together they refuse arrays that overlap.

use pyo3::prelude::*;

mod buffers;
mod curation;
mod decompression;
mod files;
mod json_lines;
mod lines;
mod lmdb;
mod mixing;
mod order;
mod output;
mod packing;
mod parquet;
mod tables;
mod tensors;
mod token_shards;
mod tokenizer;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    buffers::register(module)?;
    curation::register(module)?;
    decompression::register(module)?;
    files::register(module)?;
    json_lines::register(module)?;
    lines::register(module)?;
    lmdb::register(module)?;
    mixing::register(module)?;
    order::register(module)?;
    packing::register(module)?;
    parquet::register(module)?;
    tables::register(module)?;
    tensors::register(module)?;
    token_shards::register(module)?;
    tokenizer::register(module)?;
    Ok(())
}
