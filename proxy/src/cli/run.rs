//! `rdmux run`: starting a program with the preload library.

use std::env;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use rdmux_channel::launch;
use rdmux_channel::program::Program;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags, fchmod, open, statvfs};
use rustix::process::{Resource, geteuid, getrlimit};

static LIBRARY: &[u8] = include_bytes!(env!("PRELOAD_LIBRARY"));

/// Where the Docker image and the manual put the library.
const INSTALLED: &str = "/usr/local/lib/librdmux_preload.so";
const PACKAGED: &str = "/usr/lib/librdmux_preload.so";

#[derive(Debug, clap::Args)]
pub(super) struct Run {
    /// Say on standard error what becomes of each connection, and why. With LD_PRELOAD, set RDMUX_RUN_VERBOSE=1
    #[arg(long, short)]
    verbose: bool,

    /// Write the library to this file, for use in LD_PRELOAD, and run nothing
    #[arg(long, value_name = "FILE", conflicts_with = "command")]
    save_library: Option<PathBuf>,

    /// The program and its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "save_library")]
    command: Vec<OsString>,
}

impl Run {
    /// The program replaces this process, so its signals and its exit status are its own.
    pub(super) fn run(self) -> Result<ExitCode> {
        if let Some(path) = &self.save_library {
            ensure!(
                !path.is_dir(),
                "{} is a folder, and --save-library takes the name of a file, as in --save-library {}",
                path.display(),
                path.join("librdmux_preload.so").display()
            );
            save(path).with_context(|| format!("cannot write {}", path.display()))?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        command.envs(self.verbose.then_some(("RDMUX_RUN_VERBOSE", "1")));
        if let Some(library) = self.library_for_program() {
            // Ours goes last, since a sanitizer's library must be first.
            let mut libraries = env::var_os("LD_PRELOAD").unwrap_or_default();
            libraries.push(if libraries.is_empty() { "" } else { ":" });
            libraries.push(library);
            command.env("LD_PRELOAD", libraries);
        }
        let error = launch::exec(&mut command);
        eprintln!("error: cannot run {:?}: {error}", self.command[0]);
        // A shell exits with these statuses when it cannot find a program, or cannot run it.
        Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound {
            127
        } else {
            126
        }))
    }

    /// Returns `None` if the program is to run without the library. One that the library cannot serve may still be
    /// given it, for the sake of its children.
    fn library_for_program(&self) -> Option<PathBuf> {
        let (name, path) = (&self.command[0], env::var_os("PATH"));
        let program = Program::find(name.as_bytes(), path.as_ref().map(|it| it.as_bytes()));
        let objection = program.as_ref().and_then(Program::objection);
        if self.verbose
            && let Some(reason) = objection.or_else(|| program?.obstacle())
        {
            eprintln!("rdmux run: cannot serve {}: {reason}", name.display());
        }
        let warn = |error: &_| eprintln!("warning: no connection will be upgraded, since {error}");
        objection.is_none().then(library)?.inspect_err(warn).ok()
    }
}

/// A file that holds the library. It must outlive this process, since the program's children load it too.
fn library() -> Result<PathBuf> {
    let mut installed = [INSTALLED, PACKAGED].map(Path::new).into_iter();
    if let Some(path) = installed.find(|it| holds_library(it)) {
        return Ok(path.into());
    }
    let user = geteuid();
    let folders = [
        // A program that root starts may become another user, who cannot read root's home.
        user.is_root().then(|| "/var/cache/rdmux".into()),
        env::var_os("XDG_CACHE_HOME").map(|it| Path::new(&it).join("rdmux")),
        env::home_dir().map(|it| it.join(".cache/rdmux")),
        Some(env::temp_dir().join(format!("rdmux-{}", user.as_raw()))),
    ];
    let mut failures = String::new();
    for folder in folders.into_iter().flatten().filter(|it| it.is_absolute()) {
        match keep_in(&folder) {
            Ok(path) => return Ok(path),
            Err(error) => failures += &format!("\n  {}: {error}", folder.display()),
        }
    }
    bail!(
        "there is nowhere to keep the preload library. Have root run `rdmux run --save-library {INSTALLED}`{failures}"
    )
}

fn keep_in(folder: &Path) -> Result<PathBuf> {
    let is_plain = !folder
        .as_os_str()
        .as_encoded_bytes()
        .iter()
        .any(|byte| b" :$".contains(byte));
    ensure!(
        is_plain,
        "LD_PRELOAD cannot name a path with a space, a colon or a dollar"
    );
    if !folder.exists() {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o755).create(folder)?;
        // Whatever the umask, a program that becomes another user must be able to reach the library.
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fchmod(
            open(folder, flags, Mode::empty())?,
            Mode::from_raw_mode(0o755),
        )?;
    }
    let facts = fs::symlink_metadata(folder)?;
    ensure!(
        facts.uid() == geteuid().as_raw() && facts.mode() & 0o022 == 0,
        "other users could change it"
    );
    ensure!(
        !statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
        "it is mounted noexec"
    );
    let mut hasher = DefaultHasher::new();
    hasher.write(LIBRARY);
    let path = folder.join(format!("librdmux_preload-{:016x}.so", hasher.finish()));
    if !holds_library(&path) {
        save(&path)?;
    }
    Ok(path)
}

fn holds_library(path: &Path) -> bool {
    fs::read(path).is_ok_and(|bytes| bytes == LIBRARY)
}

/// Replaces the file with a new one. Writing into the old one would crash the programs that have it mapped.
fn save(path: &Path) -> Result<()> {
    // Writing past that limit would kill this process, by SIGXFSZ.
    let limit = getrlimit(Resource::Fsize).current;
    ensure!(
        limit.is_none_or(|it| it >= LIBRARY.len() as u64),
        "`ulimit -f` is too low"
    );
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(LIBRARY)?;
    file.as_file()
        .set_permissions(Permissions::from_mode(0o755))?;
    file.persist(path)?;
    Ok(())
}
