//! Turns JSON Lines whose objects all have the same keys into columns.
//!
//! Only strings are decoded here. Other values are handed on as JSON, for the caller's parser to
//! check and read, so that numbers mean exactly what they mean to it.

#[cfg(target_arch = "x86_64")]
mod avx2;

use wide::u8x64;

/// The values of one key.
pub enum Values {
    /// Strings and nulls, in Arrow's layout.
    Text {
        bytes: Vec<u8>,
        offsets: Vec<i32>,
        is_valid: Vec<bool>,
    },
    /// The values as they were written, with commas between them.
    Json(Vec<u8>),
}

pub struct Column<'a> {
    /// The key as it was written, quotes included.
    pub key: &'a [u8],
    pub values: Values,
}

#[derive(Default)]
pub struct Table<'a> {
    pub columns: Vec<Column<'a>>,
    /// Each row's line, counting from 0. Blank lines have no row.
    pub lines: Vec<i64>,
}

/// `None` unless each line that is not blank is an object with the keys of the first, in order.
pub fn to_columns(data: &[u8], max_depth: usize) -> Option<Table<'_>> {
    i32::try_from(data.len()).ok()?;
    simdutf8::basic::from_utf8(data).ok()?;
    let mut scanner = Scanner { data, at: 0 };
    let mut table = Table::default();
    for line in 0.. {
        if scanner.peek() == Some(b'{') {
            table.push_row(&mut scanner, max_depth)?;
            table.lines.push(line);
            if table.lines.len() == 1 {
                table.make_room(scanner.at, data.len());
            }
        }
        if scanner.peek().is_none() {
            break;
        }
        scanner.expect(b'\n')?;
    }
    Some(table)
}

/// Whether arrays and objects nest deeper than `max_depth`. `data` need not be valid JSON.
pub fn is_too_deep(data: &[u8], max_depth: usize) -> bool {
    let (mut at, mut depth) = (0, 0_usize);
    while let Some(&byte) = data.get(at) {
        at += 1;
        match byte {
            b'[' | b'{' if depth == max_depth => return true,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => at = string_end(data, at).unwrap_or(data.len()),
            _ => {}
        }
    }
    false
}

impl<'a> Table<'a> {
    /// A text that is most of the first row may be most of the data. Growing would copy it often.
    fn make_room(&mut self, first_row_bytes: usize, data_bytes: usize) {
        for column in &mut self.columns {
            if let Values::Text { bytes, .. } = &mut column.values
                && bytes.len() > first_row_bytes / 2
            {
                bytes.reserve_exact(data_bytes - first_row_bytes + WINDOW);
            }
        }
    }

    fn push_row(&mut self, scanner: &mut Scanner<'a>, max_depth: usize) -> Option<()> {
        let mut keys = 0;
        while keys == 0 || scanner.peek()? != b'}' {
            scanner.expect(if keys == 0 { b'{' } else { b',' })?;
            let key = scanner.key()?;
            scanner.expect(b':')?;
            if self.lines.is_empty() {
                let values = Values::starting_with(scanner.peek()?);
                self.columns.push(Column { key, values });
            }
            let column = self.columns.get_mut(keys).filter(|it| it.key == key)?;
            column.values.push(scanner, max_depth)?;
            keys += 1;
        }
        scanner.expect(b'}')?;
        (keys == self.columns.len()).then_some(())
    }
}

impl Values {
    fn starting_with(byte: u8) -> Self {
        match byte {
            b'"' => Self::Text {
                bytes: Vec::new(),
                offsets: vec![0],
                is_valid: Vec::new(),
            },
            _ => Self::Json(Vec::new()),
        }
    }

    fn push(&mut self, scanner: &mut Scanner, max_depth: usize) -> Option<()> {
        match self {
            Self::Text {
                bytes,
                offsets,
                is_valid,
            } => {
                let is_string = scanner.peek()? == b'"';
                if is_string {
                    scanner.unescape(bytes)?;
                } else {
                    scanner.literal(b"null")?;
                }
                is_valid.push(is_string);
                offsets.push(bytes.len() as i32);
            }
            Self::Json(bytes) => {
                if !bytes.is_empty() {
                    bytes.push(b',');
                }
                bytes.extend_from_slice(scanner.value(max_depth)?);
            }
        }
        Some(())
    }
}

