//! The entropy code of zstd's sequences, as in section 4.1 of RFC 8878.

/// zstd has at most 53 codes for a field.
const SYMBOLS: usize = 64;
/// A table with a place for any byte needs no check of the index.
pub const BYTES: usize = 256;
const MOST_STATES: usize = 512;

/// Bits from the lowest on. At most 63 may wait to be flushed, and a flush leaves at most 7.
pub struct BitWriter<'a> {
    room: &'a mut [u8],
    written: usize,
    waiting: u64,
    count: u32,
}

impl<'a> BitWriter<'a> {
    /// `room` needs eight bytes more than are written.
    pub fn new(room: &'a mut [u8]) -> Self {
        Self {
            room,
            written: 0,
            waiting: 0,
            count: 0,
        }
    }

    #[inline(always)]
    pub fn add(&mut self, value: u64, count: u32) {
        self.waiting |= value << self.count;
        self.count += count;
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        self.room[self.written..self.written + 8].copy_from_slice(&self.waiting.to_le_bytes());
        self.written += self.count as usize / 8;
        self.waiting >>= self.count & 56;
        self.count %= 8;
    }

    /// Fills the last byte with zeros, and returns how many bytes are written.
    #[inline(always)]
    pub fn pad(&mut self) -> usize {
        self.flush();
        self.written += usize::from(self.count > 0);
        (self.waiting, self.count) = (0, 0);
        self.written
    }
}

/// Each symbol has a share of the states, by how often it occurs. A state is numbered from
/// `2^log` on, so that shedding its low bits leaves a number between a share and twice that.
pub struct Table {
    log: u32,
    shares: [u32; SYMBOLS],
    /// With a state added, the upper half says how many bits that state sheds for the symbol.
    shedding: [u32; BYTES],
    /// With what is left of a state added, the place of the next one in `states`.
    places: [u32; BYTES],
    states: [u16; MOST_STATES],
}

impl Table {
    pub fn new(counts: &[u32; BYTES], log: u32) -> Self {
        let (size, shares) = (1 << log, shares_of(&counts[..SYMBOLS], 1 << log));
        let (mut owners, mut at) = ([0_u8; MOST_STATES], 0);
        let (mut shedding, mut places, mut free) = ([0; BYTES], [0; BYTES], [0; BYTES]);
        let mut taken = 0_u32;
        for (symbol, share) in shares.into_iter().enumerate() {
            for _ in 0..share {
                owners[at] = symbol as u8;
                at = (at + size / 2 + size / 8 + 3) & (size - 1);
            }
            let most_bits = log - (share.max(2) - 1).ilog2();
            shedding[symbol] = (most_bits << 16) - (share << most_bits);
            (places[symbol], free[symbol]) = (taken.wrapping_sub(share), taken as usize);
            taken += share;
        }
        let mut states = [0; MOST_STATES];
        for (state, owner) in (size..2 * size).zip(owners.map(usize::from)) {
            states[free[owner]] = state as u16;
            free[owner] += 1;
        }
        Self {
            log,
            shares,
            shedding,
            places,
            states,
        }
    }

    /// Writes the shares, from which a decoder builds its table.
    pub fn describe(&self, bits: &mut BitWriter) {
        bits.add((self.log - 5).into(), 4);
        let (mut shares, mut most) = (self.shares.iter().peekable(), (1_u64 << self.log) + 1);
        while let Some(&share) = shares.next().filter(|_| most > 1) {
            // The values that `most` leaves unused let the small ones do with a bit less.
            let (value, width) = (u64::from(share) + 1, most.ilog2());
            let unused = (2 << width) - 1 - most;
            match value {
                _ if value < unused => bits.add(value, width),
                _ if value < 1 << width => bits.add(value, width + 1),
                _ => bits.add(value + unused, width + 1),
            }
            most -= u64::from(share);
            let mut more_zeros = if share == 0 { 3 } else { 0 };
            while more_zeros == 3 {
                more_zeros = (0..3).map_while(|_| shares.next_if_eq(&&0)).count();
                bits.add(more_zeros as u64, 2);
            }
            bits.flush();
        }
        bits.pad();
    }

    /// The state to begin with, for the symbol that is decoded last.
    pub fn begin(&self, symbol: usize) -> u32 {
        self.states[self.places[symbol].wrapping_add(self.shares[symbol]) as usize].into()
    }

    #[inline(always)]
    pub fn encode(&self, symbol: usize, state: &mut u32, bits: &mut BitWriter) {
        let shed = (*state + self.shedding[symbol]) >> 16;
        let left = *state >> shed;
        bits.add((*state - (left << shed)).into(), shed);
        let place = left.wrapping_add(self.places[symbol]);
        *state = self.states[place as usize % MOST_STATES].into();
    }

    #[inline(always)]
    pub fn end(&self, state: u32, bits: &mut BitWriter) {
        bits.add((state - (1 << self.log)).into(), self.log);
    }
}

/// They add up to `total`. The first two symbols always have one, since a table needs two.
fn shares_of(counts: &[u32], total: u32) -> [u32; SYMBOLS] {
    let is_used = |symbol: usize| u32::from(counts[symbol] > 0 || symbol < 2);
    let spare = total - (0..SYMBOLS).map(is_used).sum::<u32>();
    let all: u32 = counts.iter().sum();
    let mut shares = std::array::from_fn(|symbol| is_used(symbol) + counts[symbol] * spare / all);
    let commonest = (0..SYMBOLS)
        .max_by_key(|&symbol| counts[symbol])
        .unwrap_or(0);
    shares[commonest] += total - shares.iter().sum::<u32>();
    shares
}
