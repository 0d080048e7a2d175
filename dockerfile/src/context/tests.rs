use std::fs::{File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::time::{Duration, SystemTime};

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

fn open(folder: &Path) -> Context {
    Context::open(folder, &folder.join("Dockerfile")).unwrap()
}

fn pack(files: &Files) -> Fetched {
    let file = tempfile::tempfile().unwrap();
    files.write(&file).unwrap();
    Fetched::of_file(file, String::new()).unwrap()
}

fn joined(selected: Vec<Files>) -> Files {
    Files(selected.into_iter().flat_map(|files| files.0).collect())
}

/// Selects as a build does: first in the folder, and then in what a client uploads of it. Both must agree.
fn select(folder: &Path, source: &str) -> Result<Files> {
    let upload = pack(&open(folder).needed_for([((), source)]).map_err(|((), error)| error)?);
    let at_the_node = joined(Context::of_archive(Some(&upload), Some(""))?.select(source)?);
    let bytes = |files: &Files| io::Read::bytes(io::BufReader::new(pack(files).raw())).flatten().collect::<Vec<u8>>();
    assert!(bytes(&at_the_node) == bytes(&joined(open(folder).select(source)?)), "{source}");
    Ok(at_the_node)
}

/// Describes the entries as `folder/`, `link->target` or `file=content`.
fn described(files: &Files) -> Vec<String> {
    let describe = |(name, node): &(PathBuf, Node)| match &node.kind {
        Kind::Folder => format!("{}/", name.display()),
        Kind::Link(target) => format!("{}->{}", name.display(), target.display()),
        Kind::File(content) => format!("{}={}", name.display(), io::read_to_string(content.open().unwrap()).unwrap()),
    };
    files.0.iter().map(describe).collect()
}

fn selected(folder: &Path, source: &str) -> Vec<String> {
    described(&select(folder, source).unwrap())
}

#[test]
fn each_match_comes_under_its_last_name() {
    let long = "é".repeat(100);
    let context = folder(&["a.py", ".b.py", "src/c.py", "src/d/e", "[id].js", "{a,b}", &long]);
    assert_eq!(selected(context.path(), "/./src/d/../"), ["src/", "src/c.py=src/c.py", "src/d/", "src/d/e=src/d/e"]);
    assert_eq!(selected(context.path(), "*.py"), [".b.py=.b.py", "a.py=a.py"]);
    assert_eq!(selected(context.path(), "*/[^c]/e"), ["e=src/d/e"]);
    assert_eq!(selected(context.path(), "[[]id].js"), ["[id].js=[id].js"]);
    assert_eq!(selected(context.path(), "{a,b}"), ["{a,b}={a,b}"]);
    assert_eq!(selected(context.path(), &long), [format!("{long}={long}")]);
    assert_eq!(selected(folder(&["a"]).path(), "."), ["context/", "context/a=a"]);
    assert!(selected(context.path(), "*.go").is_empty());
    assert!(matches!(select(context.path(), "a.go"), Err(Error::NotFound(_))));
    assert!(matches!(select(context.path(), "[a"), Err(Error::Pattern(_))));
}

#[test]
fn a_client_uploads_only_what_is_needed() {
    let context = folder(&["a", "large/data", "src/b", "src/c"]);
    let needed = open(context.path()).needed_for([((), "a"), ((), "*/b")]).unwrap();
    assert_eq!(described(&needed), ["/", "a=a", "large/", "src/", "src/b=src/b"]);
}

#[test]
fn dockerignore_has_dockers_rules() {
    let files = ["a.md", "keep.md", "d/a.md", "d/x.pyc", "d/y.log", "out/no", "out/sub/yes", "out/other/no", "#x"];
    let context = folder(&files);
    let rules = "\u{feff}*.md\r\n! keep.md\r\n#x\r\n\r\n **/*.pyc \r\n**.log\r\n/out/\r\n!out/*/yes\r\n.*\r\n";
    fs::write(context.path().join(".dockerignore"), rules).unwrap();
    let names = |files: Files| Vec::from_iter(files.0.iter().map(|(name, _)| name.display().to_string()));
    let kept = ["#x", "d", "d/a.md", "keep.md", "out", "out/sub", "out/sub/yes"];
    assert_eq!(names(select(context.path(), ".").unwrap())[1..], kept.map(|name| format!("context/{name}")));
    assert_eq!(names(select(context.path(), "out").unwrap()), ["out", "out/sub", "out/sub/yes"]);
    assert!(matches!(select(context.path(), "out/no"), Err(Error::NotFound(_))));

    let whole = pack(&Context::whole(context.path()).unwrap().contents().unwrap());
    assert_eq!(names(Context::of_archive(Some(&whole), None).unwrap().contents().unwrap()), kept);

    fs::write(context.path().join("Dockerfile.dockerignore"), "*\n!a.md").unwrap();
    assert_eq!(selected(context.path(), "."), ["context/", "context/a.md=a.md"]);
}

#[test]
fn nothing_is_read_from_outside_the_context() {
    let outer = folder(&["private/key", "context/d/a", "context/ignored"]);
    let context = outer.path().join("context");
    fs::write(context.join(".dockerignore"), "ignored").unwrap();
    let links = [("d/out", "../../private"), ("in", "./d//a"), ("hidden", "ignored"), ("root", "/"), ("loop", "loop")];
    for (link, target) in links {
        symlink(target, context.join(link)).unwrap();
    }
    assert_eq!(selected(&context, "d"), ["d/", "d/a=context/d/a", "d/out->../../private"]);
    assert_eq!(selected(&context, "in"), ["in=context/d/a"]);
    assert!(selected(&context, ".").contains(&"context/in->./d//a".to_owned()));
    assert!(matches!(select(&context, "hidden"), Err(Error::NotFound(_))));
    for source in ["../private/key", "d/../../private", "d/out", "d/out/key", "d/*/key", "d/out/*", "root/etc", "loop"]
    {
        assert!(matches!(select(&context, source), Err(Error::Outside(_))), "{source}");
    }
}

#[test]
fn the_hash_follows_names_modes_and_contents_but_not_times() {
    let context = folder(&["a"]);
    let (a, b) = (context.path().join("a"), context.path().join("b"));
    let hash = || select(context.path(), "*").unwrap().content_hash().unwrap();
    let mut hashes = std::collections::HashSet::from([hash()]);
    let time = Duration::new(1_500_000_000, 123_456_789);
    File::open(&a).unwrap().set_modified(SystemTime::UNIX_EPOCH + time).unwrap();
    assert!(hashes.contains(&hash()));
    assert_eq!(select(context.path(), "a").unwrap().0[0].1.modified, time);
    fs::write(&a, "x").unwrap();
    assert!(hashes.insert(hash()));
    fs::set_permissions(&a, Permissions::from_mode(0o711)).unwrap();
    assert!(hashes.insert(hash()));
    fs::rename(&a, &b).unwrap();
    assert!(hashes.insert(hash()));
}

#[test]
fn a_file_that_shrinks_is_not_packed() {
    let context = folder(&["a"]);
    let files = open(context.path()).contents().unwrap();
    fs::write(context.path().join("a"), "").unwrap();
    assert!(matches!(files.write(io::sink()), Err(Error::Changed)));
}

#[test]
fn archives_are_told_by_their_content_and_any_tar_serves_as_a_context() {
    let context = folder(&["text.tar", "in/deep/a"]);
    let script =
        "ln in/deep/a in/b; tar -cf a in/deep/a in/b; gzip <a >b; zstd -q <a >c; xz <a >d; gzip <text.tar >text.gz";
    assert!(Command::new("sh").args(["-ec", script]).current_dir(context.path()).status().unwrap().success());
    let upload = pack(&open(context.path()).contents().unwrap());
    let all = Context::of_archive(Some(&upload), None).unwrap().select("*").unwrap();
    let sizes = Vec::from_iter(all.iter().map(|one| Some(one.as_archive()?.measure().unwrap().bytes())));
    assert_eq!(sizes, [Some(10240), Some(10240), Some(10240), Some(10240), None, None, None]);

    let tar = Fetched::of_file(File::open(context.path().join("a")).unwrap(), String::new()).unwrap();
    let contents = Context::of_archive(Some(&tar), None).unwrap().contents().unwrap();
    assert_eq!(described(&contents), ["in/", "in/b=in/deep/a", "in/deep/", "in/deep/a=in/deep/a"]);
}
