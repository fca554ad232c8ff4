//! What the headers of a chunk's pages say. The numbers are those of parquet.thrift.

use std::ops::Range;

use super::Column;
use super::thrift::Header;

const KIND: (usize, usize) = (0, 1);
const SIZE: (usize, usize) = (0, 2);
const STORED_SIZE: (usize, usize) = (0, 3);
const CHECKSUM: (usize, usize) = (0, 4);
const V1_ROWS: (usize, usize) = (5, 1);
const V1_ENCODING: (usize, usize) = (5, 2);
const V1_LEVEL_ENCODING: (usize, usize) = (5, 3);
const V1_REPETITION_ENCODING: (usize, usize) = (5, 4);
const ENTRIES: (usize, usize) = (7, 1);
const ENTRY_ENCODING: (usize, usize) = (7, 2);
const V2_VALUES: (usize, usize) = (8, 1);
const V2_ROWS: (usize, usize) = (8, 3);
const V2_ENCODING: (usize, usize) = (8, 4);
const V2_LEVEL_BYTES: (usize, usize) = (8, 5);
const V2_REPETITION_BYTES: (usize, usize) = (8, 6);
const V2_IS_COMPRESSED: (usize, usize) = (8, 7);

const V1_PAGE: usize = 0;
const DICTIONARY_PAGE: usize = 2;
const V2_PAGE: usize = 3;

const PLAIN: usize = 0;
const PLAIN_DICTIONARY: usize = 2;
const RLE: usize = 3;
const RLE_DICTIONARY: usize = 8;

pub struct Page {
    pub content: Content,
    /// Of its entries or rows.
    pub count: usize,
    pub size: usize,
    /// Its place in the chunk.
    pub stored: Range<usize>,
    /// How many of its first bytes are not compressed.
    pub raw_bytes: usize,
    /// Of the levels that tell which rows are null. In version 1 the page itself begins with it.
    pub level_bytes: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Dictionary,
    Texts,
    Indices,
}

/// All headers are read before any page, so that a chunk of another kind costs next to nothing.
pub fn pages_of(chunk: &[u8], column: &Column) -> Option<Vec<Page>> {
    let (mut pages, mut rest) = (vec![], chunk);
    let (mut rows_left, mut bytes_left) = (column.rows, column.most_bytes);
    while !rest.is_empty() {
        let header = Header::read(&mut rest)?;
        let start = chunk.len() - rest.len();
        let stored = rest.split_off(..header.size(STORED_SIZE)?)?;
        if let Some(checksum) = header.get(CHECKSUM) {
            let mut crc = flate2::Crc::new();
            crc.update(stored);
            (crc.sum() == checksum as u32).then_some(())?;
        }
        let page = page_of(&header, start..start + stored.len(), column)?;
        match page.content {
            Content::Dictionary => pages.is_empty().then_some(())?,
            _ => rows_left = rows_left.checked_sub(page.count)?,
        }
        bytes_left = bytes_left.checked_sub(page.size)?;
        pages.push(page);
    }
    (rows_left == 0).then_some(pages)
}

fn page_of(header: &Header, stored: Range<usize>, column: &Column) -> Option<Page> {
    let (kind, size) = (header.size(KIND)?, header.size(SIZE)?);
    let (count, encoding, level_bytes) = match kind {
        DICTIONARY_PAGE => (ENTRIES, ENTRY_ENCODING, None),
        V1_PAGE if !column.is_nullable || header.size(V1_LEVEL_ENCODING)? == RLE => {
            header.get(V1_REPETITION_ENCODING)?; // unused, but only a damaged header lacks it
            (V1_ROWS, V1_ENCODING, None)
        }
        V2_PAGE if header.size(V2_REPETITION_BYTES)? == 0 => {
            (header.get(V2_ROWS) == header.get(V2_VALUES)).then_some(())?;
            (V2_ROWS, V2_ENCODING, Some(header.size(V2_LEVEL_BYTES)?))
        }
        _ => return None,
    };
    let content = match (kind, header.size(encoding)?) {
        (DICTIONARY_PAGE, PLAIN | PLAIN_DICTIONARY) => Content::Dictionary,
        (V1_PAGE | V2_PAGE, PLAIN) => Content::Texts,
        (V1_PAGE | V2_PAGE, PLAIN_DICTIONARY | RLE_DICTIONARY) => Content::Indices,
        _ => return None,
    };
    let raw_bytes = match (kind, header.get(V2_IS_COMPRESSED)) {
        (V2_PAGE, Some(0)) => (size == stored.len()).then_some(size)?,
        _ => level_bytes.unwrap_or(0),
    };
    (raw_bytes <= size.min(stored.len())).then_some(Page {
        content,
        count: header.size(count)?,
        size,
        stored,
        raw_bytes,
        level_bytes,
    })
}
