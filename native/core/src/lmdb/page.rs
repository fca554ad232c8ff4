//! The bytes of LMDB's pages, as its 64-bit little-endian builds write them.

use std::io::{Error, ErrorKind, Result};

const MAGIC: u32 = 0xBEEF_C0DE;
const BRANCH: u16 = 0x01;
const LEAF: u16 = 0x02;
const KINDS: u16 = 0x6F;
const NODE_HEADER: usize = 8;
const ON_OWN_PAGES: u16 = 0x01;

pub fn damaged(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, cause.into())
}

fn span(bytes: &[u8], start: usize, length: usize) -> Result<&[u8]> {
    (bytes.get(start..start + length)).ok_or_else(|| damaged("an entry overruns its page"))
}

fn u16_at(bytes: &[u8], at: usize) -> Result<u16> {
    Ok(number_at::<2>(bytes, at)? as u16)
}

fn number_at<const WIDTH: usize>(bytes: &[u8], at: usize) -> Result<u64> {
    let mut padded = [0; 8];
    padded[..WIDTH].copy_from_slice(span(bytes, at, WIDTH)?);
    Ok(u64::from_le_bytes(padded))
}

/// What differs between the files of LMDB 0.9 and 1.0.
#[derive(Clone, Copy)]
pub struct Dialect {
    version: u64,
    pub page_header: usize,
    /// Where in a page its offsets count from.
    offset_base: usize,
    /// A value starts at a multiple of this after its key.
    key_alignment: usize,
}

const DIALECTS: [Dialect; 2] = [
    Dialect {
        version: 1,
        page_header: 16,
        offset_base: 0,
        key_alignment: 1,
    },
    Dialect {
        version: 3,
        page_header: 24,
        offset_base: 24,
        key_alignment: 2,
    },
];

/// One of the first two pages, which commits overwrite in turn.
pub struct Meta {
    pub dialect: Dialect,
    pub page_size: u64,
    pub free_root: Option<u64>,
    pub root: Option<u64>,
    pub entries: u64,
    pub last_page: u64,
    pub transaction: u64,
}

impl Meta {
    pub const BYTES: usize = 160;

    pub fn parse(page: &[u8; Self::BYTES]) -> Result<Self> {
        let is_marked = |dialect: &Dialect| {
            let mark = dialect.version << 32 | u64::from(MAGIC);
            number_at::<8>(page, dialect.page_header).is_ok_and(|found| found == mark)
        };
        let dialect = (DIALECTS.into_iter().find(is_marked))
            .ok_or_else(|| damaged("it has no header of a 64-bit LMDB 0.9 or 1.0 file"))?;
        let meta = &page[dialect.page_header..];
        let root_at = |at| number_at::<8>(meta, at).map(|page| (page != u64::MAX).then_some(page));
        let page_size = number_at::<4>(meta, 24)?;
        if !page_size.is_power_of_two() || !(256..=65536).contains(&page_size) {
            return Err(damaged(format!("its page size is {page_size}")));
        }
        Ok(Self {
            dialect,
            page_size,
            free_root: root_at(64)?,
            entries: number_at::<8>(meta, 104)?,
            root: root_at(112)?,
            last_page: number_at::<8>(meta, 120)?,
            transaction: number_at::<8>(meta, 128)?,
        })
    }
}

/// A branch or a leaf of the B+ tree.
pub struct Page {
    pub number: u64,
    pub is_leaf: bool,
    pub nodes: usize,
    bytes: Vec<u8>,
    dialect: Dialect,
}

/// Where a leaf keeps a value.
pub enum Value<'page> {
    Inline(&'page [u8]),
    OwnPages { first: u64, size: usize },
}

impl Value<'_> {
    pub fn size(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::OwnPages { size, .. } => *size,
        }
    }
}

impl Page {
    pub fn parse(number: u64, bytes: Vec<u8>, dialect: Dialect) -> Result<Self> {
        let kind = u16_at(&bytes, dialect.page_header - 6)? & KINDS;
        let table_end = usize::from(u16_at(&bytes, dialect.page_header - 4)?) + dialect.offset_base;
        let nodes = table_end.saturating_sub(dialect.page_header) / 2;
        if number_at::<8>(&bytes, 0)? != number || ![BRANCH, LEAF].contains(&kind) || nodes == 0 {
            return Err(damaged(format!("page {number} is not a page of its tree")));
        }
        Ok(Self {
            number,
            is_leaf: kind == LEAF,
            nodes,
            bytes,
            dialect,
        })
    }

    fn node(&self, index: usize) -> Result<usize> {
        let offset = u16_at(&self.bytes, self.dialect.page_header + 2 * index)?;
        Ok(usize::from(offset) + self.dialect.offset_base)
    }

    pub fn key(&self, index: usize) -> Result<&[u8]> {
        let node = self.node(index)?;
        let length = u16_at(&self.bytes, node + 6)?;
        span(&self.bytes, node + NODE_HEADER, length.into())
    }

    /// The last node whose key is at most `key`, else the first. A branch's first has no key.
    pub fn search(&self, key: &[u8]) -> Result<usize> {
        let (mut found, mut end) = (0, self.nodes);
        while end - found > 1 {
            let middle = found.midpoint(end);
            if self.key(middle)? <= key {
                found = middle;
            } else {
                end = middle;
            }
        }
        Ok(found)
    }

    pub fn child(&self, index: usize) -> Result<u64> {
        number_at::<6>(&self.bytes, self.node(index)?)
    }

    pub fn value(&self, index: usize) -> Result<Value<'_>> {
        let node = self.node(index)?;
        let size = number_at::<4>(&self.bytes, node)? as usize;
        let key_bytes = (self.key(index)?.len()).next_multiple_of(self.dialect.key_alignment);
        let start = node + NODE_HEADER + key_bytes;
        if u16_at(&self.bytes, node + 4)? & ON_OWN_PAGES == 0 {
            return span(&self.bytes, start, size).map(Value::Inline);
        }
        let first = number_at::<8>(&self.bytes, start)?;
        Ok(Value::OwnPages { first, size })
    }
}