struct Scanner<'a> {
    data: &'a [u8],
    at: usize,
}

impl<'a> Scanner<'a> {
    /// The next byte that is not a blank. A newline is no blank: it ends the record.
    fn peek(&mut self) -> Option<u8> {
        while matches!(self.data.get(self.at)?, b' ' | b'\t' | b'\r') {
            self.at += 1;
        }
        Some(self.data[self.at])
    }

    fn take(&mut self) -> Option<u8> {
        self.at += 1;
        self.data.get(self.at - 1).copied()
    }

    fn expect(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.at += 1)
    }

    fn literal(&mut self, text: &[u8]) -> Option<()> {
        (self.data[self.at..].starts_with(text)).then(|| self.at += text.len())
    }

    fn key(&mut self) -> Option<&'a [u8]> {
        self.expect(b'"')?;
        let start = self.at - 1;
        self.at = string_end(self.data, self.at)?;
        Some(&self.data[start..self.at])
    }

    /// All up to the comma or brace that ends an object's member.
    fn value(&mut self, max_depth: usize) -> Option<&'a [u8]> {
        self.peek()?;
        let (start, mut depth) = (self.at, 1);
        loop {
            match self.take()? {
                b',' | b']' | b'}' if depth == 1 => break,
                b'[' | b'{' if depth < max_depth => depth += 1,
                b']' | b'}' => depth -= 1,
                b'"' => self.at = string_end(self.data, self.at)?,
                b'[' | b'{' | b'\n' => return None,
                _ => {}
            }
        }
        self.at -= 1;
        (self.at > start).then(|| &self.data[start..self.at])
    }

    /// The special bytes of a window are found at once, so that no search waits for the last.
    fn unescape(&mut self, out: &mut Vec<u8>) -> Option<()> {
        self.expect(b'"')?;
        loop {
            let start = self.at;
            let mut specials = special_bytes(&self.data[start..]);
            while specials != 0 {
                self.copy_until(start + specials.trailing_zeros() as usize, out);
                match self.take()? {
                    b'"' => return Some(()),
                    b'\\' => self.escape(out)?,
                    _ => return None,
                }
                specials &= u64::MAX.unbounded_shl((self.at - start) as u32);
            }
            self.copy_until(self.at.max(start + WINDOW), out);
            self.at += unescape_plain_text(&self.data[self.at..], out);
        }
    }

    /// Copying a whole window and trimming is faster than a copy of the right length.
    #[inline(always)]
    fn copy_until(&mut self, end: usize, out: &mut Vec<u8>) {
        let len = out.len() + (end - self.at);
        match self.data[self.at..].first_chunk::<WINDOW>() {
            Some(window) => out.extend_from_slice(window),
            None => out.extend(&self.data[self.at..]),
        }
        out.truncate(len);
        self.at = end;
    }

    #[inline(always)]
    fn escape(&mut self, out: &mut Vec<u8>) -> Option<()> {
        match self.take()? {
            b'u' => out.extend_from_slice(self.character()?.encode_utf8(&mut [0; 4]).as_bytes()),
            letter => out.push(ESCAPED[usize::from(letter)]?),
        }
        Some(())
    }

    /// `None` for a lone surrogate, which UTF-8 cannot hold.
    fn character(&mut self) -> Option<char> {
        let unit = self.hex()?;
        char::from_u32(unit.into()).or_else(|| {
            self.literal(b"\\u")?;
            char::decode_utf16([unit, self.hex()?]).next()?.ok()
        })
    }

    fn hex(&mut self) -> Option<u16> {
        (0..4).try_fold(0, |unit, _| {
            Some(unit << 4 | char::from(self.take()?).to_digit(16)? as u16)
        })
    }
}

const WINDOW: usize = 64;

/// What a backslash and a letter stand for. A `match` would be mispredicted all the time.
static ESCAPED: [Option<u8>; 256] = {
    let (letters, meanings) = (b"ntrbf\"\\/", b"\n\t\r\x08\x0c\"\\/");
    let (mut table, mut at) = ([None; 256], 0);
    while at < letters.len() {
        table[letters[at] as usize] = Some(meanings[at]);
        at += 1;
    }
    table
};

