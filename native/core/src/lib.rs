//! The kernels behind shardpipe's engine and formats. Nothing here knows Python.

mod blosc;
pub mod chunk_file;
pub mod frames;
pub mod gather;
pub mod halves;
mod helpers;
pub mod json_lines;
pub mod keys;
pub mod lmdb;
pub mod mapped;
pub mod npz;
pub mod permutation;
pub mod zip;
