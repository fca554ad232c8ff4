//! The kernels behind shardpipe's engine and formats. Nothing here knows Python.

pub mod frames;
pub mod gather;
pub mod halves;
pub mod json_lines;
pub mod keys;
pub mod lmdb;
pub mod mapped;
pub mod npz;
pub mod permutation;
pub mod zip;
