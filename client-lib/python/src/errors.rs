//! Failures, as Python's exceptions.

use std::cell::Cell;

use pyo3::call::PyCallArgs;
use pyo3::exceptions::{PyKeyboardInterrupt, PyValueError};
use pyo3::prelude::*;
use rdmux_client::{Address, Error, TransportError};

thread_local! {
    /// What a signal's handler raised while this thread was in a call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs the handlers of any signals that have come, and says whether one has raised an exception.
pub(crate) fn is_interrupted() -> bool {
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    let is_raised = raised.is_some();
    RAISED.set(raised);
    is_raised
}

/// The exception that redis-py would raise for a failed call to the server at `address`.
pub(crate) fn of(py: Python<'_>, address: &Address, error: Error) -> PyErr {
    let text = format!("{address}: {}", with_our_options(&error));
    match error {
        Error::Interrupted => RAISED
            .take()
            .unwrap_or_else(|| PyKeyboardInterrupt::new_err(())),
        Error::Url(_) => PyValueError::new_err(text),
        Error::Server(reply) => make(py, "from_reply", (reply,)),
        Error::Setup(reply) => make(py, "from_refusal", (reply,)),
        Error::Timeout(_) | Error::Connect(TransportError::TimedOut(_)) => {
            make(py, "TimeoutError", (text,))
        }
        Error::Reply(_) => make(py, "InvalidResponse", (text,)),
        _ => make(py, "ConnectionError", (text,)),
    }
}

/// The transport's messages name the command's flags.
pub(crate) fn with_our_options(error: &impl ToString) -> String {
    let names = [
        ("--valkey-memlock", "valkey_memlock"),
        ("--side-upstream", "side_address"),
        ("--upstream-ca", "ssl_ca_certs"),
        ("--upstream-cert", "ssl_certfile"),
        ("--upstream-key", "ssl_keyfile"),
        ("--upstream-server-name", "ssl_server_name"),
    ];
    (names.iter()).fold(error.to_string(), |text, (flag, option)| {
        text.replace(flag, option)
    })
}

pub(crate) fn bad_buffer(py: Python<'_>, message: &str) -> PyErr {
    make(py, "BadBufferError", (message,))
}

pub(crate) fn buffer_too_small(py: Python<'_>, key: &[u8], size: usize) -> PyErr {
    make(py, "BufferTooSmallError", (key, size))
}

fn make<'py>(py: Python<'py>, name: &str, arguments: impl PyCallArgs<'py>) -> PyErr {
    let made = py
        .import("rdmux._errors")
        .and_then(|it| it.call_method1(name, arguments));
    made.map_or_else(|failure| failure, PyErr::from_value)
}
