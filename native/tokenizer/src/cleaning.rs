//! Drops byte order marks and control characters, unifies line ends and trims.

use wide::u8x32;

use crate::cpu::padded;
use crate::error::{Result, as_text};

const BOM: char = '\u{feff}';

/// Returns the cleaned texts end to end, and their offsets.
pub fn clean(texts: &[&[u8]]) -> Result<(Vec<u8>, Vec<i64>)> {
    let mut data = Vec::with_capacity(texts.iter().map(|text| text.len()).sum());
    let mut offsets = Vec::with_capacity(texts.len() + 1);
    offsets.push(0);
    for (index, text) in texts.iter().enumerate() {
        clean_into(as_text(text).map_err(|e| e.in_text(index))?, &mut data);
        offsets.push(data.len() as i64);
    }
    Ok((data, offsets))
}

fn clean_into(text: &str, out: &mut Vec<u8>) {
    let text = text.trim_matches(|c: char| c.is_whitespace() || is_dropped(c));
    let bytes = text.as_bytes();
    let mut copied = 0;
    for block in (0..bytes.len()).step_by(32) {
        let mut suspects = suspects(&bytes[block..]);
        while suspects != 0 {
            let at = block + suspects.trailing_zeros() as usize;
            suspects &= suspects - 1;
            let Some(c) = text.get(at..).and_then(|rest| rest.chars().next()) else {
                break;
            };
            if is_dropped(c) {
                out.extend_from_slice(&bytes[copied..at]);
                copied = at + c.len_utf8();
                if c == '\r' && bytes.get(copied) != Some(&b'\n') {
                    out.push(b'\n');
                }
            }
        }
    }
    out.extend_from_slice(&bytes[copied..]);
}

fn is_dropped(c: char) -> bool {
    c == BOM || c.is_control() && c != '\t' && c != '\n'
}

/// A bit for each of the first 32 bytes that may begin a character to drop.
#[inline]
fn suspects(bytes: &[u8]) -> u32 {
    let block = u8x32::from_array(padded(bytes));
    let is = |byte| block.simd_eq(u8x32::splat(byte));
    let control = block.simd_le(u8x32::splat(0x1F)) & !(is(b'\t') | is(b'\n'));
    (control | is(0x7F) | is(0xC2) | is(0xEF)).to_bitmask()
}
