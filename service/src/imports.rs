//! Checks that the top-level folders of a crate import each other in one direction. Each service has a test that calls
//! it.

use std::fs;
use std::path::{Path, PathBuf};

/// Describes each place below `src` that breaks the order. A module may name only those in later rows of `order`.
/// Only `lib.rs` and `main.rs` are outside the order.
///
/// # Panics
/// If `src` cannot be read.
pub fn violations(src: impl AsRef<Path>, order: &[&[&str]]) -> Vec<String> {
    let row_of = |module: &str| order.iter().position(|row| row.contains(&module));
    let mut found = Vec::new();
    for file in rust_files(src.as_ref()) {
        let path = file.strip_prefix(&src).expect("it was found there").with_extension("");
        let modules = Vec::from_iter(path.iter().filter_map(|part| part.to_str()).filter(|part| *part != "mod"));
        let (own, shown) = (modules[0], path.display());
        if matches!(own, "lib" | "main") {
            continue;
        }
        let Some(own_row) = row_of(own) else {
            found.push(format!("{shown}: `{own}` has no place in the order"));
            continue;
        };
        let source = fs::read_to_string(&file).expect("a source file can be read");
        for (number, line) in (1..).zip(source.lines()).filter(|(_, line)| !line.trim_start().starts_with("//")) {
            for other in named_from_the_root(line, modules.len()) {
                if other != own && row_of(other).is_none_or(|row| row <= own_row) {
                    found.push(format!("{shown}.rs:{number}: `{own}` must not import `crate::{other}`"));
                }
            }
        }
    }
    found
}

/// Returns the first segment of each path in `line` that starts at the crate's root. `depth` says how far below the
/// root the module is. A group such as `crate::{a, b}` gives an empty segment, which matches no row of the order.
fn named_from_the_root(line: &str, depth: usize) -> Vec<&str> {
    let upwards = format!("use {}", "super::".repeat(depth));
    let relative = line.strip_prefix("pub ").unwrap_or(line).strip_prefix(&upwards);
    let rests = line.split("crate::").skip(1).chain(relative);
    rests.filter_map(|rest| rest.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next()).collect()
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return Vec::from_iter(path.extension().filter(|ending| *ending == "rs").map(|_| path.to_owned()));
    }
    let entries = fs::read_dir(path).expect("a source folder can be listed");
    entries.flatten().flat_map(|entry| rust_files(&entry.path())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_imports_of_later_rows_pass() {
        let src = tempfile::tempdir().unwrap();
        for (path, source) in [
            ("lib.rs", "use crate::top::A;"),
            ("top/mod.rs", "use crate::left::A;\nuse crate::top::inner::B;"),
            ("left/mod.rs", "// crate::top\nuse super::right::A;"),
            ("left/inner.rs", "use super::A;\nfn f() { crate::top::f() }"),
            ("right.rs", "use crate::{left, top};"),
            ("stray.rs", ""),
        ] {
            let path = src.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, source).unwrap();
        }
        let mut found = violations(&src, &[&["top"], &["left", "right"]]);
        found.sort();
        let expected = [
            "left/inner.rs:2: `left` must not import `crate::top`",
            "left/mod.rs:2: `left` must not import `crate::right`",
            "right.rs:1: `right` must not import `crate::`",
            "stray: `stray` has no place in the order",
        ];
        assert_eq!(found, expected);
    }
}
