//! Builds the library behind `rdmux run`, which the command carries inside it, since `cargo install` copies only programs.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use elf::ElfBytes;
use elf::abi::{
    DT_NEEDED, DT_SONAME, DT_VERNEED, DT_VERNEEDNUM, DT_VERSYM, SHT_DYNAMIC, SHT_DYNSYM, STB_WEAK,
};
use elf::dynamic::Dyn;
use elf::endian::{AnyEndian, EndianParse};
use elf::file::Class;

const DT_AUXILIARY: i64 = 0x7fff_fffd;

fn main() {
    let variable = |name| env::var(name).expect("cargo sets it");
    let (target, folder) = (
        variable("TARGET"),
        PathBuf::from(variable("OUT_DIR")).join("preload"),
    );
    let status = Command::new(variable("CARGO"))
        .args([
            "rustc",
            "--locked",
            "--profile",
            "preload",
            "--manifest-path",
            "../preload/Cargo.toml",
        ])
        .args(["--target", &target, "--target-dir"])
        .arg(&folder)
        // Before 2.34, glibc has `dlsym` in a library of its own, which is to be loaded if it exists. Not every linker
        // has `--auxiliary`, so the name goes in as the soname, and `loosen` changes the entry's tag.
        .args(["--", "-Clink-arg=-Wl,-soname,libdl.so.2"])
        // Under clippy the library is linted as a member of the workspace. The outer build holds its folder's lock.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .status();
    assert!(
        status.is_ok_and(|it| it.success()),
        "cannot build the library in preload/"
    );
    let built = fs::read(folder.join(target).join("preload/librdmux_preload.so"));
    let library = folder.join("librdmux_preload.so");
    let loosened = loosen(&built.expect("it has been built")).expect("it is a shared library");
    fs::write(&library, loosened).expect("cargo has made the folder");
    println!("cargo::rustc-env=PRELOAD_LIBRARY={}", library.display());
    println!("cargo::rerun-if-changed=../preload");
}

/// Removes all that the library demands of a loader: other libraries than libc, versions of symbols, and that its symbols exist.
/// A loader ends the program if a preloaded library's demands are not met, as they are not by musl or an older glibc.
/// The library checks for itself that it has what it needs.
fn loosen(built: &[u8]) -> Option<Vec<u8>> {
    let elf = ElfBytes::<AnyEndian>::minimal_parse(built).ok()?;
    let place = |kind| {
        let section = elf
            .section_headers()?
            .iter()
            .find(|it| it.sh_type == kind)?;
        let start = section.sh_offset as usize;
        Some((
            start..start + section.sh_size as usize,
            section.sh_entsize as usize,
        ))
    };
    let mut bytes = built.to_vec();

    let (symbols, size) = place(SHT_DYNSYM)?;
    let st_info = if elf.ehdr.class == Class::ELF64 {
        4
    } else {
        12
    };
    let parsed = elf.dynamic_symbol_table().ok()??.0;
    for (symbol, entry) in parsed.iter().zip(bytes[symbols].chunks_mut(size)) {
        if symbol.is_undefined() && symbol.st_name != 0 {
            entry[st_info] = STB_WEAK << 4 | symbol.st_symtype();
        }
    }

    let (dynamic, size) = place(SHT_DYNAMIC)?;
    let names = elf.dynamic_symbol_table().ok()??.1;
    let is_demand = |it: &Dyn| match it.d_tag {
        // Every glibc has that name, and musl takes it for its own.
        DT_NEEDED => !matches!(names.get(it.d_val() as usize), Ok("libc.so.6")),
        tag => [DT_VERNEED, DT_VERNEEDNUM, DT_VERSYM].contains(&tag),
    };
    let mut auxiliary = DT_AUXILIARY.to_le_bytes()[..size / 2].to_vec();
    if elf.ehdr.endianness.is_big() {
        auxiliary.reverse();
    }
    let entries = elf.dynamic().ok()??.into_iter();
    let mut kept: Vec<u8> = (entries.zip(built[dynamic.clone()].chunks(size)))
        .filter(|(parsed, _)| !is_demand(parsed))
        .flat_map(|(parsed, entry)| match parsed.d_tag {
            DT_SONAME => [&auxiliary, &entry[size / 2..]].concat(),
            _ => entry.to_vec(),
        })
        .collect();
    // An entry of zeroes ends the list.
    kept.resize(dynamic.len(), 0);
    bytes[dynamic].copy_from_slice(&kept);
    Some(bytes)
}
