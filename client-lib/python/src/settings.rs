//! How to open a link.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rdmux_client::{Config, Options, RingSize, TlsClient, TlsFiles};
use rdmux_transport::{TlsChecks, TlsPolicy};

use crate::errors;

/// All of a link's settings but its address. The certificates are read once, here.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Settings(Options);

#[pymethods]
impl Settings {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    #[pyo3(signature = (*, ring_size=None, source=None, tos=None, valkey_memlock=None, side_address=None, ssl_ca_certs=None, ssl_certfile=None, ssl_keyfile=None, ssl_server_name=None, authorities=None, checks_authority=true, checks_name=true, needs_tls13=false))]
    fn new(
        ring_size: Option<u64>,
        source: Option<&str>,
        tos: Option<u8>,
        valkey_memlock: Option<Bound<'_, PyAny>>,
        side_address: Option<&str>,
        ssl_ca_certs: Option<PathBuf>,
        ssl_certfile: Option<PathBuf>,
        ssl_keyfile: Option<PathBuf>,
        ssl_server_name: Option<&str>,
        authorities: Option<String>,
        checks_authority: bool,
        checks_name: bool,
        needs_tls13: bool,
    ) -> PyResult<Self> {
        let (mut options, mut files) = (Options::default(), TlsFiles::default());
        if let Some(bytes) = ring_size {
            options.ring_size = RingSize::new(bytes)
                .ok_or_else(|| invalid("ring_size is in bytes, from 4 KiB to 64 MiB"))?;
        }
        options.source = source
            .map(str::parse)
            .transpose()
            .map_err(|_| invalid("source must be an IP address"))?;
        options.tos = tos;
        if let Some(limit) = valkey_memlock {
            options.valkey_memlock = (limit.to_string().parse())
                .map_err(|error| invalid(format!("valkey_memlock: {error}")))?;
        }
        options.side_address = (side_address.map(str::parse).transpose())
            .map_err(|error| invalid(format!("side_address: {error}")))?;
        (files.ca, files.certificate, files.key) = (ssl_ca_certs, ssl_certfile, ssl_keyfile);
        let checks = match (checks_authority, checks_name) {
            (true, true) => TlsChecks::All,
            (true, false) => TlsChecks::Authority,
            (false, _) => TlsChecks::None,
        };
        let policy = TlsPolicy {
            authorities,
            checks,
            needs_tls13,
        };
        if files != TlsFiles::default()
            || policy != TlsPolicy::default()
            || ssl_server_name.is_some()
        {
            let client =
                TlsClient::load_with(&files, &policy).and_then(|client| match ssl_server_name {
                    Some(name) => client.with_server_name(name),
                    None => Ok(client),
                });
            options.tls_client = Some(client.map_err(invalid)?);
        }
        Ok(Self(options))
    }
}

impl Settings {
    pub(crate) fn config(&self, url: &str, connect_timeout: Option<f64>) -> PyResult<Config> {
        let mut config: Config = url.parse().map_err(invalid)?;
        if self.0.tls_client.is_some() && !config.address.is_encrypted() {
            return Err(invalid(
                "the ssl_ options need an encrypted URL, such as rediss:// or rdma+tls://",
            ));
        }
        // As in redis-py, the URL's options override the others.
        let from_url = std::mem::replace(&mut config.link, self.0.clone());
        if url.contains("valkey_memlock=") {
            config.link.valkey_memlock = from_url.valkey_memlock;
        }
        config.link.side_address = from_url.side_address.or(config.link.side_address);
        config.link.connect_timeout = duration(connect_timeout)?.unwrap_or(Duration::MAX);
        config.set_interrupt(errors::is_interrupted);
        Ok(config)
    }
}

/// `None` is no limit.
pub(crate) fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds @ 0.0..) => Ok(Duration::try_from_secs_f64(seconds).ok()),
        Some(_) => Err(invalid(
            "a timeout is a number of seconds that is not negative, or None",
        )),
        None => Ok(None),
    }
}

fn invalid(reason: impl ToString) -> PyErr {
    PyValueError::new_err(reason.to_string())
}
