//! Puts whole documents into rows, and numbers their tokens.

use std::cmp::Reverse;
use std::collections::BTreeSet;

const PADDING: i64 = -1;

/// Items in rows. A row's parts are its items and then its padding, which may be empty.
#[derive(Debug, Default, PartialEq)]
pub struct Layout {
    /// The items, row by row.
    pub order: Vec<i64>,
    /// Where each row begins in `order`, and where the last one ends.
    pub shares: Vec<i64>,
    /// The item of each part, or -1 for padding.
    pub parts: Vec<i64>,
    pub sizes: Vec<i64>,
    /// Each part's number within its row, or -1 for padding.
    pub numbers: Vec<i64>,
}

/// Lays items of these lengths into rows of `size`, by best fit.
pub fn layout(lengths: &[i64], size: i64) -> Layout {
    let rows = best_fit(lengths, size);
    let mut items = Vec::from_iter(0..lengths.len());
    items.sort_unstable_by_key(|&item| (rows[item], item));
    let mut layout = Layout::default();
    layout.shares.push(0);
    for row in items.chunk_by(|&one, &next| rows[one] == rows[next]) {
        let (items, sizes) = (
            row.iter().map(|&x| x as i64),
            row.iter().map(|&x| lengths[x]),
        );
        let padding = sizes.clone().fold(size, i64::saturating_sub);
        layout.order.extend(items.clone());
        layout.shares.push(layout.order.len() as i64);
        layout.parts.extend(items.chain([PADDING]));
        layout.sizes.extend(sizes.chain([padding]));
        layout
            .numbers
            .extend((0..row.len() as i64).chain([PADDING]));
    }
    layout
}

/// The row of each item. Longest first, each goes to the fullest row that has room.
///
/// Rows are numbered by their first item, so that a run does not start with the longest.
fn best_fit(lengths: &[i64], size: i64) -> Vec<i64> {
    let mut items = Vec::from_iter(lengths.iter().map(Reverse).zip(0..));
    items.sort_unstable();
    let shortest = items.last().map_or(0, |(length, _)| *length.0);
    let (mut rooms, mut opened) = (BTreeSet::new(), 0);
    let mut rows = vec![0; lengths.len()];
    for (Reverse(&length), item) in items {
        let fullest = rooms.extract_if((length, 0).., |_| true).next();
        let (room, row) = fullest.unwrap_or((size, opened));
        opened = opened.max(row + 1);
        let left = room.saturating_sub(length);
        if left >= shortest {
            rooms.insert((left, row));
        }
        rows[item] = row;
    }
    let (mut numbers, mut fresh) = (vec![None; opened], 0..);
    let number_of = |row: usize| *numbers[row].get_or_insert_with(|| fresh.next().unwrap_or(0));
    rows.into_iter().map(number_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_goes_to_the_fullest_row_with_room() {
        assert_eq!(best_fit(&[2, 5, 7, 1, 3], 8), [0, 1, 2, 2, 1]);
    }

    #[test]
    fn each_row_ends_with_its_padding() {
        let expected = Layout {
            order: vec![0, 1, 3, 2],
            shares: vec![0, 1, 3, 4],
            parts: vec![0, -1, 1, 3, -1, 2, -1],
            sizes: vec![4, 4, 5, 3, 0, 7, 1],
            numbers: vec![0, -1, 0, 1, -1, 0, -1],
        };
        assert_eq!(layout(&[4, 5, 7, 3], 8), expected);
    }
}
