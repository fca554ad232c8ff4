//! The directory of a plain zip file: under 4 GB, with no comment, and stored or deflated members.
//!
//! Anything else gives `None`: a general reader then reads the file or says what is wrong with it.

const END_RECORD: usize = 22;
const DIRECTORY_ENTRY: usize = 46;
pub const LOCAL_HEADER: usize = 30;
const LAST_VERSION: u8 = 63;
const HARMLESS_FLAGS: usize = 0x0808; // a name in UTF-8, and sizes repeated after the content
const STORED: usize = 0;
const DEFLATED: usize = 8;
/// Deflate cannot shrink data further.
const BEST_RATIO: usize = 1032;
/// torch writes this record and its locator into files of any size.
const ZIP64_END_RECORD: usize = 56;

pub struct Member<'file> {
    pub name: &'file [u8],
    pub crc: u32,
    /// Where its local header is.
    pub offset: usize,
    pub size: usize,
    pub stored_size: usize,
    pub is_deflated: bool,
}

/// All members, if `tail`, the file from `tail_start` on, holds the whole directory.
pub fn members(tail: &[u8], tail_start: usize) -> Option<Vec<Member<'_>>> {
    let (before, end) = tail.split_at_checked(tail.len().checked_sub(END_RECORD)?)?;
    require(end.starts_with(b"PK\x05\x06") && number::<2>(end, 20)? == 0)?;
    let (count, size) = (number::<2>(end, 10)?, number::<4>(end, 12)?);
    let start = number::<4>(end, 16)?;
    let rest = before.get(start.checked_sub(tail_start)?..)?;
    let (mut directory, zip64) = rest.split_at_checked(size)?;
    if !zip64.is_empty() {
        // On one disk, and in agreement with the short record.
        let (record, locator) = zip64.split_at_checked(ZIP64_END_RECORD)?;
        require(record.starts_with(b"PK\x06\x06") && locator.starts_with(b"PK\x06\x07\0\0\0\0"))?;
        require(locator.get(16..)? == [1, 0, 0, 0] && number::<8>(locator, 8)? == start + size)?;
        let stated = [4, 16, 24, 32, 40, 48].map(|at| number::<8>(record, at));
        require(stated == [ZIP64_END_RECORD - 12, 0, count, count, size, start].map(Some))?;
    }
    let mut members = Vec::new();
    while !directory.is_empty() {
        let length = DIRECTORY_ENTRY + number::<2>(directory, 28)?;
        let (entry, rest) = directory.split_at_checked(length)?;
        members.push(parse_entry(entry)?);
        directory = rest;
    }
    (members.len() == count).then_some(members)
}

fn parse_entry(entry: &[u8]) -> Option<Member<'_>> {
    let (name, size) = (&entry[DIRECTORY_ENTRY..], number::<4>(entry, 24)?);
    let (flags, extra_and_comment) = (number::<2>(entry, 8)?, number::<4>(entry, 30)?);
    let (method, stored_size) = (number::<2>(entry, 10)?, number::<4>(entry, 20)?);
    require(entry.starts_with(b"PK\x01\x02") && entry[6] <= LAST_VERSION && name.is_ascii())?;
    require(flags & !HARMLESS_FLAGS == 0 && extra_and_comment == 0)?;
    require(match method {
        STORED => size == stored_size,
        DEFLATED => size.div_ceil(BEST_RATIO) <= stored_size,
        _ => false,
    })?;
    Some(Member {
        name,
        crc: number::<4>(entry, 16)? as u32,
        offset: number::<4>(entry, 42)?,
        size,
        stored_size,
        is_deflated: method == DEFLATED,
    })
}

/// How far a member's content is from the start of its local header.
pub fn content_start(header: &[u8]) -> Option<usize> {
    require(header.starts_with(b"PK\x03\x04"))?;
    Some(LOCAL_HEADER + number::<2>(header, 26)? + number::<2>(header, 28)?)
}

/// The content of each member of a whole file, and the CRC that it should have, if all are stored.
pub fn contents(file: &[u8]) -> Option<Vec<(&[u8], u32)>> {
    let content = |member: Member| {
        require(!member.is_deflated)?;
        let header = file.get(member.offset..)?;
        let content = header.get(content_start(header)?..)?.get(..member.size)?;
        Some((content, member.crc))
    };
    members(file, 0)?.into_iter().map(content).collect()
}

pub(crate) fn number<const WIDTH: usize>(bytes: &[u8], at: usize) -> Option<usize> {
    let digits = bytes.get(at..at + WIDTH)?.iter().rev();
    Some(digits.fold(0, |total, &byte| total << 8 | usize::from(byte)))
}

pub(crate) fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
