//! What curating a corpus needs to know about a text. Nothing here knows Python, or drops anything.
//!
//! | job | module |
//! |---|---|
//! | band keys, which near-duplicates share | [`minhash`] |
//! | which evaluation text a document quotes | [`ngram_index`] |
//! | the measures behind the Gopher, C4 and FineWeb rules | [`quality`] |
//!
//! The first two compare normalised words. All take time and memory linear in the text.

mod folding;
mod hashing;
pub mod minhash;
pub mod ngram_index;
pub mod quality;
mod words;
