//! The leading rows of an array in an `.npz` file that is exactly as `numpy.savez` writes it.
//!
//! Anything else, damage and a failing disk included, gives `None`: the general reader then reads
//! the file or says what is wrong with it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::zip::{self, number, require};

const PAGE: usize = 4096;

#[derive(Debug, PartialEq)]
pub struct Rows {
    /// As NumPy spells it, such as `<f4`.
    pub dtype: String,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub fn leading_rows(path: &Path, member: &str, most: usize, most_bytes: usize) -> Option<Rows> {
    let mut file = File::open(path).ok()?;
    let size = usize::try_from(file.metadata().ok()?.len()).ok()?;
    let mut page = [0; PAGE];
    let page = &mut page[..PAGE.min(size)];
    let tail_start = size - page.len();
    file.read_exact_at(page, tail_start as u64).ok()?;
    let (offset, member_size) = find_member(page, tail_start, member)?;

    let head = page.get_mut(..PAGE.min(size.checked_sub(offset)?))?;
    file.read_exact_at(head, offset as u64).ok()?;
    let content = zip::content_start(head)?;
    require(offset + content + member_size <= size)?;
    let array = head.get(content..)?.strip_prefix(b"\x93NUMPY\x01\x00")?;
    let header = array.get(2..2 + number::<2>(array, 0)?)?;
    let (dtype, item_size, mut shape) = parse_header(str::from_utf8(header).ok()?)?;

    let bytes_of = |shape: &[usize]| shape.iter().try_fold(item_size, |n, &m| n.checked_mul(m));
    let header_size = 10 + header.len();
    require(bytes_of(&shape)? == member_size.checked_sub(header_size)?)?;
    shape[0] = shape[0].min(most);
    let length = bytes_of(&shape).filter(|length| (1..=most_bytes).contains(length))?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length).ok()?;
    let start = offset + content + header_size;
    file.seek(SeekFrom::Start(start as u64)).ok()?;
    require(file.take(length as u64).read_to_end(&mut bytes).ok()? == length)?;
    let dtype = dtype.to_owned();
    Some(Rows {
        dtype,
        shape,
        bytes,
    })
}

/// The offset and size of a member, if `tail` holds the whole directory.
fn find_member(tail: &[u8], tail_start: usize, member: &str) -> Option<(usize, usize)> {
    let (members, name) = (zip::members(tail, tail_start)?, member.as_bytes());
    require(members.iter().all(|each| each.name != name))?;
    let found = (members.iter()).rfind(|each| each.name.strip_suffix(b".npy") == Some(name))?;
    Some((found.offset, found.size))
}

/// The dtype, its size and the shape of a little-endian array of real numbers in C order.
fn parse_header(text: &str) -> Option<(&str, usize, Vec<usize>)> {
    let (dtype, rest) = text.strip_prefix("{'descr': '")?.split_at_checked(3)?;
    let item_size = match dtype.as_bytes() {
        [b'|', b'b' | b'i' | b'u', b'1'] => 1,
        [b'<', b'f' | b'i' | b'u', size @ (b'2' | b'4' | b'8')] => size - b'0',
        _ => return None,
    };
    let rest = rest.strip_prefix("', 'fortran_order': False, 'shape': (")?;
    let (sizes, _) = rest.split_once("), }")?;
    let sizes = sizes.trim_end_matches(',').split(", ");
    let shape: Vec<usize> = sizes.map(|size| size.parse().ok()).collect::<Option<_>>()?;
    require(shape.len() <= 32)?;
    Some((dtype, item_size.into(), shape))
}
