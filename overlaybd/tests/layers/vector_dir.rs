use std::io::Write;
use std::path::PathBuf;

/// The folder of upstream's files, which is kept outside the repository.
pub fn vector_dir() -> Option<PathBuf> {
    let default = || concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared/vectors/overlaybd").into();
    let dir = PathBuf::from(std::env::var_os("AENV_VECTORS_DIR").unwrap_or_else(default));
    if dir.is_dir() {
        return Some(dir);
    }
    let message = format!("NOT TESTED: upstream overlaybd files; {} is absent, set AENV_VECTORS_DIR", dir.display());
    assert!(std::env::var_os("CI").is_none(), "{message}");
    // The test harness would swallow `eprintln!` from a test that passes.
    std::io::stderr().write_all(format!("{message}\n").as_bytes()).unwrap();
    None
}
