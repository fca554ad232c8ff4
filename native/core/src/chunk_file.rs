//! Reads, checks and decodes the file of a zarr chunk in one pass.
//!
//! It goes a piece at a time, so that the checksum and the decoder find each piece in the core's
//! cache, threads can share one chunk, and a large chunk takes no memory but its target.

use std::cell::RefCell;
use std::fs::File;
use std::hash::Hasher;
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::Duration;

use twox_hash::XxHash3_64;

use crate::blosc::{self, Decoder, HEADER_BYTES, Header};
use crate::parallel;

const PIECE_BYTES: usize = 1 << 16;
/// Each piece costs a system call, but must fit the cache beside what it decodes to.
const LARGEST_PIECE_BYTES: usize = 2 << 16;
/// A thread frees the buffers of larger blocks, and keeps the others.
const LARGEST_KEPT_BLOCK: usize = 1 << 21;
/// The first read takes the header and, for up to 60 blocks, their table.
const HEAD_BYTES: usize = 256;
const NAP: Duration = Duration::from_micros(50);

thread_local! {
    static SCRATCH: RefCell<(Vec<u8>, Decoder)> = RefCell::default();
}

pub struct Chunk<'a> {
    pub path: &'a Path,
    /// The file's size and XXH3, where a manifest lists them.
    pub sum: Option<(usize, u64)>,
    /// If not, the file holds the bytes as they are.
    pub is_blosc: bool,
    pub target: &'a mut [u8],
}

/// Fills the targets, and tells for each whether that worked. One that is missing, damaged or
/// coded in another way is for the caller's general reader, which also says what is wrong.
pub fn read_all(chunks: Vec<Chunk<'_>>, threads: usize) -> Vec<bool> {
    // Threads that have chunks to themselves never wait for each other.
    let is_plenty = chunks.len() >= 2 * threads;
    let (across, within) = if is_plenty {
        (threads, 1)
    } else {
        (1, threads)
    };
    let mut are_read = vec![false; chunks.len()];
    let turns = chunks.into_iter().zip(&mut are_read);
    let Ok(()) = parallel::try_each(turns, across, |(chunk, is_read)| {
        *is_read = read(chunk, within).is_some();
        Ok::<_, std::convert::Infallible>(())
    });
    are_read
}

fn read(chunk: Chunk<'_>, threads: usize) -> Option<()> {
    let source = Source::open(chunk.path, chunk.sum.is_some())?;
    if chunk.sum.is_some_and(|(size, _)| size != source.size) {
        return None;
    }
    if chunk.is_blosc {
        read_blosc(&source, chunk.target, threads)?;
    } else {
        read_plain(&source, 0, chunk.target, threads)?;
    }
    (source.digest() == chunk.sum.map(|(_, digest)| digest)).then_some(())
}

fn read_plain(source: &Source, start: usize, target: &mut [u8], threads: usize) -> Option<()> {
    if start + target.len() != source.size {
        return None;
    }
    let pieces = (target.chunks_mut(PIECE_BYTES)).zip((start..).step_by(PIECE_BYTES));
    let read = |(piece, at)| source.read(piece, at).ok_or(());
    parallel::try_each(pieces, threads, read).ok()
}

fn read_blosc(source: &Source, target: &mut [u8], threads: usize) -> Option<()> {
    let mut head = vec![0; HEAD_BYTES.min(source.size)];
    source.file.read_exact_at(&mut head, 0).ok()?;
    let header = Header::parse(head.first_chunk()?)?;
    if header.stored_bytes != source.size || header.decoded_bytes != target.len() {
        return None;
    }
    if header.is_uncompressed() {
        source.hash(&head[..HEADER_BYTES], 0)?;
        return read_plain(source, HEADER_BYTES, target, threads);
    }
    if header.table_end() > source.size {
        return None;
    }
    let known = head.len().min(header.table_end());
    head.resize(header.table_end(), 0);
    source.hash(&head[..known], 0)?;
    source.read(&mut head[known..], known)?;
    let table = &head[HEADER_BYTES..];
    let piece_bytes = (target.len() / threads.max(1)).clamp(PIECE_BYTES, LARGEST_PIECE_BYTES);
    let mut targets = Vec::from_iter(target.chunks_mut(header.block_bytes));
    let with_target = |(number, place)| (place, mem::take::<&mut [u8]>(&mut targets[number]));
    let mut blocks = Vec::from_iter(header.blocks(table)?.into_iter().map(with_target));
    let pieces = blocks.chunks_mut(piece_bytes.div_ceil(header.block_bytes));
    let read = |piece| read_blocks(source, &header, piece).ok_or_else(|| source.give_up());
    parallel::try_each(pieces, threads, read).ok()
}

/// Decodes blocks that lie one after another in the file, each to its target.
fn read_blocks(
    source: &Source,
    header: &Header,
    blocks: &mut [(Range<usize>, &mut [u8])],
) -> Option<()> {
    let (start, end) = (blocks.first()?.0.start, blocks.last()?.0.end);
    let mut decode = |(buffer, decoder): &mut (Vec<u8>, Decoder)| {
        let stored = blosc::room(buffer, end - start)?;
        source.read_and_use(stored, start, |stored| {
            blocks.iter_mut().try_for_each(|(place, target)| {
                let block = &stored[place.start - start..][..place.len()];
                decoder.decode(header, block, target)
            })
        })
    };
    if header.block_bytes.max(end - start) > LARGEST_KEPT_BLOCK {
        decode(&mut Default::default())
    } else {
        SCRATCH.with_borrow_mut(decode)
    }
}

/// A file whose pieces are hashed in order, each by the thread that read it.
struct Source {
    file: File,
    size: usize,
    hasher: Option<Mutex<XxHash3_64>>,
    /// How many bytes are hashed, or the largest number once a piece is lost.
    hashed: AtomicUsize,
}

impl Source {
    fn open(path: &Path, is_hashed: bool) -> Option<Self> {
        let file = File::open(path).ok()?;
        Some(Self {
            size: file.metadata().ok()?.len().try_into().ok()?,
            file,
            hasher: is_hashed.then(Mutex::default),
            hashed: AtomicUsize::new(0),
        })
    }

    fn read(&self, piece: &mut [u8], start: usize) -> Option<()> {
        self.read_and_use(piece, start, |_| Some(()))
    }

    /// Every earlier piece must be read already, or be with another thread. While those are not
    /// hashed, this one is used first.
    fn read_and_use(
        &self,
        piece: &mut [u8],
        start: usize,
        work: impl FnOnce(&[u8]) -> Option<()>,
    ) -> Option<()> {
        if self.file.read_exact_at(piece, start as u64).is_err() {
            self.give_up();
            return None;
        }
        if self.hashed.load(Acquire) >= start {
            self.hash(piece, start).and_then(|()| work(piece))
        } else {
            work(piece).and_then(|()| self.hash(piece, start))
        }
    }

    fn hash(&self, piece: &[u8], start: usize) -> Option<()> {
        if let Some(hasher) = &self.hasher {
            parallel::wait_until(|| self.hashed.load(Acquire) >= start, || thread::sleep(NAP));
            hasher.lock().ok()?.write(piece);
            self.hashed.fetch_max(start + piece.len(), Release);
        }
        Some(())
    }

    /// Frees the threads that wait for a piece that will not come.
    fn give_up(&self) {
        self.hashed.store(usize::MAX, Release);
    }

    fn digest(self) -> Option<u64> {
        Some(self.hasher?.into_inner().ok()?.finish())
    }
}
