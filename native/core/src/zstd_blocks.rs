//! The blocks of a zstd file, several to a call. Saved states count on where each block ends.

use zstd::zstd_safe::{self, DCtx, DParameter, InBuffer, OutBuffer};

/// What `zstd --long=31` needs.
const WINDOW_BITS: u32 = 31;
const BLOCK_BYTES: usize = zstd_safe::BLOCKSIZE_MAX as usize;
/// A call gives no more, however far the input expands.
const CONTENT_BYTES: usize = 10 * BLOCK_BYTES;
/// zstd needs this much of a frame to tell the size of its header.
const FRAME_START_BYTES: usize = 5;

pub struct Decoder {
    context: DCtx<'static>,
    /// The size of the next header, block or checksum, or 0 between frames.
    wanted: usize,
    content: Vec<u8>,
    ends: Vec<usize>,
}

impl Default for Decoder {
    fn default() -> Self {
        let mut context = DCtx::create();
        (context.set_parameter(DParameter::WindowLogMax(WINDOW_BITS))).expect("it is in range");
        Self {
            context,
            wanted: 0,
            content: Vec::with_capacity(CONTENT_BYTES),
            ends: vec![],
        }
    }
}

impl Decoder {
    /// Returns how much it has read. `data` must be longer than a block, unless the file ends in it.
    pub fn decode(&mut self, data: &[u8]) -> Result<usize, &'static str> {
        self.content.clear();
        self.ends.clear();
        let mut read = 0;
        while self.content.len() + BLOCK_BYTES < CONTENT_BYTES {
            // A block is wanted with the next one's header, which an unfinished file may lack.
            let size = match self.wanted {
                0 => FRAME_START_BYTES,
                wanted if read == 0 => wanted.min(data.len()),
                wanted => wanted,
            };
            let Some(step) = data[read..].get(..size) else {
                break;
            };
            let (mut input, start) = (InBuffer::around(step), self.content.len());
            let mut output = OutBuffer::around_pos(&mut self.content, start);
            let outcome = self.context.decompress_stream(&mut output, &mut input);
            self.wanted = outcome.map_err(|code| match self.wanted {
                0 => "there is other data after a frame",
                _ => zstd_safe::get_error_name(code),
            })?;
            if self.content.len() > start {
                self.ends.push(self.content.len());
            }
            match input.pos() {
                0 => break,
                taken => read += taken,
            }
        }
        Ok(read)
    }

    /// The content of each block that the last call has decoded.
    pub fn blocks(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [0].iter().chain(&self.ends);
        (starts.zip(&self.ends)).map(|(&start, &end)| &self.content[start..end])
    }

    pub fn is_inside_frame(&self) -> bool {
        self.wanted > 0
    }
}
