//! Text cleaning and tokenization into flat arrays. Nothing here knows Python.
//!
//! A [`Tokenizer`] gives the ids of Hugging Face's `tokenizers` 0.23, through the fastest of
//! three engines that can: our own byte-level BPE (`bpe`), the 1.0 engine (`modern`) or 0.23
//! itself (`reference`).

mod added;
mod batch;
mod bpe;
mod cache;
mod chars;
mod cleaning;
mod cpu;
mod error;
mod frame;
mod id;
mod modern;
mod pages;
mod pool;
mod recycling;
mod reference;
mod spec;
mod tokenizer;

pub use batch::Rows;
pub use cleaning::clean;
pub use error::{Error, Result};
pub use frame::Frame;
pub use id::Id;
pub use recycling::Recycling;
pub use reference::Spans;
pub use tokenizer::{Options, Tokenizer};
