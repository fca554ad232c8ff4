//! Spreads texts over scoped threads and gathers their ids into one array, in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use crate::error::Result;
use crate::pages;

/// Small enough that a job's ids are still in the CPU's cache when they are gathered.
const JOB_BYTES: usize = 32 << 10;

/// An integer type that ids are stored in. The caller picks one that holds them all.
pub trait Id: Copy + Send {
    fn narrow(id: u32) -> Self;
}

impl Id for u16 {
    fn narrow(id: u32) -> Self {
        id as u16
    }
}

impl Id for u32 {
    fn narrow(id: u32) -> Self {
        id
    }
}

/// Row `i` is `ids[offsets[i]..offsets[i + 1]]`.
#[derive(Debug, PartialEq)]
pub struct Rows<T> {
    pub ids: Vec<T>,
    pub offsets: Vec<i64>,
    pub truncated: Vec<bool>,
}

impl<T: Id> Rows<T> {
    fn with_capacity(ids: usize) -> Self {
        Self {
            ids: Vec::with_capacity(ids),
            offsets: vec![0],
            truncated: vec![],
        }
    }

    pub(crate) fn end_row(&mut self, truncated: bool) {
        self.offsets.push(self.ids.len() as i64);
        self.truncated.push(truncated);
    }

    fn append(&mut self, other: &Rows<u32>) {
        let base = self.ids.len() as i64;
        self.ids.extend(other.ids.iter().map(|&id| T::narrow(id)));
        (self.offsets).extend(other.offsets[1..].iter().map(|end| base + end));
        self.truncated.extend(&other.truncated);
    }
}

/// Runs of texts that threads claim one by one, and the rows of those that are done.
pub struct Jobs<T> {
    ranges: Vec<Range<usize>>,
    claimed: AtomicUsize,
    output: Mutex<Output<T>>,
}

struct Output<T> {
    rows: Result<Rows<T>>,
    next_job: usize,
    waiting: BTreeMap<usize, Result<Rows<u32>>>,
}

/// Calls `worker` on up to `threads` threads; each should call [`Jobs::work`].
pub fn run<T: Id>(
    texts: &[&[u8]],
    threads: usize,
    worker: impl Fn(&Jobs<T>) + Sync,
) -> Result<Rows<T>> {
    let jobs = Jobs::new(texts);
    thread::scope(|scope| {
        for _ in 1..threads.min(jobs.ranges.len()) {
            // Where the system has no thread to spare, the others do its share.
            let _ = thread::Builder::new().spawn_scoped(scope, || worker(&jobs));
        }
        worker(&jobs);
    });
    let mut rows = jobs.output.into_inner().expect("no worker panicked").rows?;
    rows.ids.shrink_to_fit();
    Ok(rows)
}

impl<T: Id> Jobs<T> {
    fn new(texts: &[&[u8]]) -> Self {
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
        pages::prefer_huge(rows.ids.spare_capacity_mut());
        let output = Output {
            rows: Ok(rows),
            next_job: 0,
            waiting: BTreeMap::new(),
        };
        Self {
            ranges,
            claimed: AtomicUsize::new(0),
            output: Mutex::new(output),
        }
    }

    /// Claims jobs until none is left. `encode` adds the row of the text with a given index.
    pub fn work(&self, mut encode: impl FnMut(usize, &mut Rows<u32>) -> Result<()>) {
        let mut spare = None;
        loop {
            let job = self.claimed.fetch_add(1, Relaxed);
            let Some(mut texts) = self.ranges.get(job).cloned() else {
                return;
            };
            let mut rows = spare.unwrap_or_else(|| Rows::with_capacity(JOB_BYTES));
            rows.ids.clear();
            rows.offsets.truncate(1);
            rows.truncated.clear();
            let outcome = texts.try_for_each(|i| encode(i, &mut rows).map_err(|e| e.in_text(i)));
            if outcome.is_err() {
                self.claimed.store(self.ranges.len(), Relaxed);
            }
            let mut output = self.output.lock().expect("no worker panicked");
            spare = output.deliver(job, outcome.map(|()| rows));
        }
    }
}

impl<T: Id> Output<T> {
    /// Appends every job whose turn has come, and returns a buffer that is free again.
    fn deliver(&mut self, job: usize, rows: Result<Rows<u32>>) -> Option<Rows<u32>> {
        self.waiting.insert(job, rows);
        let mut spare = None;
        while let Ok(all) = &mut self.rows
            && let Some(next) = self.waiting.remove(&self.next_job)
        {
            self.next_job += 1;
            match next {
                Ok(rows) => all.append(spare.insert(rows)),
                Err(error) => self.rows = Err(error),
            }
        }
        spare
    }
}
