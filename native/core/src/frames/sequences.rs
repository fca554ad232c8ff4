//! Writes matches as the sequences of a zstd block, as in section 3.1.1.3.2 of RFC 8878.
//!
//! libzstd can be handed matches, but coding them one at a time takes it longer than finding them.

use super::fse::{BYTES, BitWriter, Table};
use super::matches::Match;
use crate::vectors::with_widest_vectors;

/// The fields of a sequence, in the order of their tables.
const LITERALS: usize = 0;
const OFFSET: usize = 1;
const LENGTH: usize = 2;
/// The most that the format allows for each.
const STATE_BITS: [u32; 3] = [9, 8, 9];
/// Says that each field brings a table of its own.
const OWN_TABLES: u64 = 0b1010_1000;
/// From each of these lengths on, a code stands for twice as many. After the last, every code does.
const LITERALS_STEPS: [u32; 5] = [16, 24, 32, 48, 64];
const LENGTH_STEPS: [u32; 6] = [32, 40, 48, 64, 96, 128];
/// A match's length is stored less this, and its offset plus this.
const BIAS: u32 = 3;
/// So many fit in one flush with the bits of three states. It takes a very long match after very
/// many literals to need more.
const MOST_EXTRA_BITS: u32 = 30;
const MOST_HEADER_BYTES: usize = 512;

/// Each field is a code for a range of values, and extra bits for the value within that range.
#[derive(Clone, Copy, Default)]
struct Sequence {
    /// From the lowest byte on, the code of each field and then how many bits `extra` has.
    codes: u32,
    extra: u32,
}

#[derive(Default)]
pub struct Sequences {
    sequences: Vec<Sequence>,
    section: Vec<u8>,
}

impl Sequences {
    /// The block's section of sequences, unless there is none or one has too many extra bits.
    pub fn encode<const WIDTH: usize>(&mut self, matches: &[Match]) -> Option<&[u8]> {
        if self.sequences.len() < matches.len() {
            self.sequences.resize(matches.len(), Sequence::default());
            self.section
                .resize(MOST_HEADER_BYTES + matches.len() * size_of::<u64>(), 0);
        }
        let sequences = &mut self.sequences[..matches.len()];
        let highest_codes = with_widest_vectors(
            #[inline(always)]
            || {
                let mut highest = 0;
                for (sequence, found) in sequences.iter_mut().zip(matches) {
                    *sequence = Sequence::new(found, WIDTH as u32);
                    highest = sequence.codes.max(highest);
                }
                highest
            },
        );
        if matches.is_empty() || highest_codes >> 24 > MOST_EXTRA_BITS {
            return None;
        }
        let mut counts = [[0; BYTES]; 3];
        for sequence in &*sequences {
            (0..3).for_each(|field| counts[field][sequence.byte(field)] += 1);
        }
        let tables = std::array::from_fn(|field| Table::new(&counts[field], STATE_BITS[field]));
        let header = write_header(matches.len(), &tables, &mut self.section);
        let body = with_widest_vectors(
            #[inline(always)]
            || write_body(sequences, &tables, &mut self.section[header..]),
        );
        Some(&self.section[..header + body])
    }
}

/// A match is two ids or more, so a frame has too few for the count to need a third byte.
fn write_header(count: usize, tables: &[Table; 3], room: &mut [u8]) -> usize {
    let mut bits = BitWriter::new(room);
    match count {
        ..128 => bits.add(count as u64, 8),
        _ => bits.add((0x8000 | count as u16).swap_bytes().into(), 16),
    }
    bits.add(OWN_TABLES, 8);
    tables.iter().for_each(|table| table.describe(&mut bits));
    bits.pad()
}

/// A decoder reads the bits backwards from the last one that is set, so they begin at the end.
#[inline(always)]
fn write_body(sequences: &[Sequence], tables: &[Table; 3], room: &mut [u8]) -> usize {
    let (last, others) = sequences.split_last().expect("there is a match");
    let mut states: [u32; 3] = std::array::from_fn(|field| tables[field].begin(last.byte(field)));
    let mut bits = BitWriter::new(room);
    last.add_extra(&mut bits);
    for sequence in others.iter().rev() {
        for field in [OFFSET, LENGTH, LITERALS] {
            tables[field].encode(sequence.byte(field), &mut states[field], &mut bits);
        }
        sequence.add_extra(&mut bits);
    }
    for field in [LENGTH, OFFSET, LITERALS] {
        tables[field].end(states[field], &mut bits);
    }
    bits.add(1, 1);
    bits.pad()
}

impl Sequence {
    /// It has no branch and no table, so that the compiler makes eight at a time.
    #[inline(always)]
    fn new(found: &Match, id_bytes: u32) -> Self {
        let bytes = |from: u16, to: u16| (u32::from(to) - u32::from(from)) * id_bytes;
        let literals = bytes(found.literals, found.start);
        let offset = bytes(found.source, found.start) + BIAS;
        let length = bytes(found.start, found.end) - BIAS;
        let (literals_code, literals_bits) = code_of(literals, LITERALS_STEPS);
        let (length_code, length_bits) = code_of(length, LENGTH_STEPS);
        let (offset_bits, both_bits) = (log2(offset), literals_bits + length_bits);
        let low = |value: u32, bits: u32| value & !u32::MAX.unbounded_shl(bits);
        Self {
            codes: literals_code
                | offset_bits << 8
                | length_code << 16
                | (both_bits + offset_bits) << 24,
            extra: low(literals, literals_bits)
                | low(length, length_bits).unbounded_shl(literals_bits)
                | low(offset, offset_bits).unbounded_shl(both_bits),
        }
    }

    #[inline(always)]
    fn byte(&self, at: usize) -> usize {
        self.codes.to_le_bytes()[at].into()
    }

    #[inline(always)]
    fn add_extra(&self, bits: &mut BitWriter) {
        bits.add(self.extra.into(), self.codes >> 24);
        bits.flush();
    }
}

/// The code of a length, and how many extra bits it has.
#[inline(always)]
fn code_of<const N: usize>(length: u32, steps: [u32; N]) -> (u32, u32) {
    let (mut code, mut bits, mut base) = (length, 0, 0);
    for (&step, width) in steps[..N - 1].iter().zip(1..) {
        base += step >> width;
        code = code.min(base + (length >> width));
        bits += u32::from(length as i32 >= step as i32);
    }
    let last = steps[N - 1];
    match (length as i32) < last as i32 {
        true => (code, bits),
        false => (
            base + (last >> (N - 1)) + log2(length) - last.ilog2(),
            log2(length),
        ),
    }
}

/// AVX2 counts no leading zeros, but it makes floats, and their exponent says the same.
#[inline(always)]
fn log2(value: u32) -> u32 {
    ((value as i32 as f32).to_bits() >> 23).wrapping_sub(127)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The extra bits are those of the RFC's two tables, in which each range follows the last.
    #[test]
    fn every_length_gets_the_code_of_its_range() {
        fn check<const N: usize>(steps: [u32; N], plain: usize, bits: &[u32]) {
            let bits = std::iter::repeat_n(0, plain)
                .chain(bits.iter().copied())
                .chain(7..=16);
            let expected = (0..)
                .zip(bits)
                .flat_map(|both| std::iter::repeat_n(both, 1 << both.1));
            assert!(expected.eq((0..1 << 17).map(|length| code_of(length, steps))));
        }
        check(LITERALS_STEPS, 16, &[1, 1, 1, 1, 2, 2, 3, 3, 4, 6]);
        check(LENGTH_STEPS, 32, &[1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5]);
    }
}
