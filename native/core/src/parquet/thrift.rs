//! The header of a page: a struct in Thrift's compact protocol, of which only integers are kept.

use super::integers::varint;

/// The headers of each kind of page lie in the page's, and their statistics in them.
const DEEPEST: usize = 2;
/// The fields that are read have lower numbers.
const FIELDS: usize = 9;
const TRUE: usize = 1;
const FALSE: usize = 2;
const I32: usize = 5;
const I64: usize = 6;
const BINARY: usize = 8;
const STRUCT: usize = 12;

/// Integers by the field of their struct, which is 0 for the outermost, and by their own.
#[derive(Default)]
pub struct Header([[Option<i64>; FIELDS]; FIELDS]);

impl Header {
    pub fn read(bytes: &mut &[u8]) -> Option<Self> {
        let mut header = Self::default();
        header.read_struct(bytes, 0, 0)?;
        Some(header)
    }

    pub fn get(&self, (owner, field): (usize, usize)) -> Option<i64> {
        self.0[owner][field]
    }

    pub fn size(&self, field: (usize, usize)) -> Option<usize> {
        self.get(field)?.try_into().ok()
    }

    fn read_struct(&mut self, bytes: &mut &[u8], owner: usize, depth: usize) -> Option<()> {
        let mut field = 0;
        loop {
            let byte = usize::from(*bytes.split_off_first()?);
            field += byte >> 4;
            let number = match (byte >> 4, byte & 15) {
                (0, 0) => return Some(()),
                (0, _) => return None,
                (_, TRUE) => 1,
                (_, FALSE) => 0,
                (_, I32 | I64) => {
                    let zigzag = varint(bytes)?;
                    (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)
                }
                (_, BINARY) => {
                    let length = usize::try_from(varint(bytes)?).ok()?;
                    bytes.split_off(..length)?;
                    continue;
                }
                (_, STRUCT) if depth < DEEPEST => {
                    self.read_struct(bytes, field, depth + 1)?;
                    continue;
                }
                _ => return None,
            };
            if depth < DEEPEST && owner < FIELDS && field < FIELDS {
                self.0[owner][field] = Some(number);
            }
        }
    }
}
