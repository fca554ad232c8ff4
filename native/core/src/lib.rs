//! The kernels behind shardpipe's engine and formats. Nothing here knows Python.

pub mod keys;
pub mod permutation;
