//! Batches of token rows, made as int64 tables straight from where the ids were read.

use std::sync::Arc;

use numpy::prelude::*;
use numpy::{Element, PyArray1, PyArray2, PyReadonlyArray1};
use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use shardpipe_core::pieces::{self, Ids, Piece};

use crate::buffers::{IDS_UNDER_THE_GIL, recycled_words};
use crate::output::Output;

type Numbers<'py> = PyReadonlyArray1<'py, i64>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Pieces>()?;
    module.add_class::<TableMaker>()
}

/// Pieces with the arrays that they point into.
struct Source {
    pieces: pieces::Pieces<'static>,
    _arrays: Vec<Py<PyAny>>,
}

impl Source {
    fn new(
        arrays: Vec<Bound<'_, PyAny>>,
        head: Option<i64>,
        cut: impl FnOnce(&[Ids<'static>]) -> Option<Vec<Piece<'static>>>,
    ) -> PyResult<Arc<Self>> {
        // SAFETY: the source keeps the arrays, and drops them after the pieces.
        let ids = arrays.iter().map(|array| unsafe { ids_of(array) });
        let pieces = cut(&ids.collect::<PyResult<Vec<_>>>()?);
        let pieces = pieces.and_then(|pieces| pieces::Pieces::new(pieces, head));
        Ok(Arc::new(Self {
            pieces: pieces.ok_or_else(out_of_bounds)?,
            _arrays: arrays.into_iter().map(Bound::unbind).collect(),
        }))
    }
}

/// # Safety
///
/// The array must outlive the result.
unsafe fn ids_of(array: &Bound<'_, PyAny>) -> PyResult<Ids<'static>> {
    fn items<Id: Element>(array: &Bound<'_, PyAny>) -> Option<&'static [Id]> {
        let array = array.cast::<PyArray1<Id>>().ok()?;
        // SAFETY: the caller of `ids_of` keeps the array, and NumPy does not move the items of one
        // that is referred to. A column's values are never written once it is made.
        unsafe { Some(&*std::ptr::from_ref(array.as_slice().ok()?)) }
    }
    (items(array).map(Ids::U16))
        .or_else(|| items(array).map(Ids::I16))
        .or_else(|| items(array).map(Ids::U32))
        .or_else(|| items(array).map(Ids::I32))
        .or_else(|| items(array).map(Ids::I64))
        .ok_or_else(|| PyTypeError::new_err("ids must be a contiguous array of integers"))
}

/// Piece i is `sizes[i]` values of `arrays[which[i]]` from `firsts[i]` on. Where `which[i]` is
/// negative, it counts on from `firsts[i]` by `step`.
#[pyclass(frozen, module = "shardpipe._native")]
struct Pieces(Arc<Source>);

#[pymethods]
impl Pieces {
    #[new]
    fn new(
        arrays: Vec<Bound<'_, PyAny>>,
        which: Numbers<'_>,
        firsts: Numbers<'_>,
        sizes: Numbers<'_>,
        step: i64,
        head: Option<i64>,
    ) -> PyResult<Self> {
        let (which, firsts, sizes) = (which.as_slice()?, firsts.as_slice()?, sizes.as_slice()?);
        let source = Source::new(arrays, head, |arrays| {
            let piece = |at: usize| {
                let (first, size) = (*firsts.get(at)?, sizes[at].try_into().ok()?);
                Some(match usize::try_from(*which.get(at)?) {
                    Ok(array) => Piece::Copied(arrays.get(array)?.part(first as usize, size)?),
                    Err(_) => Piece::Counted { first, step, size },
                })
            };
            (0..sizes.len()).map(piece).collect()
        });
        source.map(Self)
    }

    fn __len__(&self) -> usize {
        self.0.pieces.size()
    }

    fn fill(&self, py: Python<'_>, mut output: Output<'_, u8>, item_bytes: usize) -> PyResult<()> {
        let (pieces, output) = (&self.0.pieces, output.items());
        let filled = py.detach(|| match item_bytes {
            1 => pieces.fill::<1>(0, output),
            2 => pieces.fill::<2>(0, output),
            4 => pieces.fill::<4>(0, output),
            8 => pieces.fill::<8>(0, output),
            _ => None,
        });
        filled.ok_or_else(out_of_bounds)
    }
}

/// Rows of `width` ids. Row i begins at `starts[i]` in `sources[which[i]]`, an array or `Pieces`.
///
/// All is checked and borrowed once, since a training loop calls it for each field of each batch.
#[pyclass(frozen, module = "shardpipe._native")]
struct TableMaker {
    sources: Vec<Arc<Source>>,
    rows: Vec<(usize, usize)>,
    width: usize,
}

#[pymethods]
impl TableMaker {
    #[new]
    fn new(
        sources: Vec<Bound<'_, PyAny>>,
        which: Numbers<'_>,
        starts: Numbers<'_>,
        width: usize,
    ) -> PyResult<Self> {
        let source = |each: Bound<'_, PyAny>| match each.cast::<Pieces>() {
            Ok(pieces) => Ok(pieces.get().0.clone()),
            Err(_) => Source::new(vec![each], None, |ids| Some(vec![Piece::Copied(ids[0])])),
        };
        let rows = (which.as_array().into_iter().zip(starts.as_array()))
            .map(|(&source, &start)| (source as usize, start as usize));
        Ok(Self {
            sources: sources.into_iter().map(source).collect::<PyResult<_>>()?,
            rows: rows.collect(),
            width,
        })
    }

    /// The rows from `first` up to `last`, as a new table.
    fn __call__<'py>(
        &self,
        py: Python<'py>,
        first: usize,
        last: usize,
    ) -> PyResult<Bound<'py, PyArray2<i64>>> {
        let rows = self.rows.get(first..last).ok_or_else(out_of_bounds)?;
        let size = (rows.len().checked_mul(self.width)).ok_or_else(out_of_bounds)?;
        let table = recycled_words(py, size)?;
        // SAFETY: nothing else refers to the new array yet.
        let output = unsafe { table.as_slice_mut() }?;
        let mut fill = || {
            let mut pairs = rows.iter().zip(output.chunks_mut(self.width.max(1)));
            pairs.try_for_each(|(&(source, start), row)| {
                self.sources.get(source)?.pieces.widen(start, row)
            })
        };
        let filled = match size {
            ..=IDS_UNDER_THE_GIL => fill(),
            _ => py.detach(fill),
        };
        filled.ok_or_else(out_of_bounds)?;
        table.reshape([rows.len(), self.width])
    }
}

fn out_of_bounds() -> PyErr {
    PyIndexError::new_err("a row lies outside its array")
}