/// Decodes whole windows in which each special byte begins an escape of one letter, and returns
/// how many bytes it has read. Such are most of a long text.
fn unescape_plain_text(data: &[u8], out: &mut Vec<u8>) -> usize {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
        // SAFETY: the processor has both features.
        return unsafe { avx2::unescape_plain_text(data, out) };
    }
    unescape_one_by_one(data, out)
}

fn unescape_one_by_one(data: &[u8], out: &mut Vec<u8>) -> usize {
    let (mut read, mut decoded) = (0, [0; 2 * WINDOW + 1]);
    while let Some(input) = data[read..].first_chunk::<{ 2 * WINDOW + 1 }>() {
        let (mut specials, mut from, mut to) = (special_bytes(input), 0, 0);
        while specials != 0 {
            let at = specials.trailing_zeros() as usize;
            let (b'\\', Some(meaning)) = (input[at], ESCAPED[usize::from(input[at + 1])]) else {
                return read;
            };
            decoded[to..to + WINDOW].copy_from_slice(&input[from..from + WINDOW]);
            to += at - from;
            decoded[to] = meaning;
            (from, to, specials) = (at + 2, to + 1, specials & !(3 << at));
        }
        decoded[to..to + WINDOW].copy_from_slice(&input[from..from + WINDOW]);
        let length = out.len() + to + WINDOW.saturating_sub(from);
        out.extend_from_slice(&decoded[..WINDOW]);
        out.truncate(length);
        read += from.max(WINDOW);
    }
    read
}

/// A bit for each quote, backslash or control character in the first window, or past the end.
#[inline(always)]
fn special_bytes(data: &[u8]) -> u64 {
    let padded = || std::array::from_fn(|at| data.get(at).copied().unwrap_or(0));
    let window = u8x64::from_array(data.first_chunk().copied().unwrap_or_else(padded));
    let is = |byte| window.simd_eq(u8x64::splat(byte));
    (is(b'"') | is(b'\\') | window.simd_le(u8x64::splat(0x1F))).to_bitmask()
}

/// The position after the quote that closes a string, or `None` if its line ends first.
fn string_end(data: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at += special_bytes(data.get(at..)?).trailing_zeros() as usize;
        match data.get(at)? {
            b'"' => return Some(at + 1),
            b'\n' => return None,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_text_decodes_at_least_up_to_the_window_of_its_first_rare_escape() {
        let plain = [
            (r"\\", "\\"),
            (r"\n", "\n"),
            ("n", "n"),
            (r"\t", "\t"),
            (r#"\""#, "\""),
            ("t", "t"),
            (r"\r", "\r"),
            (r"\/", "/"),
            ("r/u", "r/u"),
            ("\u{7f}", "\u{7f}"),
            ("Ü", "Ü"),
        ];
        let mut draws = (0..).map(crate::permutation::splitmix64);
        let mut below = |limit: usize| draws.next().unwrap() as usize % limit;
        for _ in 0..3000 {
            let (mut json, mut text, mut ends) = (vec![], vec![], vec![(0, 0)]);
            let (kinds, gap) = (1 + below(plain.len()), [1, 1, 9, 200][below(4)]);
            while json.len() < 600 {
                let filler = std::iter::repeat_n(("x", "x"), below(gap));
                for (written, meant) in filler.chain([plain[below(kinds)]]) {
                    json.extend(written.bytes());
                    text.extend(meant.bytes());
                    let inside = (1..written.len()).filter(|_| written == meant);
                    ends.extend(inside.map(|back| (json.len() - back, text.len() - back)));
                    ends.push((json.len(), text.len()));
                }
            }
            let stop = json.len();
            json.extend(["\"", "\n", "\u{1f}", r"\u0041", r"\x", "\\\t"][below(6)].bytes());
            json.extend([b'x'; 200]);
            for unescape in [unescape_plain_text, unescape_one_by_one] {
                let mut out = vec![];
                let read = unescape(&json, &mut out);
                assert!(ends.contains(&(read, out.len())) && text.starts_with(&out));
                assert!(read + WINDOW >= stop, "{read} of {stop}");
            }
        }
    }
}
