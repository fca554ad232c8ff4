//! Everything that can go wrong.

use std::fmt::Display;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a valid tokenizer.json: {0}")]
    Invalid(String),
    /// One engine declines a tokenizer, and the next is tried.
    #[error("{0}")]
    Unsupported(String),
    #[error("it is not valid UTF-8")]
    NotUtf8,
    #[error("it has {0} bytes, and the limit is 1 GiB")]
    TooLong(usize),
    #[error("the tokenizer failed: {0}")]
    Engine(String),
    #[error("text {index} cannot be used: {source}")]
    InText { index: usize, source: Box<Error> },
}

impl Error {
    pub(crate) fn invalid(cause: impl Display) -> Self {
        Self::Invalid(cause.to_string())
    }

    pub(crate) fn unsupported(cause: impl Display) -> Self {
        Self::Unsupported(cause.to_string())
    }

    pub(crate) fn engine(cause: impl Display) -> Self {
        Self::Engine(cause.to_string())
    }

    pub(crate) fn in_text(self, index: usize) -> Self {
        let source = Box::new(self);
        Self::InText { index, source }
    }
}

/// Declines a tokenizer for `reason` unless `supported`.
pub(crate) fn require(supported: bool, reason: &str) -> Result<()> {
    supported
        .then_some(())
        .ok_or_else(|| Error::unsupported(reason))
}

/// Views bytes from outside as text.
pub(crate) fn as_text(bytes: &[u8]) -> Result<&str> {
    simdutf8::basic::from_utf8(bytes).map_err(|_| Error::NotUtf8)
}
