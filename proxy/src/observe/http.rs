//! `--metrics`: one request on one connection, on a thread of its own.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::{Observer, metrics};
use crate::report::Detail;

const MAX_REQUEST: usize = 16 << 10;
const MAX_HEADERS: usize = 128;

/// How long a caller has to send its request, and to take each part of the answer.
const TIMEOUT: Duration = Duration::from_secs(5);

const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";
const STUCK: &str = "a worker thread does not answer\n";

/// Whether these bytes can be answered, if only with an error.
pub(crate) fn is_whole_request(bytes: &[u8]) -> bool {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    httparse::Request::new(&mut headers).parse(bytes) != Ok(httparse::Status::Partial)
}

pub(crate) fn serve(mut stream: TcpStream, observer: &Observer) -> io::Result<()> {
    let (status, body, is_head) = match read_request(&mut stream)? {
        Some((method, path)) if method == "GET" || method == "HEAD" => {
            let (status, body) = answer(path.split('?').next().unwrap_or(""), observer);
            (status, body, method == "HEAD")
        }
        Some(_) => ("405 Method Not Allowed", "use GET\n".into(), false),
        None => ("400 Bad Request", "this is an HTTP port\n".into(), false),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if is_head { "" } else { &body }
    );
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.write_all(response.as_bytes())
}

/// The method and the path, or `None` if the request is malformed or too long.
fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut buffer, mut length) = (vec![0; MAX_REQUEST], 0);
    let deadline = Instant::now() + TIMEOUT;
    while length < MAX_REQUEST {
        // A time of zero is refused, which ends the wait too.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match stream.read(&mut buffer[length..])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => length += count,
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..length]) {
            Ok(httparse::Status::Partial) => {}
            Ok(_) => {
                return Ok(request
                    .method
                    .zip(request.path)
                    .map(|(m, p)| (m.into(), p.into())));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}

fn answer(path: &str, observer: &Observer) -> (&'static str, String) {
    let (status, text) = match path {
        "/metrics" | "/healthz" => match observer.reports(Detail::Totals) {
            None => (UNAVAILABLE, STUCK),
            Some(_) if path == "/healthz" => (OK, "ok\n"),
            Some(reports) => return (OK, metrics::render(observer, &reports)),
        },
        "/readyz" if observer.is_stopping() => (UNAVAILABLE, "stopping\n"),
        "/readyz" if observer.routes.is_ready() => (OK, "ready\n"),
        "/readyz" => (UNAVAILABLE, "the server does not answer; see the log\n"),
        _ => (
            "404 Not Found",
            "the pages are /metrics, /healthz and /readyz\n",
        ),
    };
    (status, text.into())
}
