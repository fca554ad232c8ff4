//! How Parquet stores integers: seven bits a byte, or in runs that are repeated or bit-packed.

pub fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = 1 + bytes.iter().take(10).position(|byte| byte >> 7 == 0)?;
    let groups = bytes.split_off(..length)?.iter().rev();
    Some(groups.fold(0, |high, low| high << 7 | u64::from(low & 127)))
}

/// The first `count` numbers of `width` bits, from the runs of the hybrid encoding.
pub fn runs(mut bytes: &[u8], width: usize, count: usize) -> Option<Vec<u32>> {
    let mut numbers = Vec::with_capacity(count);
    let mask = u32::try_from((1_u64 << width.min(63)) - 1).ok()?;
    while let left @ 1.. = count - numbers.len() {
        let head = u32::try_from(varint(&mut bytes)?).ok()? as usize;
        match (head & 1, head >> 1) {
            (_, 0) => return None,
            (0, repeats) => {
                let number = little_endian(bytes.split_off(..width.div_ceil(8))?) as u32;
                (number <= mask).then_some(())?;
                numbers.resize(numbers.len() + repeats.min(left), number);
            }
            (_, eights) => {
                let packed = bytes.split_off(..eights * width)?;
                let starts = (0..left.min(8 * eights)).map(|at| at * width);
                let bits = starts.map(|bit| little_endian(&packed[bit / 8..]) >> (bit % 8));
                numbers.extend(bits.map(|bits| bits as u32 & mask));
            }
        }
    }
    Some(numbers)
}

/// Five bytes hold 32 bits, at whichever bit those start.
fn little_endian(bytes: &[u8]) -> u64 {
    let bytes = bytes.iter().take(5).rev();
    bytes.fold(0, |high, &low| high << 8 | u64::from(low))
}
