//! A blocking client that returns replies as their bytes. It shares no code with the product.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::PATIENCE;

/// A TCP connection.
#[derive(Debug)]
pub struct Client(BufReader<TcpStream>);

impl Client {
    /// Connects to a `tcp://` address.
    #[track_caller]
    pub fn connect(url: &str) -> Self {
        Self::try_connect(url).unwrap()
    }

    /// Connects to a `tcp://` address, unless that fails.
    pub fn try_connect(url: &str) -> io::Result<Self> {
        crate::raise_descriptor_limit();
        let stream = TcpStream::connect(url.strip_prefix("tcp://").unwrap())?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// The socket.
    pub fn socket(&self) -> &TcpStream {
        self.0.get_ref()
    }

    /// Sends commands in one write. `;` parts commands, and spaces part arguments.
    #[track_caller]
    pub fn send(&mut self, commands: &str) {
        let words = |command: &str| encode(&command.split_whitespace().collect::<Vec<_>>());
        self.write(&commands.split(';').flat_map(words).collect::<Vec<_>>());
    }

    /// Sends bytes as they are.
    #[track_caller]
    pub fn write(&mut self, bytes: &[u8]) {
        self.socket().write_all(bytes).unwrap();
    }

    /// Sends commands as [`send`](Self::send) does, and returns one reply for each, joined.
    #[track_caller]
    pub fn call(&mut self, commands: &str) -> String {
        self.send(commands);
        let replies: Vec<_> = commands.split(';').map(|_| self.text()).collect();
        replies.concat()
    }

    /// Sends one command whose arguments may be any bytes, and returns its reply.
    #[track_caller]
    pub fn call_with(&mut self, arguments: &[&[u8]]) -> Vec<u8> {
        self.write(&encode(arguments));
        self.reply()
    }

    /// Sends one request as it is, and returns its reply, unless the connection ends first.
    pub fn try_call(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        self.socket().write_all(request)?;
        self.try_reply()
    }

    /// The next reply, as text.
    #[track_caller]
    pub fn text(&mut self) -> String {
        String::from_utf8_lossy(&self.reply()).into_owned()
    }

    /// The next reply, push or attribute.
    #[track_caller]
    pub fn reply(&mut self) -> Vec<u8> {
        self.try_reply().expect("a reply")
    }

    /// The next reply, unless the connection ends first.
    pub fn try_reply(&mut self) -> io::Result<Vec<u8>> {
        let (mut bytes, mut missing) = (Vec::new(), 1);
        while missing > 0 {
            let start = bytes.len();
            self.0.read_until(b'\n', &mut bytes)?;
            let line = bytes[start..]
                .strip_suffix(b"\r\n")
                .ok_or(io::ErrorKind::UnexpectedEof)?;
            let count = String::from_utf8_lossy(&line[1..]).parse::<usize>();
            missing -= 1;
            match (line[0], count) {
                (b'*' | b'~' | b'>', Ok(count)) => missing += count,
                (b'%' | b'|', Ok(count)) => missing += 2 * count,
                (b'$' | b'=' | b'!', Ok(count)) => {
                    let start = bytes.len();
                    bytes.resize(start + count + 2, 0);
                    self.0.read_exact(&mut bytes[start..])?;
                }
                _ => {}
            }
        }
        Ok(bytes)
    }

    /// Ends our half of the connection.
    pub fn half_close(&self) {
        self.socket().shutdown(Shutdown::Write).unwrap();
    }

    /// All that comes until the other end closes or resets the connection.
    #[track_caller]
    pub fn rest(&mut self) -> String {
        let mut bytes = Vec::new();
        if let Err(error) = self.0.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A number from `INFO`.
    #[track_caller]
    pub fn info(&mut self, field: &str) -> u64 {
        let info = self.call("INFO");
        let value = info
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap().parse().unwrap()
    }
}

/// A command, as an array of bulk strings.
pub fn encode(arguments: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", arguments.len()).into_bytes();
    for argument in arguments {
        bytes.extend_from_slice(&bulk(argument));
    }
    bytes
}

/// A bulk string.
pub fn bulk(value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    [format!("${}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat()
}
