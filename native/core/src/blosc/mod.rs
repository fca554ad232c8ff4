//! The Blosc 1 container, decoded a block at a time: LZ4 or zstd, with or without byte shuffle.
//!
//! C-Blosc wants a whole chunk in memory and has a thread pool of its own. Here each block is
//! checked and decoded alone. `None` means damage, or a kind of chunk that is left to C-Blosc.

mod lz4;
mod shuffle;

use std::ops::Range;

use zstd::zstd_safe::DCtx;

pub const HEADER_BYTES: usize = 16;

const VERSIONS: [u8; 2] = [2, 1];
const BYTE_SHUFFLE: u8 = 0x01;
const UNCOMPRESSED: u8 = 0x02;
const BIT_SHUFFLE: u8 = 0x04;
const RESERVED: u8 = 0x08;
const UNSPLIT: u8 = 0x10;
const LZ4: u8 = 1;
const ZSTD: u8 = 4;
const MOST_STREAMS: usize = 16;
const SMALLEST_STREAM: usize = 128;

pub struct Header {
    flags: u8,
    item_bytes: usize,
    pub decoded_bytes: usize,
    pub block_bytes: usize,
    pub stored_bytes: usize,
}

impl Header {
    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        let header = Self {
            flags: bytes[2],
            item_bytes: bytes[3].into(),
            decoded_bytes: size_at(&bytes[4..])?,
            block_bytes: size_at(&bytes[8..])?,
            stored_bytes: size_at(&bytes[12..])?,
        };
        let is_known = header.flags & BIT_SHUFFLE == 0 && matches!(header.codec(), LZ4 | ZSTD);
        let is_sound = bytes.starts_with(&VERSIONS)
            && header.flags & RESERVED == 0
            && header.item_bytes > 0
            && (1..=header.decoded_bytes).contains(&header.block_bytes);
        (is_sound && (is_known || header.is_uncompressed())).then_some(header)
    }

    /// Whether the bytes follow the header as they are, with no table and no shuffle.
    pub fn is_uncompressed(&self) -> bool {
        self.flags & UNCOMPRESSED != 0
    }

    fn codec(&self) -> u8 {
        self.flags >> 5
    }

    /// The length of the header and the table of blocks after it.
    pub fn table_end(&self) -> usize {
        HEADER_BYTES + 4 * self.decoded_bytes.div_ceil(self.block_bytes)
    }

    /// Each block's number and place, in stored order: threads write blocks as they finish them.
    /// The places follow each other from the table's end to the chunk's.
    pub fn blocks(&self, table: &[u8]) -> Option<Vec<(usize, Range<usize>)>> {
        let mut blocks = Vec::with_capacity(table.len() / 4);
        for (number, entry) in table.chunks(4).enumerate() {
            blocks.push((number, size_at(entry)?..self.stored_bytes));
        }
        blocks.sort_unstable_by_key(|(_, place)| place.start);
        let mut end = self.stored_bytes;
        for (_, place) in blocks.iter_mut().rev() {
            place.end = (place.start < end).then_some(end)?;
            end = place.start;
        }
        (end == self.table_end()).then_some(blocks)
    }

    /// A block is one stream, or one for each byte of an item. Each follows its length.
    fn streams<'a>(&self, mut stored: &'a [u8], block_bytes: usize) -> Option<Vec<&'a [u8]>> {
        let is_split = self.flags & UNSPLIT == 0
            && block_bytes == self.block_bytes
            && self.item_bytes <= MOST_STREAMS
            && block_bytes / self.item_bytes >= SMALLEST_STREAM;
        let count = if is_split { self.item_bytes } else { 1 };
        let next = |_| {
            let length = size_at(stored)?;
            stored.split_off(..4 + length).map(|stream| &stream[4..])
        };
        (block_bytes.is_multiple_of(count)).then(|| (0..count).map(next).collect())?
    }
}

/// What a thread keeps from one block to the next.
#[derive(Default)]
pub struct Decoder {
    shuffled: Vec<u8>,
    codecs: Codecs,
}

impl Decoder {
    /// Fills `block`, which must be of the block's decoded length.
    pub fn decode(&mut self, header: &Header, stored: &[u8], block: &mut [u8]) -> Option<()> {
        let streams = header.streams(stored, block.len())?;
        let stream_bytes = block.len() / streams.len();
        let count = block.len() / header.item_bytes;
        if header.flags & BYTE_SHUFFLE == 0 || header.item_bytes == 1 || count == 0 {
            let mut pairs = streams.iter().zip(block.chunks_mut(stream_bytes));
            return pairs.try_for_each(|(stream, target)| self.codecs.fill(header, stream, target));
        }
        let rooms = room(&mut self.shuffled, block.len())?.chunks_mut(stream_bytes);
        let (items, rest) = block.split_at_mut(count * header.item_bytes);
        let mut planes = Vec::with_capacity(header.item_bytes);
        for (mut stream, room) in streams.into_iter().zip(rooms) {
            // The low bytes of floats are noise, and so stored as they are. They need no copy.
            if stream.len() != room.len() {
                self.codecs.fill(header, stream, room)?;
                stream = room;
            }
            // Bytes past the last whole item are not shuffled. Only a lone stream has any.
            let (shuffled, unshuffled) = stream.split_at(stream_bytes - rest.len());
            planes.extend(shuffled.chunks(count));
            rest.copy_from_slice(unshuffled);
        }
        shuffle::undo(&planes, items);
        Some(())
    }
}

#[derive(Default)]
struct Codecs {
    zstd: Option<DCtx<'static>>,
}

impl Codecs {
    fn fill(&mut self, header: &Header, stream: &[u8], target: &mut [u8]) -> Option<()> {
        let written = if stream.len() == target.len() {
            target.copy_from_slice(stream);
            stream.len()
        } else if header.codec() == LZ4 {
            lz4::decode(stream, target)?
        } else {
            let context = self.zstd.get_or_insert_with(DCtx::create);
            context.decompress(target, stream).ok()?
        };
        (written == target.len()).then_some(())
    }
}

/// So many bytes of a buffer, which only ever grows.
pub fn room(buffer: &mut Vec<u8>, length: usize) -> Option<&mut [u8]> {
    if buffer.len() < length {
        buffer.try_reserve_exact(length - buffer.len()).ok()?;
        buffer.resize(length, 0);
    }
    Some(&mut buffer[..length])
}

fn size_at(bytes: &[u8]) -> Option<usize> {
    i32::from_le_bytes(*bytes.first_chunk()?).try_into().ok()
}
