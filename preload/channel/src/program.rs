//! Looking at a program's file before it is started, to tell what it would make of the library.

use std::ffi::{CStr, c_void};
use std::os::fd::OwnedFd;
use std::{ptr, slice};

use elf::ElfBytes;
use elf::abi::{DT_NEEDED, DT_STRTAB, ELFMAGIC, PT_INTERP, PT_LOAD};
use elf::endian::NativeEndian;
use rustix::fs::{self, FileType, Mode, OFlags, Stat};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{getgid, getuid};

/// How many scripts Linux follows to reach a program, and how much of a `#!` line it reads.
const MAX_SCRIPTS: usize = 5;
const MAX_LINE: usize = 256;

/// Where the C library looks when there is no `PATH`.
const DEFAULT_PATH: &[u8] = b"/bin:/usr/bin";

/// The runtimes that refuse to start unless they are a program's first library.
const SANITIZERS: [&[u8]; 2] = [b"libasan.", b"libclang_rt.asan"];

/// The file that an `exec` would run. For a script, that is its interpreter.
#[derive(Debug)]
pub struct Program {
    file: OwnedFd,
    facts: Stat,
    start: *mut c_void,
}

impl Program {
    /// Looks for a name with no slash in the folders of `path`, as `execvp` does.
    pub fn find(name: &[u8], path: Option<&[u8]>) -> Option<Self> {
        if name.contains(&b'/') {
            return Self::open(name);
        }
        let folders = path.unwrap_or(DEFAULT_PATH).split(|&it| it == b':');
        let mut files = folders.map(|it| [if it.is_empty() { b"." } else { it }, name].join(&b'/'));
        Self::open(&files.find(|it| is_executable(it))?)
    }

    /// Returns `None` if the file cannot be read.
    pub fn open(path: &[u8]) -> Option<Self> {
        let mut program = Self::map(path)?;
        for _ in 0..MAX_SCRIPTS {
            let Some(line) = program.bytes().strip_prefix(b"#!") else {
                break;
            };
            let mut words = line[..line.len().min(MAX_LINE)].split(u8::is_ascii_whitespace);
            program = Self::map(words.find(|it| !it.is_empty())?)?;
        }
        Some(program)
    }

    fn map(path: &[u8]) -> Option<Self> {
        // Opening a pipe or a device could block, or have an effect.
        is_executable(path).then_some(())?;
        let file = fs::openat(fs::CWD, path, OFlags::CLOEXEC, Mode::empty()).ok()?;
        let facts = fs::fstat(&file).ok()?;
        let (size, access) = (facts.st_size as usize, ProtFlags::READ);
        // SAFETY: The kernel chooses an address that is not in use.
        let start = unsafe { mm::mmap(ptr::null_mut(), size, access, MapFlags::PRIVATE, &file, 0) };
        Some(Self {
            start: start.ok()?,
            file,
            facts,
        })
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: They stay mapped until this is dropped. A program's file is not changed as it is being started.
        unsafe { slice::from_raw_parts(self.start.cast(), self.facts.st_size as usize) }
    }

    fn elf(&self) -> Option<ElfBytes<'_, NativeEndian>> {
        ElfBytes::minimal_parse(self.bytes()).ok()
    }

    /// Why the library must be left out of its `LD_PRELOAD`, lest it complain or refuse to start.
    pub fn objection(&self) -> Option<&'static str> {
        // SAFETY: The linker defines this symbol, at the mapped header of the file that holds this code.
        let ours = unsafe { &__ehdr_start };
        // The word size, the byte order and the machine.
        let kind = |it: &[u8; 20]| [it[4], it[5], it[18], it[19]];
        let theirs = self.bytes().first_chunk()?;
        if theirs.starts_with(&ELFMAGIC) && kind(theirs) != kind(ours) {
            return Some("it is built for another architecture");
        }
        let first = self.first_library()?;
        (SANITIZERS.iter().any(|it| first.starts_with(it)))
            .then_some("it is built with a sanitizer")
    }

    /// Why its connections would not be upgraded, for the reasons that the library could not see from inside it.
    pub fn obstacle(&self) -> Option<&'static str> {
        let elf = self.elf()?;
        if let Ok(Some(_)) = elf.section_header_by_name(".go.buildinfo") {
            Some("it is a Go program, which makes its own system calls")
        } else if !elf.segments()?.iter().any(|it| it.p_type == PT_INTERP) {
            Some("it is statically linked")
        } else {
            self.gains_rights()
                .then_some("it is set-user-ID or set-group-ID, or has file capabilities")
        }
    }

    /// The loader ignores `LD_PRELOAD` in such a program.
    fn gains_rights(&self) -> bool {
        let mode = Mode::from_raw_mode(self.facts.st_mode);
        let has_capabilities = || fs::fgetxattr(&self.file, c"security.capability", &mut [0; 64]);
        mode.contains(Mode::SUID) && self.facts.st_uid != getuid().as_raw()
            || mode.contains(Mode::SGID) && self.facts.st_gid != getgid().as_raw()
            || !getuid().is_root() && has_capabilities().is_ok()
    }

    fn first_library(&self) -> Option<&[u8]> {
        let elf = self.elf()?;
        let dynamic = elf.dynamic().ok()??;
        let value = |tag| Some(dynamic.iter().find(|it| it.d_tag == tag)?.d_val());
        let address = value(DT_STRTAB)?.checked_add(value(DT_NEEDED)?)?;
        let mut loaded = elf.segments()?.iter().filter(|it| it.p_type == PT_LOAD);
        let offset = loaded.find_map(|it| {
            let inside = address.checked_sub(it.p_vaddr)?;
            (inside < it.p_filesz).then_some(it.p_offset.checked_add(inside)?)
        })?;
        let name = CStr::from_bytes_until_nul(self.bytes().get(offset as usize..)?);
        Some(name.ok()?.to_bytes())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: Whatever refers to the bytes borrows this.
        let _ = unsafe { mm::munmap(self.start, self.facts.st_size as usize) };
    }
}

unsafe extern "C" {
    static __ehdr_start: [u8; 20];
}

fn is_executable(path: &[u8]) -> bool {
    fs::stat(path)
        .is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file() && it.st_mode & 0o111 != 0)
}
