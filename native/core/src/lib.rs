//! The loops that are too slow in Python: file parsers and array kernels. Nothing here knows Python.
//!
//! Functions take slices or a path, and return plain vectors or fill a slice of the caller's. They
//! keep no data between calls, so any thread may call them, also after a fork.
//!
//! | job | modules |
//! |---|---|
//! | read a format | [`chunk_file`] (zarr), [`csv`], [`gzip`], [`lmdb`], [`json_lines`], [`npz`], [`parquet`], [`zip`], [`zstd_blocks`] |
//! | write and read token shards | [`frames`], [`gather`] |
//! | order and deduplicate rows | [`permutation`], [`keys`] |
//! | mix and pack records | [`mixing`], [`packing`], [`pieces`] |
//! | cast and resize | [`float16`], [`resize`] |
//!
//! A parser trusts nothing in its input, and has a target in `native/fuzz`. Most are fast paths for
//! the usual kind of file, and return `None` for any other. Python then reads the file with the
//! format's own library, which either succeeds or says what is wrong. LMDB files and token shards
//! have no other reader, so their parsers return errors.

mod back_reference;
mod blosc;
pub mod chunk_file;
pub mod csv;
pub mod float16;
pub mod frames;
pub mod gather;
pub mod gzip;
pub mod json_lines;
pub mod keys;
pub mod lmdb;
pub mod mapped;
pub mod mixing;
pub mod npz;
pub mod packing;
mod parallel;
pub mod parquet;
pub mod permutation;
pub mod pieces;
pub mod resize;
pub mod vectors;
pub mod zip;
pub mod zstd_blocks;
