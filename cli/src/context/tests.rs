use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::SystemTime;

use tempfile::TempDir;

use super::*;

/// Makes a folder in which each file contains its own name.
fn folder(files: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in files {
        let path = folder.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, file).unwrap();
    }
    folder
}

fn select(folder: &Path, source: &str) -> Result<Vec<Selection>> {
    Context::open(folder, &folder.join("Dockerfile"))?.select(source, false)
}

/// Describes the tar's entries as `folder/`, `link->target` or `file`. A file that does not contain its own name
/// appears as `file=content`.
fn packed(folder: &Path, source: &str) -> Vec<String> {
    let upload = select(folder, source).unwrap().remove(0).upload;
    let mut tar = tar::Archive::new(upload.pack(&upload.hashes().unwrap()).unwrap());
    let describe = |entry: io::Result<tar::Entry<File>>| {
        let entry = entry.unwrap();
        let name = entry.path().unwrap().display().to_string();
        match entry.header().entry_type() {
            tar::EntryType::Directory => name + "/",
            tar::EntryType::Symlink => format!("{name}->{}", entry.link_name().unwrap().unwrap().display()),
            _ => match io::read_to_string(entry).unwrap() {
                content if content == name => name,
                content => format!("{name}={content}"),
            },
        }
    };
    tar.entries().unwrap().map(describe).collect()
}

#[test]
fn entries_are_relative_to_the_context() {
    let long = format!("long/{}", "é".repeat(100));
    let context = folder(&["a.py", ".b.py", "src/c.py", "src/d/e", "[id].js", &long]);
    assert_eq!(packed(context.path(), "/./src/d/../"), ["src/", "src/c.py", "src/d/", "src/d/e"]);
    assert_eq!(packed(context.path(), "*.py"), [".b.py", "a.py"]);
    assert_eq!(packed(context.path(), "*/[^c]/e"), ["src/d/e"]);
    assert_eq!(packed(context.path(), "[[]id].js"), ["[id].js"]);
    assert_eq!(packed(context.path(), &long), [long]);
    assert_eq!(packed(folder(&["a"]).path(), "."), ["./", "a"]);
    assert!(select(context.path(), "*.go").unwrap().is_empty());
    assert!(matches!(select(context.path(), "a.go"), Err(Error::NotFound(_))));
    assert!(matches!(select(context.path(), "[a"), Err(Error::Pattern(_))));
}

#[test]
fn dockerignore_has_dockers_rules() {
    let files = ["a.md", "keep.md", "d/a.md", "d/x.pyc", "d/y.log", "out/no", "out/sub/yes", "out/other/no", "#x"];
    let context = folder(&files);
    let rules = "\u{feff}*.md\r\n! keep.md\r\n#x\r\n\r\n **/*.pyc \r\n**.log\r\n/out/\r\n!out/*/yes\r\n.*\r\n";
    fs::write(context.path().join(".dockerignore"), rules).unwrap();
    assert_eq!(packed(context.path(), "."), ["./", "#x", "d/", "d/a.md", "keep.md", "out/", "out/sub/", "out/sub/yes"]);
    assert_eq!(packed(context.path(), "out"), ["out/", "out/sub/", "out/sub/yes"]);
    assert!(matches!(select(context.path(), "out/no"), Err(Error::NotFound(_))));

    fs::write(context.path().join("Dockerfile.dockerignore"), "*\n!a.md").unwrap();
    assert_eq!(packed(context.path(), "."), ["./", "a.md"]);
}

#[test]
fn nothing_is_read_from_outside_the_context() {
    let outer = folder(&["private/key", "context/d/a", "context/ignored"]);
    let context = outer.path().join("context");
    fs::write(context.join(".dockerignore"), "ignored").unwrap();
    for (link, target) in [("d/out", "../../private"), ("in", "d/a"), ("hidden", "ignored")] {
        symlink(target, context.join(link)).unwrap();
    }
    assert_eq!(packed(&context, "d"), ["d/", "d/a=context/d/a", "d/out->../../private"]);
    assert_eq!(packed(&context, "in"), ["in=context/d/a"]);
    assert!(matches!(select(&context, "hidden"), Err(Error::NotFound(_))));
    for source in ["../private/key", "d/../../private", "d/out", "d/out/key", "d/*/key", "d/out/*"] {
        assert!(matches!(select(&context, source), Err(Error::Outside(_))), "{source}");
    }
}

#[test]
fn the_hash_follows_names_modes_and_contents_but_not_times() {
    let context = folder(&["a"]);
    let (a, b) = (context.path().join("a"), context.path().join("b"));
    let upload = || select(context.path(), "*").unwrap().remove(0).upload;
    let hash = || upload().hashes().unwrap().content;
    let first_tar = upload().hashes().unwrap().tar;
    let mut hashes = std::collections::HashSet::from([hash()]);
    File::open(&a).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert!(hashes.contains(&hash()));
    assert_ne!(upload().hashes().unwrap().tar, first_tar);
    fs::write(&a, "x").unwrap();
    assert!(hashes.insert(hash()));
    fs::set_permissions(&a, Permissions::from_mode(0o711)).unwrap();
    assert!(hashes.insert(hash()));
    fs::rename(&a, &b).unwrap();
    assert!(hashes.insert(hash()));
}

#[test]
fn files_that_change_are_not_sent_under_their_old_hash() {
    for content in ["b", ""] {
        let context = folder(&["a"]);
        let upload = select(context.path(), "a").unwrap().remove(0).upload;
        let hash = upload.hashes().unwrap();
        fs::write(context.path().join("a"), content).unwrap();
        assert!(matches!(upload.pack(&hash), Err(Error::Changed)));
    }
}

#[test]
fn add_tells_archives_by_their_content() {
    let context = folder(&["text.tar"]);
    let inner = Upload::Text { name: "a".to_owned(), text: String::new(), modified: jiff::Timestamp::UNIX_EPOCH };
    let tar: Vec<u8> =
        io::Read::bytes(io::BufReader::new(inner.pack(&inner.hashes().unwrap()).unwrap())).flatten().collect();
    let gzip = |bytes: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let zstd = zstd::encode_all(&tar[..], 1).unwrap();
    for (name, bytes) in [("a", gzip(&tar)), ("b", zstd), ("c", tar), ("text.gz", gzip(b"text"))] {
        fs::write(context.path().join(name), bytes).unwrap();
    }
    let add = || Context::whole(context.path()).unwrap().select("*", true);
    assert_eq!(Vec::from_iter(add().unwrap().iter().map(|one| one.unpacked)), [true, true, true, false]);
    fs::write(context.path().join("x"), b"\xfd7zXZ\0").unwrap();
    assert!(matches!(add(), Err(Error::Compression(_))));
}
