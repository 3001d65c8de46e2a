//! What `rdmux.Connection` calls. Each method sends one batch, and runs without the GIL.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use rdmux_client::{Address, Command, Error, Frame};

use crate::buffer::Buffer;
use crate::errors;
use crate::settings::{Settings, duration};

type Words = Vec<PyBackedBytes>;

#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Pool {
    links: rdmux_client::Pool,
    address: Address,
}

#[pymethods]
impl Pool {
    #[new]
    fn new(
        py: Python<'_>,
        url: &str,
        settings: &Settings,
        links: usize,
        connect_timeout: Option<f64>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let mut config = settings.config(url, connect_timeout)?;
        (config.max_links, config.reply_timeout) = (links, duration(timeout)?);
        let address = config.address.clone();
        let links = py
            .detach(|| rdmux_client::Pool::open(config))
            .map_err(|it| errors::of(py, &address, it))?;
        Ok(Self { links, address })
    }

    fn fetch(
        &self,
        py: Python<'_>,
        keys: Vec<PyBackedBytes>,
        buffers: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Vec<Option<usize>>> {
        let mut buffers = Buffer::borrow_all_mut(py, &buffers)?;
        let gets = keys.iter().map(|key| [b"GET", &key[..]]);
        let batch = gets.zip(buffers.slices());
        let sizes = py
            .detach(|| self.links.pipeline_into(batch))
            .map_err(|it| errors::of(py, &self.address, it))?;
        let outcomes = sizes.into_iter().zip(&keys).map(|(size, key)| {
            size.map_err(|error| match error {
                Error::BufferTooSmall(size) => errors::buffer_too_small(py, key, size),
                error => errors::of(py, &self.address, error),
            })
        });
        outcomes.collect()
    }

    fn store(
        &self,
        py: Python<'_>,
        commands: Vec<Words>,
        buffers: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let buffers = buffers
            .iter()
            .map(Buffer::borrow)
            .collect::<PyResult<Vec<_>>>()?;
        let batch: Vec<_> = commands
            .iter()
            .map(command)
            .zip(buffers.iter().map(Buffer::bytes))
            .collect();
        let stored = py.detach(|| {
            self.links
                .pipeline_from(batch)?
                .into_iter()
                .try_for_each(|it| success(it).map(drop))
        });
        stored.map_err(|it| errors::of(py, &self.address, it))
    }

    fn count(&self, py: Python<'_>, commands: Vec<Words>) -> PyResult<Vec<i64>> {
        let number = |frame| match success(frame)? {
            Frame::Number { data, .. } => Ok(data),
            _ => Err(Error::Reply("it is not a number".into())),
        };
        let pipeline = commands.iter().map(command).collect();
        let numbers = py.detach(|| {
            self.links
                .pipeline(&pipeline)?
                .into_iter()
                .map(number)
                .collect::<Result<_, _>>()
        });
        numbers.map_err(|it| errors::of(py, &self.address, it))
    }
}

fn command(words: &Words) -> Command {
    words[..].into()
}

fn success(frame: Frame) -> Result<Frame, Error> {
    match frame {
        Frame::SimpleError { data, .. } => Err(Error::Server(data.to_string())),
        Frame::BlobError { data, .. } => Err(Error::Server(String::from_utf8_lossy(&data).into())),
        frame => Ok(frame),
    }
}
