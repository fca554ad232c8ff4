//! Independent zstd frames, each with a checksum of its content.

mod fse;
mod matches;
mod sequences;
mod token_frame;

use std::cell::RefCell;
use std::io::Cursor;
use std::sync::Mutex;
use std::{io, thread};

use zstd::bulk::Compressor;
use zstd::zstd_safe::{self, DCtx};

use token_frame::TokenCompressor;

/// Up to this level, a search among whole ids is faster than zstd's and finds as much.
const LAST_QUICK_LEVEL: i32 = 3;
/// Fewer frames than this are not worth starting a thread for.
const FRAMES_PER_THREAD: usize = 8;

/// A new one has tables to allocate and clear. Nothing waits for this lock, which a fork may copy.
static SPARE_COMPRESSORS: Mutex<Vec<(Compressor<'static>, TokenCompressor)>> =
    Mutex::new(Vec::new());

#[derive(Clone, Copy)]
pub struct Settings {
    pub frame_bytes: usize,
    pub id_bytes: usize,
    pub level: i32,
}

/// Frames end to end, and the size of each.
pub struct Frames {
    pub bytes: Vec<u8>,
    pub sizes: Vec<i64>,
}

/// One frame for every `frame_bytes` of `data`. The bytes do not depend on `threads`.
pub fn compress(data: &[u8], settings: Settings, threads: usize) -> io::Result<Frames> {
    let frame_bytes = settings.frame_bytes;
    if frame_bytes == 0 {
        return Err(io::Error::other("a frame cannot be empty"));
    }
    let frames = data.len().div_ceil(frame_bytes);
    let threads = threads.min(frames / FRAMES_PER_THREAD).max(1);
    let mut batches = data.chunks(frames.div_ceil(threads).max(1) * frame_bytes);
    let own_batch = batches.next().unwrap_or_default();
    thread::scope(|scope| {
        let others: Vec<_> = batches
            .map(|batch| scope.spawn(move || compress_in_turn(batch, settings)))
            .collect();
        let mut all = compress_in_turn(own_batch, settings)?;
        for other in others {
            let compressed =
                (other.join()).map_err(|_| io::Error::other("a zstd thread died"))??;
            all.bytes.extend(compressed.bytes);
            all.sizes.extend(compressed.sizes);
        }
        Ok(all)
    })
}

fn compress_in_turn(data: &[u8], settings: Settings) -> io::Result<Frames> {
    let Settings {
        frame_bytes,
        id_bytes,
        level,
    } = settings;
    let spare = SPARE_COMPRESSORS
        .try_lock()
        .ok()
        .and_then(|mut all| all.pop());
    let (mut compressor, mut quick) = match spare {
        Some(spare) => spare,
        None => (Compressor::default(), TokenCompressor::new()?),
    };
    compressor.set_compression_level(level)?;
    compressor.include_checksum(true)?;
    let room = |content: &[u8]| zstd_safe::compress_bound(content.len());
    let mut bytes = Cursor::new(Vec::with_capacity(data.chunks(frame_bytes).map(room).sum()));
    let mut sizes = vec![];
    for content in data.chunks(frame_bytes) {
        let (start, is_quick) = (bytes.position(), (1..=LAST_QUICK_LEVEL).contains(&level));
        if !is_quick || quick.compress(content, id_bytes, bytes.get_mut()).is_none() {
            compressor.compress_to_buffer(content, &mut bytes)?;
        }
        bytes.set_position(bytes.get_ref().len() as u64);
        sizes.push((bytes.position() - start) as i64);
    }
    if let Ok(mut all) = SPARE_COMPRESSORS.try_lock() {
        all.push((compressor, quick));
    }
    let bytes = bytes.into_inner();
    Ok(Frames { bytes, sizes })
}

/// Decodes `frame`, which must hold exactly as many bytes as `content`.
pub fn decode(frame: &[u8], content: &mut [u8]) -> Result<(), &'static str> {
    thread_local! {
        static CONTEXT: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
    }
    match CONTEXT.with_borrow_mut(|context| context.decompress(content, frame)) {
        Ok(size) if size == content.len() => Ok(()),
        Ok(_) => Err("it is shorter than the index says"),
        Err(code) => Err(zstd_safe::get_error_name(code)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_bytes(frame_bytes: usize, level: i32) -> Settings {
        let id_bytes = 1;
        Settings {
            frame_bytes,
            id_bytes,
            level,
        }
    }

    /// New ids between repeats of every length and distance.
    fn ids(seed: u64, id_bytes: usize) -> Vec<u8> {
        let mut draws = (seed << 32..).map(crate::permutation::splitmix64);
        let mut below = |limit: usize| draws.next().unwrap() as usize % limit;
        let (count, vocabulary) = (below(100_000), [30, 200, 20_000, 60_000][below(4)]);
        let (most_new, most_repeated) = (2 << below(12), 2 << below(13));
        let mut ids = vec![0];
        while ids.len() < count {
            let (new, repeated) = (
                below(most_new) >> below(8),
                below(most_repeated) >> below(12),
            );
            (0..new).for_each(|_| ids.push(below(vocabulary)));
            let distance = 1 + below(ids.len()) % (1 << below(17));
            (0..repeated).for_each(|_| ids.push(ids[ids.len() - distance]));
        }
        let bytes = |id: usize| id.to_le_bytes().into_iter().take(id_bytes);
        ids.into_iter().flat_map(bytes).collect()
    }

    #[test]
    fn frames_of_ids_decode_and_depend_on_their_ids_alone() {
        let mut found_here = 0;
        for (seed, id_bytes) in (0..400).zip([2, 4].into_iter().cycle()) {
            let (data, frame_bytes, level) = (ids(seed, id_bytes), id_bytes << 15, 3);
            let settings = Settings {
                frame_bytes,
                id_bytes,
                level,
            };
            let Frames { bytes, sizes } = compress(&data, settings, 1).unwrap();
            let mut rest = &bytes[..];
            for (content, size) in data.chunks(frame_bytes).zip(sizes) {
                let frame = rest.split_off(..size as usize).unwrap();
                let mut decoded = vec![0; content.len()];
                decode(frame, &mut decoded).unwrap();
                assert!(decoded == content, "seed {seed}");
                let mut alone = Vec::with_capacity(2 * frame_bytes);
                if let Some(()) = TokenCompressor::new()
                    .unwrap()
                    .compress(content, id_bytes, &mut alone)
                {
                    assert!(alone == frame, "seed {seed}");
                    found_here += 1;
                }
            }
        }
        assert!(found_here > 150, "{found_here}");
    }

    #[test]
    fn a_single_match_of_any_length_at_any_place_decodes() {
        let mut compressor = TokenCompressor::new().unwrap();
        let (mut found_here, mut decoded) = (0, vec![0; 1 << 17]);
        let sizes = || (1..40).chain((6..15).flat_map(|bits| [(1 << bits) - 1, 1 << bits]));
        for (start, length) in sizes().zip(sizes().rev()).chain(sizes().zip(sizes())) {
            for (start, distance) in [(start + 8, 8), (start + 8, start + 8), (16_300, 999)] {
                let mut ids = Vec::from_iter(0..1_u32 << 15);
                (start..start + length)
                    .filter(|&at| at < 1 << 15)
                    .for_each(|at| ids[at] = ids[at - distance]);
                let (content, mut frame) = (bytemuck::cast_slice(&ids), vec![]);
                if compressor.compress(content, 4, &mut frame).is_some() {
                    decode(&frame, &mut decoded).unwrap();
                    assert!(decoded == content, "{start} {length} {distance}");
                    found_here += 1;
                }
            }
        }
        assert!(found_here > 200, "{found_here}");
    }

    fn sample() -> Vec<u8> {
        (0..5000_u32).map(|at| (at * at % 251) as u8).collect()
    }

    #[test]
    fn threads_do_not_change_the_bytes() {
        let [one, many] =
            [1, 5].map(|threads| compress(&sample(), of_bytes(64, 3), threads).unwrap());
        assert_eq!(one.sizes.len(), 79);
        assert_eq!((one.bytes, one.sizes), (many.bytes, many.sizes));
    }

    #[test]
    fn a_used_compressor_gives_the_bytes_of_a_new_one() {
        let data = Vec::from_iter((0..200_000_u64).map(|at| (at * at / 4001 % 23) as u8));
        for (level, frame_bytes) in [(3, 65536), (19, 30_000), (1, 65536), (3, 999), (3, 65536)] {
            let frames = data.chunks(frame_bytes).flat_map(|content| {
                let mut compressor = Compressor::new(level).unwrap();
                compressor.include_checksum(true).unwrap();
                compressor.compress(content).unwrap()
            });
            assert!(
                frames.eq(compress(&data, of_bytes(frame_bytes, level), 1)
                    .unwrap()
                    .bytes)
            );
        }
    }

    #[test]
    fn a_frame_of_another_size_is_refused() {
        let frame = compress(&sample(), of_bytes(5000, 3), 1).unwrap().bytes;
        assert!(decode(&frame, &mut [0; 5000]).is_ok());
        assert!(decode(&frame, &mut [0; 4999]).is_err());
        assert!(decode(&frame, &mut [0; 5001]).is_err());
    }
}
