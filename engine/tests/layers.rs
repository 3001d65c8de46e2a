//! The engine's modules form layers, in the order in which lib.rs declares them.

use std::fs;
use std::path::Path;

fn code_in(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|it| code_in(&it.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap(),
    }
}

#[test]
fn a_module_uses_only_those_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = code_in(&root.join("lib"));
    let modules = lib
        .lines()
        .filter_map(|it| it.strip_prefix("mod ")?.strip_suffix(';'));
    let modules: Vec<_> = modules.collect();
    assert_eq!(modules.len() + 1, fs::read_dir(&root).unwrap().count());
    for (place, module) in modules.iter().enumerate() {
        let code = code_in(&root.join(module));
        let lines = code.lines().filter(|it| !it.trim_start().starts_with("//"));
        for path in lines.flat_map(|it| it.split("crate::").skip(1)) {
            let used = path.split(|it: char| !it.is_alphabetic()).next().unwrap();
            assert!(
                modules[..=place].contains(&used),
                "{module} uses crate::{path}"
            );
        }
    }
}
