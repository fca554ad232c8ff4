//! Has zstd encode a frame whose matches are found already. Any decoder reads the result.

use std::ptr::NonNull;

use zstd::zstd_safe::zstd_sys::ZSTD_cParameter::{
    ZSTD_c_checksumFlag, ZSTD_c_experimentalParam11 as ZSTD_c_blockDelimiters, ZSTD_c_minMatch,
};
use zstd::zstd_safe::zstd_sys::{self as sys, ZSTD_CCtx, ZSTD_Sequence};

use super::matches::Finder;

const SHORTEST_MATCH_BYTES: i32 = 4;

pub struct TokenCompressor {
    context: NonNull<ZSTD_CCtx>,
    finder: Finder,
    sequences: Vec<ZSTD_Sequence>,
}

// SAFETY: a context belongs to no thread, and is used only through `&mut self`.
unsafe impl Send for TokenCompressor {}

impl Default for TokenCompressor {
    fn default() -> Self {
        // SAFETY: it takes no arguments, and gives null or a context.
        let context = NonNull::new(unsafe { sys::ZSTD_createCCtx() }).expect("out of memory");
        for (parameter, value) in [
            (ZSTD_c_checksumFlag, 1),
            (ZSTD_c_blockDelimiters, 1),
            (ZSTD_c_minMatch, SHORTEST_MATCH_BYTES),
        ] {
            // SAFETY: the context is valid.
            let is_error = unsafe {
                sys::ZSTD_isError(sys::ZSTD_CCtx_setParameter(
                    context.as_ptr(),
                    parameter,
                    value,
                ))
            };
            assert_eq!(is_error, 0, "zstd does not know {parameter:?}");
        }
        Self {
            context,
            finder: Finder::default(),
            sequences: Vec::new(),
        }
    }
}

impl Drop for TokenCompressor {
    fn drop(&mut self) {
        // SAFETY: the context is valid, and not used again.
        unsafe { sys::ZSTD_freeCCtx(self.context.as_ptr()) };
    }
}

impl TokenCompressor {
    /// Adds a frame in the spare capacity of `output`; `None` if it is left to zstd's own search.
    pub fn compress(&mut self, ids: &[u8], id_bytes: usize, output: &mut Vec<u8>) -> Option<()> {
        let (matches, mut done) = (self.finder.find(ids, id_bytes)?, 0);
        let sequence = |literals, offset, length| ZSTD_Sequence {
            offset,
            litLength: literals,
            matchLength: length,
            rep: 0,
        };
        self.sequences.clear();
        self.sequences.extend(matches.iter().map(|each| {
            let in_bytes = |ids| u32::from(ids) * id_bytes as u32;
            let [at, from, length] = [each.at, each.from, each.length].map(in_bytes);
            let literals = at - std::mem::replace(&mut done, at + length);
            sequence(literals, at - from, length)
        }));
        self.sequences.push(sequence(ids.len() as u32 - done, 0, 0));
        let room = output.spare_capacity_mut();
        // SAFETY: each pointer comes with its length. The sequences add up to `ids`, and each match
        // refers to earlier bytes of them. zstd has written as many bytes as it returns.
        unsafe {
            let size = sys::ZSTD_compressSequences(
                self.context.as_ptr(),
                room.as_mut_ptr().cast(),
                room.len(),
                self.sequences.as_ptr(),
                self.sequences.len(),
                ids.as_ptr().cast(),
                ids.len(),
            );
            (sys::ZSTD_isError(size) == 0).then(|| output.set_len(output.len() + size))
        }
    }
}
