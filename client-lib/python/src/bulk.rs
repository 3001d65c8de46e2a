//! The engine for batches of large values, as `_engine.py` calls it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rdmux_client::internal::{self, Answer, Failure, Request, Source, Target};
use rdmux_client::{Address, Error};

use crate::buffer::Buffer;
use crate::doorbell::Doorbell;
use crate::errors;
use crate::settings::{Settings, duration};

/// How often a call that waits runs the handlers of signals.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

/// For each key, the buffers that together hold its value.
type Values<'py> = Vec<Vec<Bound<'py, PyAny>>>;

#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Engine {
    engine: internal::Engine,
    address: Address,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        url: &str,
        settings: &Settings,
        links: usize,
        connect_timeout: Option<f64>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let mut config = settings.config(url, connect_timeout)?;
        (config.max_links, config.reply_timeout) = (links, duration(timeout)?);
        Ok(Self {
            address: config.address.clone(),
            engine: internal::Engine::new(config),
        })
    }

    fn submit<'py>(
        &self,
        py: Python<'py>,
        kind: &str,
        keys: Vec<PyBackedBytes>,
        values: Values<'py>,
        seconds: Option<i64>,
        doorbell: Option<&Doorbell>,
    ) -> PyResult<Batch> {
        let keys = keys.iter().map(|key| key.to_vec());
        let requests = match kind {
            "get" | "fill" => (keys.zip(targets(py, &values)?))
                .map(|(key, room)| Request::get(key, room, kind == "fill"))
                .collect(),
            "set" => (keys.zip(&values))
                .map(|(key, value)| Ok(Request::set(key, sources(value)?, seconds)))
                .collect::<PyResult<_>>()?,
            "exists" => keys.map(Request::exists).collect(),
            "delete" => keys.map(Request::delete).collect(),
            "probe" => vec![Request::probe()],
            _ => return Err(PyValueError::new_err("there is no such kind of batch")),
        };
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        let ring = doorbell.map(|it| it.ringer(number));
        let (running, end) = mpsc::channel();
        let batch = self.engine.submit(requests, move || {
            drop(running);
            ring.into_iter().for_each(|ring| ring());
        });
        Ok(Batch {
            batch: batch.map_err(|error| errors::of(py, &self.address, error))?,
            number,
            end: Mutex::new(end),
            address: self.address.clone(),
            is_get: kind == "get",
        })
    }
}

fn targets(py: Python<'_>, values: &Values<'_>) -> PyResult<Vec<Vec<Target>>> {
    let buffers = Buffer::borrow_all_mut(py, values.iter().flatten())?;
    let mut buffers = buffers.into_iter().map(|it| Box::new(it) as Target);
    Ok(values
        .iter()
        .map(|it| buffers.by_ref().take(it.len()).collect())
        .collect())
}

fn sources(value: &[Bound<'_, PyAny>]) -> PyResult<Vec<Source>> {
    value
        .iter()
        .map(|it| Ok(Box::new(Buffer::borrow(it)?) as Source))
        .collect()
}

/// It holds its buffers until it is cancelled or dropped.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Batch {
    batch: internal::Batch,
    /// What its doorbell calls it.
    #[pyo3(get)]
    number: u64,
    /// Its sender is dropped when the batch is done.
    end: Mutex<mpsc::Receiver<()>>,
    address: Address,
    is_get: bool,
}

#[pymethods]
impl Batch {
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let wait = || {
            self.end
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .recv_timeout(SIGNAL_CHECK)
        };
        while py.detach(wait) == Err(RecvTimeoutError::Timeout) {
            py.check_signals()?;
        }
        Ok(())
    }

    fn cancel(&self) {
        self.batch.cancel();
    }

    /// For each key, an exception, or else: for `get`, the value's size or `None`; for the other kinds, whether it succeeded.
    fn outcomes(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        let convert = |(key, outcome): (&[u8], Option<&Result<Answer, Failure>>)| match outcome {
            Some(&Ok(Answer::Value(size))) if self.is_get => size.into_py_any(py),
            Some(&Ok(Answer::WrongSize(size))) if self.is_get => {
                errors::buffer_too_small(py, key, size).into_py_any(py)
            }
            Some(Ok(_)) if self.is_get => Ok(py.None()),
            Some(Ok(answer)) => matches!(answer, Answer::Value(_) | Answer::Done).into_py_any(py),
            Some(Err(Failure { address, error })) => {
                errors::of(py, address, error.clone()).into_py_any(py)
            }
            None => errors::of(
                py,
                &self.address,
                Error::Lost("the request was abandoned".into()),
            )
            .into_py_any(py),
        };
        self.batch.outcomes().map(convert).collect()
    }
}
