//! Reading the kernel's small text files.

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Result;

/// The longest file is a process's status, which may list 65,536 groups.
const MAX_LENGTH: usize = 1 << 20;

/// The library's allocator keeps blocks of this size at hand.
const STEP: usize = 4096;

/// Reads a file. It takes only system calls that the dynamic loader makes too: `openat`, `read` and `close`.
pub fn read(path: &str) -> Result<String> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = fs::openat(fs::CWD, path, flags, Mode::empty())?;
    let (mut text, mut bytes) = (String::new(), vec![0; STEP]);
    while text.len() < MAX_LENGTH {
        let length = rustix::io::read(&file, &mut bytes)?;
        text += &String::from_utf8_lossy(&bytes[..length]);
        if length < STEP {
            break;
        }
    }
    Ok(text)
}
