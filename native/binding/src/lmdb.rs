//! Reading LMDB files. Damage raises `ValueError`, and a failing disk `OSError`.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process;
use std::sync::Mutex;

use numpy::{PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::exceptions::{PyIndexError, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use shardpipe_core::lmdb::Store;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<LmdbFile>()
}

#[pyclass(frozen, module = "shardpipe._native")]
struct LmdbFile(Store);

#[pymethods]
impl LmdbFile {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| Store::open(&path)).map(Self).map_err(raise)
    }

    fn entries(&self) -> u64 {
        self.0.entries()
    }

    fn keys_ending(&self, py: Python<'_>, suffix: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        py.detach(|| self.0.keys_ending(suffix)).map_err(raise)
    }

    fn get(&self, py: Python<'_>, keys: Vec<PyBackedBytes>) -> PyResult<Vec<Option<Vec<u8>>>> {
        let mut cursor = self.0.cursor();
        let values: io::Result<_> = py.detach(|| keys.iter().map(|key| cursor.get(key)).collect());
        values.map_err(raise)
    }

    fn read_rows(
        &self,
        py: Python<'_>,
        keys: Vec<PyBackedBytes>,
        slots: Vec<usize>,
        mut table: PyReadwriteArray2<'_, u8>,
        threads: usize,
    ) -> PyResult<()> {
        let (rows, width) = (table.shape()[0], table.shape()[1]);
        if slots.iter().any(|&slot| slot >= rows) {
            return Err(PyIndexError::new_err("slot outside the table"));
        }
        let helpers = helpers(py, threads.saturating_sub(1));
        let (bytes, mut cursor) = (table.as_slice_mut()?, self.0.cursor());
        py.detach(|| {
            let mut pairs = keys.iter().zip(slots);
            pairs.try_for_each(|(key, at)| {
                cursor.read_into(key, &mut bytes[at * width..][..width], helpers)
            })
        })
        .map_err(raise)
    }
}

/// A pool of so many threads. It stays, since starting one takes as long as copying a megabyte.
///
/// Pools are kept by process id, as a forked child has none of its parent's threads. The lock is
/// taken only under the GIL, so never while Python forks.
fn helpers(_: Python<'_>, count: usize) -> Option<&'static ThreadPool> {
    static POOLS: Mutex<BTreeMap<(u32, usize), &ThreadPool>> = Mutex::new(BTreeMap::new());
    if count == 0 {
        return None;
    }
    Some(match POOLS.lock().ok()?.entry((process::id(), count)) {
        Entry::Occupied(known) => known.get(),
        Entry::Vacant(place) => {
            let pool = ThreadPoolBuilder::new().num_threads(count).build().ok()?;
            place.insert(Box::leak(Box::new(pool)))
        }
    })
}

fn raise(error: io::Error) -> PyErr {
    match (error.kind(), error.raw_os_error()) {
        (_, Some(code)) => PyOSError::new_err((code, error.to_string())),
        (ErrorKind::InvalidData, _) => PyValueError::new_err(error.to_string()),
        _ => error.into(),
    }
}
