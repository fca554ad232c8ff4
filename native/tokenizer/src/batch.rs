//! Spreads texts over scoped threads and gathers their ids into one array, in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::thread;

use crate::cpu::at_full_speed;
use crate::error::Result;
use crate::id::Id;
use crate::pages::Prefaulter;
use crate::row_format::RowFormat;

/// Small enough that a job's ids are still in the CPU's cache when they are gathered.
const JOB_BYTES: usize = 32 << 10;
/// `malloc` may serve a buffer up to this size from pages that are mapped already.
const REUSED_BYTES: usize = 16 << 20;
/// With more finished jobs than this, threads wait for the gathering to catch up.
const MOST_WAITING: usize = 256;

/// Row `i` is `ids[offsets[i]..offsets[i + 1]]`.
#[derive(Debug, PartialEq)]
pub struct Rows<T> {
    pub ids: Vec<T>,
    pub offsets: Vec<i64>,
    pub truncated: Vec<bool>,
}

/// The ids of some texts without their special tokens, and where the ids of each text end.
#[derive(Default)]
pub struct Bare {
    pub ids: Vec<u32>,
    pub ends: Vec<usize>,
}

impl Bare {
    /// About how many ids these texts have as rows.
    fn len_as_rows(&self, format: &RowFormat) -> usize {
        let special = format.opening.len() + format.closing().len();
        let starts = [0].iter().chain(&self.ends);
        let lengths = (self.ends.iter().zip(starts)).map(|(end, start)| end - start + special);
        match format.max_length {
            0 => lengths.sum(),
            most => lengths.map(|len| len.min(most)).sum(),
        }
    }
}

impl<T: Id> Rows<T> {
    fn with_capacity(ids: usize) -> Self {
        Self {
            ids: Vec::with_capacity(ids),
            offsets: vec![0],
            truncated: vec![],
        }
    }

    fn append(&mut self, bare: &Bare, format: &RowFormat) {
        let mut done = 0;
        for &end in &bare.ends {
            let start = self.ids.len();
            T::extend(&mut self.ids, &format.opening);
            at_full_speed(
                #[inline(always)]
                |_| T::extend(&mut self.ids, &bare.ids[done..end]),
            );
            self.truncated.push(format.close(&mut self.ids, start));
            self.offsets.push(self.ids.len() as i64);
            done = end;
        }
    }
}

/// Runs of texts that threads claim one by one, and the rows of those that are done.
pub struct Jobs<T> {
    ranges: Vec<Range<usize>>,
    claimed: AtomicUsize,
    done: Mutex<Done>,
    output: Mutex<Output<T>>,
    format: RowFormat,
    /// For the ids, if their pages are fresh.
    prefaulter: Option<Prefaulter>,
}

struct Output<T> {
    rows: Result<Rows<T>>,
    next_job: usize,
}

/// Apart from the output, so that no thread waits while another faults its pages in.
#[derive(Default)]
struct Done {
    waiting: BTreeMap<usize, Result<Bare>>,
    spare: Vec<Bare>,
}

/// Calls `worker` on up to `threads` threads; each should call [`Jobs::work`].
pub fn run<T: Id>(
    texts: &[&[u8]],
    format: &RowFormat,
    threads: usize,
    worker: impl Fn(&Jobs<T>) + Sync,
) -> Result<Rows<T>> {
    let jobs = Jobs::new(texts, format);
    thread::scope(|scope| {
        for _ in 1..threads.min(jobs.ranges.len()) {
            // Where the system has no thread to spare, the others take its jobs.
            let _ = thread::Builder::new().spawn_scoped(scope, || worker(&jobs));
        }
        worker(&jobs);
    });
    let mut output = jobs.output.into_inner().expect("no worker panicked");
    output.gather(&jobs.done, format);
    let mut rows = output.rows?;
    if jobs.prefaulter.is_some() {
        rows.ids.shrink_to_fit();
    } else if rows.ids.len() < rows.ids.capacity() / 3 {
        // Freed whole, the buffer serves the next call. Shrunk, it would need fresh pages. With
        // less room to spare, the copy costs more than it saves.
        rows.ids = rows.ids.clone();
    }
    Ok(rows)
}

impl<T: Id> Jobs<T> {
    fn new(texts: &[&[u8]], format: &RowFormat) -> Self {
        let mut ranges = vec![];
        let (mut start, mut job_bytes, mut all_bytes) = (0, 0, 0);
        for (index, text) in texts.iter().enumerate() {
            job_bytes += text.len() + 1;
            if job_bytes >= JOB_BYTES || index + 1 == texts.len() {
                ranges.push(start..index + 1);
                all_bytes += job_bytes;
                (start, job_bytes) = (index + 1, 0);
            }
        }
        // An id a byte is nearly always enough, and pages that stay untouched cost nothing.
        let mut rows = Rows::with_capacity(all_bytes.min(1 << 30));
        let memory = rows.ids.spare_capacity_mut();
        let is_fresh = size_of_val(memory) > REUSED_BYTES;
        let prefaulter = is_fresh.then(|| Prefaulter::new(memory));
        let output = Output {
            rows: Ok(rows),
            next_job: 0,
        };
        Self {
            ranges,
            claimed: AtomicUsize::new(0),
            done: Mutex::default(),
            output: Mutex::new(output),
            format: format.clone(),
            prefaulter,
        }
    }

    /// Claims jobs until none is left. `encode` adds the ids of the texts with given indices.
    pub fn work(&self, mut encode: impl FnMut(Range<usize>, &mut Bare) -> Result<()>) {
        loop {
            let job = self.claimed.fetch_add(1, Relaxed);
            let Some(texts) = self.ranges.get(job).cloned() else {
                return;
            };
            let mut bare = locked(&self.done).spare.pop().unwrap_or_default();
            bare.ids.clear();
            bare.ends.clear();
            let outcome = encode(texts, &mut bare).map(|()| bare);
            match (&outcome, &self.prefaulter) {
                (Err(_), _) => self.claimed.store(self.ranges.len(), Relaxed),
                (Ok(bare), Some(ids)) => {
                    ids.expect(bare.len_as_rows(&self.format) * size_of::<T>())
                }
                (Ok(_), None) => {}
            }
            let mut done = locked(&self.done);
            done.waiting.insert(job, outcome);
            let is_behind = done.waiting.len() > MOST_WAITING;
            drop(done);
            if is_behind {
                locked(&self.output).gather(&self.done, &self.format);
            } else if let Ok(mut output) = self.output.try_lock() {
                output.gather(&self.done, &self.format);
            }
        }
    }
}

impl<T: Id> Output<T> {
    /// Appends every job whose turn has come.
    fn gather(&mut self, done: &Mutex<Done>, format: &RowFormat) {
        while let Ok(all) = &mut self.rows {
            let next = locked(done).waiting.remove(&self.next_job);
            match next {
                None => return,
                Some(Err(error)) => self.rows = Err(error),
                Some(Ok(bare)) => {
                    all.append(&bare, format);
                    locked(done).spare.push(bare);
                }
            }
            self.next_job += 1;
        }
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no worker panicked")
}
