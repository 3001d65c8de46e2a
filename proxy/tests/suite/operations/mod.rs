//! What an operator does with it.

mod config;
mod doctor;
pub(crate) mod fallback;
mod login_files;
mod metrics;
pub(crate) mod pause;
pub(crate) mod reload;
mod restart;
mod soak;
mod status;
mod top;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use rdmux_testkit::{Process, Rdmux, run};
use serde_json::Value;

pub(crate) const METRICS: [&str; 2] = ["--metrics", ":0"];

pub(crate) fn rdmux(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdmux"));
    command.args(arguments).env_remove("REDISCLI_AUTH");
    command
}

/// Whether it succeeded, and what it printed.
pub(crate) fn outcome(command: &mut Command) -> (bool, String) {
    let mut process = Process::spawn(command);
    (process.wait().success(), process.output())
}

pub(crate) fn metrics_address(proxy: &Rdmux) -> String {
    let output = proxy.process.output();
    let rest = output.split_once("http://").unwrap().1;
    rest.split('/').next().unwrap().into()
}

/// The status code and the body.
pub(crate) fn get(proxy: &Rdmux, path: &str) -> (u16, String) {
    let (mut stream, mut response) = (
        TcpStream::connect(metrics_address(proxy)).unwrap(),
        String::new(),
    );
    let request = format!("GET {path} HTTP/1.1\r\nHost: rdmux\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    let body = response.split_once("\r\n\r\n").unwrap().1;
    (response[9..12].parse().unwrap(), body.into())
}

/// The value of a series, whose name is given without `rdmux_`.
#[track_caller]
pub(crate) fn metric(proxy: &Rdmux, series: &str) -> f64 {
    let page = get(proxy, "/metrics").1;
    let value = (page.lines()).find_map(|line| line.strip_prefix(&format!("rdmux_{series} ")));
    value.expect(series).parse().unwrap()
}

pub(crate) fn status(process: &Rdmux) -> Value {
    let output = run(&mut rdmux(&["status", "--json", &process.url]), b"");
    serde_json::from_slice::<Value>(&output).unwrap()[0].take()
}
