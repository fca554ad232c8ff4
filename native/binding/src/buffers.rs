//! Arrays whose memory is used again once Python lets go of them.
//!
//! `malloc` hands freed batches back to the kernel, and faulting their pages in again takes several
//! times as long as filling them.

use std::collections::VecDeque;
use std::mem;
use std::sync::Mutex;

use numpy::PyArray1;
use numpy::ndarray::ArrayViewMut1;
use pyo3::prelude::*;

/// Smaller buffers are cheap to allocate, and larger ones are rare and get huge pages from NumPy.
const RECYCLED_WORDS: std::ops::RangeInclusive<usize> = 1 << 12..=1 << 20;
/// The size of a cache line. AMD copies from a page to a few bytes past one at half speed.
const ALIGNMENT: usize = 64;
const MOST_SPARE_WORDS: usize = 6 << 20;
/// Widening these takes less time than getting the GIL back from another thread.
pub const IDS_UNDER_THE_GIL: usize = 1 << 17;

/// Locked only under the GIL, so never while Python forks.
static SPARE: Mutex<VecDeque<Vec<i64>>> = Mutex::new(VecDeque::new());

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(recycled_words, module)?)
}

#[pyclass(module = "shardpipe._native")]
struct Buffer(Vec<i64>);

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Ok(mut spare) = SPARE.lock() {
            spare.push_back(mem::take(&mut self.0));
            let mut words: usize = spare.iter().map(Vec::len).sum();
            while words > MOST_SPARE_WORDS {
                words -= spare.pop_front().map_or(words, |oldest| oldest.len());
            }
        }
    }
}

/// The latest spare buffer that fits, since it is the likeliest to be in the CPU's cache.
fn spare_buffer(words: usize) -> Option<Vec<i64>> {
    let mut spare = SPARE.lock().ok()?;
    let fits = |buffer: &Vec<i64>| (words..=words + words / 4).contains(&buffer.len());
    let position = spare.iter().rposition(fits)?;
    spare.remove(position)
}

/// An int64 array that may hold anything, like `numpy.empty`.
#[pyfunction]
pub fn recycled_words(py: Python<'_>, words: usize) -> PyResult<Bound<'_, PyArray1<i64>>> {
    if !RECYCLED_WORDS.contains(&words) {
        let empty = py.import("numpy")?.getattr("empty")?;
        return Ok(empty.call1((words, "int64"))?.cast_into()?);
    }
    let padded = words + ALIGNMENT / size_of::<i64>();
    let mut buffer = spare_buffer(padded).unwrap_or_else(|| match padded {
        ..IDS_UNDER_THE_GIL => vec![0; padded],
        _ => py.detach(|| vec![0; padded]),
    });
    let skipped = buffer.as_ptr().align_offset(ALIGNMENT);
    let start = buffer[skipped..][..words].as_mut_ptr();
    let owner = Bound::new(py, Buffer(buffer))?.into_any();
    // SAFETY: the array keeps its owner alive, which leaves the buffer alone until it is dropped.
    Ok(unsafe { PyArray1::borrow_from_array(&ArrayViewMut1::from_shape_ptr(words, start), owner) })
}
