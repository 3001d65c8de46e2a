//! A program that the library cannot serve runs as it would without it, however it was built or started.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use super::*;
use crate::rig::*;

/// Checks that it prints the same with the library, both by itself and from a shell, and that `--verbose` adds the reason.
#[track_caller]
fn check_unserved(mut plain: Command, reason: &str) {
    let (mut from_shell, expected) = (after("", &plain), printed(&mut plain));
    assert_eq!(printed(&mut from_shell), expected);
    for command in [&plain, &from_shell] {
        assert_eq!(printed(&mut preloaded(&[], command)), expected);
        let output = printed(&mut preloaded(&["--verbose"], command));
        let (news, rest) = output.split_once('\n').unwrap();
        assert!(
            news.starts_with("rdmux run: cannot serve ") && news.contains(reason),
            "{output}"
        );
        assert_eq!(rest, expected);
    }
}

fn saved_library(folder: &Path) -> PathBuf {
    let library = folder.join("library.so");
    run(rdmux(&["run", "--save-library"]).arg(&library), b"");
    library
}

#[test]
fn a_musl_program_runs() {
    let program = Program::build_with("musl-gcc", &[], "plain.c");
    check_unserved(Command::new(program.path()), "musl");
    let library = saved_library(program.0.path());
    assert_eq!(
        printed(Command::new(program.path()).env("LD_PRELOAD", library)),
        "hello\n"
    );
}

#[test]
fn the_library_demands_nothing_that_an_older_glibc_could_lack() {
    let folder = tempfile::tempdir().unwrap();
    let library = saved_library(folder.path());
    let facts = printed(
        Command::new("readelf")
            .args(["-W", "--dynamic", "--dyn-syms"])
            .arg(library),
    );
    assert!(facts.contains("dlsym"));
    for line in facts.lines() {
        let is_strong_import = line.contains(" GLOBAL ") && line.contains(" UND ");
        let is_need = line.contains("NEED") && !line.contains("[libc.so.6]");
        assert!(!is_strong_import && !is_need, "{line}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_program_runs_with_no_complaint() {
    // The C library prints its version when it is run.
    check_unserved(Command::new("/usr/lib32/libc.so.6"), "another architecture");
}

#[test]
fn a_static_program_runs_and_its_children_get_the_library() {
    let program = Program::build_with("cc", &["-static"], "plain.c");
    check_unserved(Command::new(program.path()), "statically linked");
    let mut parent = Command::new(program.path());
    parent.args(["/bin/cat", "/proc/self/maps"]);
    assert!(printed(&mut preloaded(&[], &parent)).contains("librdmux_preload"));
}

#[test]
fn a_go_program_runs() {
    let mut go = Command::new("go");
    go.arg("version");
    check_unserved(go, "a Go program");
}

#[test]
fn a_set_user_id_program_runs() {
    let program = Program::build("plain.c");
    // Only root can make one, and the system's own give root nothing.
    let command = match chown(program.path(), Some(1), None) {
        Ok(()) => {
            fs::set_permissions(program.path(), Permissions::from_mode(0o4755)).unwrap();
            Command::new(program.path())
        }
        Err(_) => {
            let mut su = Command::new("su");
            su.arg("--version");
            su
        }
    };
    check_unserved(command, "set-user-ID");
}

#[test]
fn a_program_with_a_sanitizer_runs() {
    let address = Program::build_with("cc", &["-fsanitize=address"], "plain.c");
    let with_options =
        Program::build_with("cc", &["-fsanitize=address", "-DOWN_OPTIONS"], "plain.c");
    for program in [&address, &with_options] {
        check_unserved(Command::new(program.path()), "sanitizer");
    }
    let launcher = Program::build_with("cc", &["-static"], "plain.c");
    let mut unseen = preloaded(&[], Command::new(launcher.path()).arg(address.path()));
    assert_eq!(printed(&mut unseen), "hello\n");
}

#[test]
fn a_child_gets_the_library_unless_its_file_is_out_of_reach() {
    let program = Program::build("starts.c");
    let library = saved_library(program.0.path());
    let both = format!("libm.so.6 {}", library.display());
    let lines = |preload: &str| {
        ["", "given "]
            .map(|it| format!("1 2 3 4 5 6 {it}[{preload}]\n").repeat(6))
            .concat()
    };
    let mut starter = Command::new(program.path());
    assert_eq!(printed(starter.env("LD_PRELOAD", &both)), lines(&both));
    assert_eq!(printed(starter.arg(&library)), lines("libm.so.6"));
}

#[test]
fn a_standard_descriptor_that_was_closed_stays_closed() {
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        "for fd in 0 1 2; do test -e /proc/self/fd/$fd && echo $fd; done; true",
    ]);
    assert_eq!(
        printed(&mut after("exec <&- 2>&-", &preloaded(&[], &shell))),
        "1\n"
    );
}
