//! Arrays of integers that are made of pieces, each copied from another array or counted.

use crate::vectors::with_widest_vectors;

/// Integers of any type that token ids are kept in.
#[derive(Clone, Copy)]
pub enum Ids<'a> {
    U16(&'a [u16]),
    I16(&'a [i16]),
    U32(&'a [u32]),
    I32(&'a [i32]),
    I64(&'a [i64]),
}

#[derive(Clone, Copy)]
pub enum Piece<'a> {
    Copied(Ids<'a>),
    Counted { first: i64, step: i64, size: usize },
}

/// Pieces end to end. Any `head` takes the place of the first value of each.
pub struct Pieces<'a> {
    pieces: Vec<Piece<'a>>,
    ends: Vec<usize>,
    head: Option<i64>,
}

/// Applies an expression to the slice within, whatever its type.
macro_rules! with_slice {
    ($ids:expr, |$slice:ident, $variant:pat_param| $body:expr) => {
        with_slice!($ids, $slice, $variant, $body, U16 I16 U32 I32 I64)
    };
    ($ids:expr, $slice:ident, $variant:pat_param, $body:expr, $($name:ident)*) => {
        match $ids {
            $(Ids::$name($slice) => {
                let $variant = Ids::$name;
                $body
            })*
        }
    };
}

impl Ids<'_> {
    /// `size` of them, from `start` on.
    pub fn part(self, start: usize, size: usize) -> Option<Self> {
        with_slice!(self, |ids, same| ids.get(start..)?.get(..size).map(same))
    }
}

impl Piece<'_> {
    fn size(&self) -> usize {
        match *self {
            Self::Copied(ids) => with_slice!(ids, |ids, _| ids.len()),
            Self::Counted { size, .. } => size,
        }
    }

    #[inline(always)]
    fn fill<const WIDTH: usize>(&self, skipped: usize, output: &mut [[u8; WIDTH]]) {
        match *self {
            Self::Copied(ids) => with_slice!(ids, |ids, _| copy(&ids[skipped..], output)),
            Self::Counted { first, step, .. } => {
                let mut value = first.wrapping_add(step.wrapping_mul(skipped as i64));
                for slot in output {
                    *slot = low_bytes(value);
                    value = value.wrapping_add(step);
                }
            }
        }
    }
}

impl<'a> Pieces<'a> {
    /// `None` if they are longer together than an array can be.
    pub fn new(pieces: Vec<Piece<'a>>, head: Option<i64>) -> Option<Self> {
        let mut end = 0_usize;
        let ends = pieces.iter().map(|piece| {
            end = end.checked_add(piece.size())?;
            Some(end)
        });
        let ends = ends.collect::<Option<_>>()?;
        Some(Self { pieces, ends, head })
    }

    pub fn size(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Fills `output` with the values from `start` on, as integers of `WIDTH` bytes.
    ///
    /// Returns `None` unless there are so many.
    pub fn fill<const WIDTH: usize>(&self, start: usize, output: &mut [u8]) -> Option<()> {
        let (output, []) = output.as_chunks_mut::<WIDTH>() else {
            return None;
        };
        if start.checked_add(output.len())? > self.size() {
            return None;
        }
        with_widest_vectors(
            #[inline(always)]
            || self.fill_in_turn(start, output),
        );
        Some(())
    }

    /// `fill`, for a row of a batch.
    pub fn widen(&self, start: usize, output: &mut [i64]) -> Option<()> {
        self.fill::<8>(start, bytemuck::cast_slice_mut(output))
    }

    #[inline(always)]
    fn fill_in_turn<const WIDTH: usize>(&self, mut at: usize, mut rest: &mut [[u8; WIDTH]]) {
        let mut number = self.ends.partition_point(|&end| end <= at);
        while !rest.is_empty() {
            let (piece, left) = (&self.pieces[number], self.ends[number] - at);
            let (part, later) = rest.split_at_mut(left.min(rest.len()));
            let skipped = piece.size() - left;
            piece.fill(skipped, part);
            if let (0, Some(head), Some(slot)) = (skipped, self.head, part.first_mut()) {
                *slot = low_bytes(head);
            }
            (at, number, rest) = (at + left, number + 1, later);
        }
    }
}

#[inline(always)]
fn copy<Id: Copy + Into<i64>, const WIDTH: usize>(ids: &[Id], output: &mut [[u8; WIDTH]]) {
    for (&id, slot) in ids.iter().zip(output) {
        *slot = low_bytes(id.into());
    }
}

#[inline(always)]
fn low_bytes<const WIDTH: usize>(value: i64) -> [u8; WIDTH] {
    let mut bytes = [0; WIDTH];
    bytes.copy_from_slice(&value.to_le_bytes()[..WIDTH]);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counted(first: i64, size: usize) -> Piece<'static> {
        let step = 1;
        Piece::Counted { first, step, size }
    }

    #[test]
    fn any_span_of_the_pieces_can_be_made() {
        let copied = Piece::Copied(Ids::U16(&[7, 8, 9]));
        let pieces = vec![counted(-1, 2), counted(5, 0), copied, counted(4, 1)];
        for (head, all) in [(None, [255, 0, 7, 8, 9, 4]), (Some(3), [3, 0, 3, 8, 9, 3])] {
            let pieces = Pieces::new(pieces.clone(), head).unwrap();
            for (start, stop) in (0..=6).flat_map(|stop| (0..=stop).map(move |at| (at, stop))) {
                let mut output = vec![0; stop - start];
                pieces.fill::<1>(start, &mut output).unwrap();
                assert_eq!(output, all[start..stop]);
            }
        }
    }

    #[test]
    fn a_span_past_the_end_is_refused() {
        let pieces = Pieces::new(vec![counted(0, 3)], None).unwrap();
        assert_eq!(pieces.fill::<2>(1, &mut [0; 6]), None);
        assert_eq!(pieces.fill::<2>(usize::MAX, &mut [0; 2]), None);
        assert_eq!(pieces.fill::<2>(0, &mut [0; 3]), None);
        assert!(Pieces::new(vec![counted(0, usize::MAX); 2], None).is_none());
    }
}
