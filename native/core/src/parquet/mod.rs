//! A Parquet column chunk of documents, as most corpora have it: flat strings in Snappy pages,
//! plain or through a dictionary.

mod integers;
mod pages;
mod snappy;
mod thrift;

use std::ops::Range;

use pages::{Content, Page, pages_of};
use snappy::SLACK;

use crate::vectors::with_widest_vectors;

pub struct Column {
    pub rows: usize,
    pub is_nullable: bool,
    /// For its pages, and for its texts, of which a dictionary can repeat one many times.
    pub most_bytes: usize,
}

type Span = Range<usize>;

/// The decompressed pages, and where in them each row's text lies.
pub struct Texts {
    buffer: Vec<u8>,
    rows: Vec<Option<Span>>,
}

/// Some rows as Arrow holds them. Their bytes may not be UTF-8.
pub struct Strings {
    pub is_valid: Vec<bool>,
    pub offsets: Vec<i32>,
    pub bytes: Vec<u8>,
}

impl Texts {
    pub fn decode(chunk: &[u8], column: &Column) -> Option<Self> {
        let pages = pages_of(chunk, column)?;
        let buffer = decompressed(chunk, &pages)?;
        let (mut dictionary, mut rows, mut end) = (vec![], vec![], 0);
        for page in pages {
            let mut body = &buffer[end..][..page.size];
            end += page.size;
            if page.content == Content::Dictionary {
                dictionary = plain(body, end, page.count)?;
                continue;
            }
            let levels = levels(&mut body, &page, column.is_nullable)?;
            let count = levels.iter().filter(|&&level| level == 1).count();
            let mut texts = match page.content {
                Content::Texts => plain(body, end, count)?.into_iter(),
                _ => looked_up(body, &dictionary, count)?.into_iter(),
            };
            rows.extend(
                levels
                    .iter()
                    .map(|&level| (level == 1).then(|| texts.next())?),
            );
        }
        let text_bytes: usize = rows.iter().flatten().map(Span::len).sum();
        (text_bytes <= column.most_bytes.min(i32::MAX as usize)).then_some(Self { buffer, rows })
    }

    /// At most `count` rows, from `first` on.
    pub fn strings(&self, first: usize, count: usize) -> Strings {
        let rows = self.rows.iter().skip(first).take(count);
        let mut bytes = Vec::with_capacity(rows.clone().flatten().map(Span::len).sum());
        let (mut is_valid, mut offsets) = (vec![], vec![0]);
        for row in rows {
            bytes.extend_from_slice(&self.buffer[row.clone().unwrap_or_default()]);
            is_valid.push(row.is_some());
            offsets.push(bytes.len() as i32);
        }
        Strings {
            is_valid,
            offsets,
            bytes,
        }
    }
}

/// A buffer that begins with the pages, end to end.
fn decompressed(chunk: &[u8], pages: &[Page]) -> Option<Vec<u8>> {
    let chunk_at = pages.iter().map(|page| page.size).sum::<usize>() + SLACK;
    let mut buffer = vec![0; chunk_at + chunk.len() + SLACK];
    buffer[chunk_at..][..chunk.len()].copy_from_slice(chunk);
    let mut at = 0;
    for page in pages {
        let (raw, stream) = chunk[page.stored.clone()].split_at(page.raw_bytes);
        buffer[at..][..raw.len()].copy_from_slice(raw);
        if page.size > raw.len() || !stream.is_empty() {
            let output = &mut buffer[at + raw.len()..];
            let end = chunk_at + page.stored.end - at - raw.len();
            with_widest_vectors(
                #[inline(always)]
                || snappy::decode(output, end - stream.len()..end, page.size - raw.len()),
            )?;
        }
        at += page.size;
    }
    Some(buffer)
}

/// For each row, 1 if it has a text and 0 if it is null.
fn levels(body: &mut &[u8], page: &Page, is_nullable: bool) -> Option<Vec<u32>> {
    let runs = match page.level_bytes {
        Some(size) => body.split_off(..size)?,
        None if is_nullable => prefixed(body)?,
        None => &[],
    };
    match is_nullable {
        true => integers::runs(runs, 1, page.count),
        false => Some(vec![1; page.count]),
    }
}

/// The bytes that follow their length.
fn prefixed<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(*bytes.split_off(..4)?.first_chunk()?);
    bytes.split_off(..length as usize)
}

/// Where the texts lie that begin `body`, which ends at `end`. Some writers pad it.
fn plain(mut body: &[u8], end: usize, count: usize) -> Option<Vec<Span>> {
    let next = |_| {
        let length = prefixed(&mut body)?.len();
        Some(end - body.len() - length..end - body.len())
    };
    (0..count).map(next).collect()
}

fn looked_up(body: &[u8], dictionary: &[Span], count: usize) -> Option<Vec<Span>> {
    let (&width, runs) = body.split_first()?;
    let indices = integers::runs(runs, width.into(), count)?.into_iter();
    (indices.map(|index| dictionary.get(index as usize).cloned())).collect()
}
