//! The leading rows of an array in an `.npz` file that is exactly as NumPy writes it.
//!
//! Anything else, damage and a failing disk included, gives `None`: the general reader then reads
//! the file or says what is wrong with it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use flate2::read::DeflateDecoder;

use crate::zip::{self, Member, number, require};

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
    let member = find_member(page, tail_start, member)?;

    let mut header = [0; zip::LOCAL_HEADER];
    file.read_exact_at(&mut header, member.offset as u64).ok()?;
    let start = member.offset + zip::content_start(&header)?;
    require(start + member.stored_size <= size)?;
    file.seek(SeekFrom::Start(start as u64)).ok()?;
    let stored = file.take(member.stored_size as u64);
    if member.is_deflated {
        read_rows(DeflateDecoder::new(stored), member.size, most, most_bytes)
    } else {
        read_rows(stored, member.size, most, most_bytes)
    }
}

fn read_rows(mut array: impl Read, size: usize, most: usize, most_bytes: usize) -> Option<Rows> {
    let mut start = [0; 10];
    array.read_exact(&mut start).ok()?;
    let mut header = vec![0; number::<2>(start.strip_prefix(b"\x93NUMPY\x01\x00")?, 0)?];
    require(header.len() < PAGE)?;
    array.read_exact(&mut header).ok()?;
    let (dtype, item_size, mut shape) = parse_header(str::from_utf8(&header).ok()?)?;

    let bytes_of = |shape: &[usize]| shape.iter().try_fold(item_size, |n, &m| n.checked_mul(m));
    require(bytes_of(&shape)? == size.checked_sub(start.len() + header.len())?)?;
    shape[0] = shape[0].min(most);
    let length = bytes_of(&shape).filter(|length| (1..=most_bytes).contains(length))?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length).ok()?;
    require(array.take(length as u64).read_to_end(&mut bytes).ok()? == length)?;
    let dtype = dtype.to_owned();
    Some(Rows {
        dtype,
        shape,
        bytes,
    })
}

/// `tail` must hold the whole directory.
fn find_member<'file>(tail: &'file [u8], tail_start: usize, name: &str) -> Option<Member<'file>> {
    let (members, name) = (zip::members(tail, tail_start)?, name.as_bytes());
    require(members.iter().all(|each| each.name != name))?;
    (members.into_iter()).rfind(|each| each.name.strip_suffix(b".npy") == Some(name))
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
