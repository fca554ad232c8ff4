//! Spreads texts over scoped threads and gathers their ids into one array, in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::thread;

use crate::error::Result;
use crate::frame::Frame;
use crate::pages;

/// Small enough that a job's ids are still in the CPU's cache when they are gathered.
const JOB_BYTES: usize = 32 << 10;
/// With more finished jobs than this, threads wait for the gathering to catch up.
const MOST_WAITING: usize = 256;
/// `malloc` recycles buffers up to this size. Larger ones are fresh pages every time.
const RECYCLED_BYTES: usize = 16 << 20;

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

/// The ids of some texts with no frame round them, and where each text's end.
#[derive(Default)]
pub struct Bare {
    pub ids: Vec<u32>,
    pub ends: Vec<usize>,
}

impl<T: Id> Rows<T> {
    fn with_capacity(ids: usize) -> Self {
        Self {
            ids: Vec::with_capacity(ids),
            offsets: vec![0],
            truncated: vec![],
        }
    }

    fn append(&mut self, other: &Rows<u32>) {
        let base = self.ids.len() as i64;
        self.ids.extend(other.ids.iter().map(|&id| T::narrow(id)));
        (self.offsets).extend(other.offsets[1..].iter().map(|end| base + end));
        self.truncated.extend(&other.truncated);
    }
}

impl Rows<u32> {
    fn fill(&mut self, bare: &Bare, frame: &Frame) {
        self.ids.clear();
        self.offsets.truncate(1);
        self.truncated.clear();
        let mut done = 0;
        for &end in &bare.ends {
            let start = self.ids.len();
            self.ids.extend(&frame.opening);
            self.ids.extend(&bare.ids[done..end]);
            self.truncated.push(frame.close(&mut self.ids, start));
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
}

struct Output<T> {
    rows: Result<Rows<T>>,
    next_job: usize,
}

/// Apart from the output, so that no thread waits while another faults its pages in.
#[derive(Default)]
struct Done {
    waiting: BTreeMap<usize, Result<Rows<u32>>>,
    spare: Vec<Rows<u32>>,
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
    let mut output = jobs.output.into_inner().expect("no worker panicked");
    output.gather(&jobs.done);
    let mut rows = output.rows?;
    match is_recycled(&rows.ids) {
        // Shrunk in place, it would not be: `malloc` goes by the sizes that it has seen freed.
        true => rows.ids = rows.ids.to_vec(),
        false => rows.ids.shrink_to_fit(),
    }
    Ok(rows)
}

fn is_recycled<T>(buffer: &Vec<T>) -> bool {
    buffer.capacity() * size_of::<T>() <= RECYCLED_BYTES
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
        if !is_recycled(&rows.ids) {
            pages::prefer_huge(rows.ids.spare_capacity_mut());
        }
        let output = Output {
            rows: Ok(rows),
            next_job: 0,
        };
        Self {
            ranges,
            claimed: AtomicUsize::new(0),
            done: Mutex::default(),
            output: Mutex::new(output),
        }
    }

    /// Claims jobs until none is left. `encode` adds the ids of the texts with given indices.
    pub fn work(
        &self,
        frame: &Frame,
        mut encode: impl FnMut(Range<usize>, &mut Bare) -> Result<()>,
    ) {
        let mut bare = Bare::default();
        loop {
            let job = self.claimed.fetch_add(1, Relaxed);
            let Some(texts) = self.ranges.get(job).cloned() else {
                return;
            };
            bare.ids.clear();
            bare.ends.clear();
            let outcome = encode(texts, &mut bare).map(|()| {
                let spare = locked(&self.done).spare.pop();
                let mut rows = spare.unwrap_or_else(|| Rows::with_capacity(0));
                rows.fill(&bare, frame);
                rows
            });
            if outcome.is_err() {
                self.claimed.store(self.ranges.len(), Relaxed);
            }
            let mut done = locked(&self.done);
            done.waiting.insert(job, outcome);
            let is_behind = done.waiting.len() > MOST_WAITING;
            drop(done);
            if is_behind {
                locked(&self.output).gather(&self.done);
            } else if let Ok(mut output) = self.output.try_lock() {
                output.gather(&self.done);
            }
        }
    }
}

impl<T: Id> Output<T> {
    /// Appends every job whose turn has come.
    fn gather(&mut self, done: &Mutex<Done>) {
        while let Ok(all) = &mut self.rows {
            let next = locked(done).waiting.remove(&self.next_job);
            match next {
                None => return,
                Some(Err(error)) => self.rows = Err(error),
                Some(Ok(rows)) => {
                    all.append(&rows);
                    locked(done).spare.push(rows);
                }
            }
            self.next_job += 1;
        }
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no worker panicked")
}
