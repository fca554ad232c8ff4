//! One member of a gzip file, inflated by zlib-rs, which is faster than the zlib of most systems.
//!
//! Each call takes and gives exactly as much as zlib's would. Saved states count on that.

use flate2::{Decompress, DecompressError, FlushDecompress, Status};

const WINDOW_BITS: u8 = 15;

pub struct Member(Decompress);

pub struct Progress {
    pub read: usize,
    pub written: usize,
    pub has_ended: bool,
}

impl Default for Member {
    fn default() -> Self {
        Self(Decompress::new_gzip(WINDOW_BITS))
    }
}

impl Member {
    /// Goes on until `data` is used up, `output` is full, or the member ends with its checksum.
    pub fn inflate(&mut self, data: &[u8], output: &mut [u8]) -> Result<Progress, DecompressError> {
        let (read, written) = (self.0.total_in(), self.0.total_out());
        let status = self.0.decompress(data, output, FlushDecompress::Sync)?;
        Ok(Progress {
            read: (self.0.total_in() - read) as usize,
            written: (self.0.total_out() - written) as usize,
            has_ended: status == Status::StreamEnd,
        })
    }
}
