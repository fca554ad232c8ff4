//! Puts a zstd frame of one block together from the matches among its ids. Any decoder reads it.

use std::io;

use xxhash_rust::xxh64::xxh64;
use zstd::bulk::Compressor;
use zstd::zstd_safe::{self, CParameter, ParamSwitch};

use super::matches::{COMPARED, FRAME_IDS, Finder, Match};
use super::sequences::Sequences;
use crate::vectors::with_widest_vectors;

/// One segment, with its size in four bytes and a checksum.
const FRAME_FLAGS: u8 = 0b1010_0100;
/// The low bits of the header of a block that is compressed, and is the last.
const LAST_COMPRESSED: u8 = 0b101;
/// Of a frame that does not state its size.
const HEADER_BYTES: usize = 6;
const MOST_BYTES: usize = FRAME_IDS * size_of::<u32>();

pub struct TokenCompressor {
    finder: Box<Finder>,
    literals: Literals,
    sequences: Sequences,
}

impl TokenCompressor {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            finder: Finder::new(),
            literals: Literals::new()?,
            sequences: Sequences::default(),
        })
    }

    /// Appends a frame to `output`; `None` if it is left to zstd's own search.
    pub fn compress(&mut self, ids: &[u8], id_bytes: usize, output: &mut Vec<u8>) -> Option<()> {
        match id_bytes {
            2 => self.compress_ids::<2>(ids, output),
            4 => self.compress_ids::<4>(ids, output),
            _ => None,
        }
    }

    fn compress_ids<const WIDTH: usize>(&mut self, ids: &[u8], output: &mut Vec<u8>) -> Option<()> {
        let matches = self.finder.find::<WIDTH>(ids)?;
        let literals = self.literals.encode::<WIDTH>(ids, matches)?;
        let sequences = self.sequences.encode::<WIDTH>(matches)?;
        let size = Some(literals.len() + sequences.len()).filter(|&size| size < ids.len())?;
        output.extend(zstd_safe::MAGICNUMBER.to_le_bytes());
        output.push(FRAME_FLAGS);
        output.extend((ids.len() as u32).to_le_bytes());
        output.extend(&(size << 3 | usize::from(LAST_COMPRESSED)).to_le_bytes()[..3]);
        output.extend(literals);
        output.extend(sequences);
        output.extend((xxh64(ids, 0) as u32).to_le_bytes());
        Some(())
    }
}

/// The ids between the matches. libzstd codes them, as a frame in which it seeks no match.
struct Literals {
    compressor: Compressor<'static>,
    /// Twice what is needed, so that no copy into it has to be checked.
    bytes: Box<[u8; 2 * MOST_BYTES]>,
    frame: Vec<u8>,
}

impl Literals {
    fn new() -> io::Result<Self> {
        // At the lowest level, the search skips a whole block with its first step.
        let mut compressor = Compressor::new(zstd_safe::min_c_level())?;
        compressor.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable))?;
        compressor.include_contentsize(false)?;
        Ok(Self {
            compressor,
            bytes: Box::new([0; _]),
            frame: Vec::with_capacity(zstd_safe::compress_bound(MOST_BYTES)),
        })
    }

    /// The block's section of literals, unless they do not shrink.
    fn encode<const WIDTH: usize>(&mut self, ids: &[u8], matches: &mut [Match]) -> Option<&[u8]> {
        let bytes = &mut *self.bytes;
        let size = with_widest_vectors(
            #[inline(always)]
            || gather::<WIDTH>(ids, matches, bytes),
        );
        let written = self
            .compressor
            .compress_to_buffer(&bytes[..size], &mut self.frame)
            .ok()?;
        // Only a block with no sequences ends with a zero, which is their count.
        match &self.frame[HEADER_BYTES..written] {
            [kind, _, _, section @ .., 0] if kind & 0b111 == LAST_COMPRESSED => Some(section),
            _ => None,
        }
    }
}

/// Copies the literals end to end, and tells each match where its own begin. Returns their size.
#[inline(always)]
fn gather<const WIDTH: usize>(
    ids: &[u8],
    matches: &mut [Match],
    bytes: &mut [u8; 2 * MOST_BYTES],
) -> usize {
    let (mut done, mut size) = (0, 0);
    let mut copy = |from: usize, length: usize, size: usize| {
        bytes[size % MOST_BYTES..][..length].copy_from_slice(&ids[from..from + length])
    };
    for found in matches {
        let from = usize::from(done) * WIDTH;
        let length = usize::from(found.start - done) * WIDTH;
        // Copying too much and dropping the excess is faster than a copy of the right length.
        copy(from, COMPARED * WIDTH, size);
        if length > COMPARED * WIDTH {
            copy(from, length, size);
        }
        (found.literals, done, size) = (done, found.end, size + length);
    }
    let rest = ids.len() - usize::from(done) * WIDTH;
    copy(ids.len() - rest, rest, size);
    size + rest
}
