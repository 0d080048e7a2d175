use std::os::unix::fs::{FileTypeExt, MetadataExt};

use tar::EntryType;
use tempfile::{TempDir, tempdir};

use super::layer;
use crate::archive::sample::{TIME, Tar, tree};

fn stack<const N: usize>(layers: [Tar; N]) -> TempDir {
    let root = tempdir().unwrap();
    for tar in layers {
        layer::apply(root.path(), tar.bytes().as_slice()).unwrap();
    }
    root
}

#[test]
fn whiteouts_hide_lower_layers_only() {
    let root = stack([
        Tar::new().file("a", "1").file("d/x", "1").file("e/old", "1").file("keep", "1"),
        Tar::new().file(".wh.a", "").file(".wh.d", "").file("e/new", "2").file(".wh.e", "").file(".wh.never", ""),
    ]);
    assert_eq!(tree(root.path()), ["e/", "e/new=2", "keep=1"]);
}

#[test]
fn an_opaque_folder_keeps_its_own_layer_in_any_order() {
    let root = stack([
        Tar::new().file("d/old", "1").file("d/sub/old", "1").file("other", "1"),
        Tar::new().file("d/sub/early", "2").file("d/.wh..wh..opq", "").file("d/late", "2"),
    ]);
    assert_eq!(tree(root.path()), ["d/", "d/late=2", "d/sub/", "d/sub/early=2", "other=1"]);
}

#[test]
fn any_kind_replaces_any_other() {
    let root = stack([
        Tar::new().file("a", "1").file("b/x", "1").file("c", "1").file("t/x", "1").link(EntryType::Symlink, "l", "t"),
        Tar::new().folder("a").file("b", "2").file("c/deep/x", "2").folder("l"),
    ]);
    assert_eq!(tree(root.path()), ["a/", "b=2", "c/", "c/deep/", "c/deep/x=2", "l/", "t/", "t/x=1"]);
}

#[test]
fn replacing_a_name_leaves_what_it_linked_to() {
    let root = stack([
        Tar::new().file("a", "1").link(EntryType::Link, "b", "./a").link(EntryType::Link, "c", "/a"),
        Tar::new().link(EntryType::Symlink, "s", "b"),
        Tar::new().file("a", "2").file("s", "3"),
    ]);
    assert_eq!(tree(root.path()), ["a=2", "b=1", "c=1", "s=3"]);
    assert_eq!(root.path().join("b").metadata().unwrap().nlink(), 2);
}

#[test]
fn modes_times_and_xattrs_are_kept() {
    let root = stack([Tar::new()
        .folder("d/")
        .pax("SCHILY.xattr.user.note", b"a\0b")
        .entry(EntryType::Regular, "d/su", b"", |header| header.set_mode(0o4711))
        .pax("mtime", b"12.5")
        .entry(EntryType::Fifo, "d/pipe", b"", |_| {})]);
    let stat = |name| root.path().join(name).metadata().unwrap();
    assert_eq!((stat("d").mtime(), stat("d/su").mtime(), stat("d/su").mode() & 0o7777), (TIME, TIME, 0o4711));
    assert!(stat("d/pipe").file_type().is_fifo());
    assert_eq!((stat("d/pipe").mtime(), stat("d/pipe").mtime_nsec()), (12, 500_000_000));
    let mut value = [0; 3];
    rustix::fs::getxattr(root.path().join("d/su"), "user.note", &mut value).unwrap();
    assert_eq!(&value, b"a\0b");
}

#[test]
fn bad_archives_are_refused_by_cause() {
    let whole = Tar::new().file("big", &"x".repeat(4000)).bytes();
    for (archive, cause) in [
        (whole[..2048].to_vec(), "truncated"),
        (whole[..100].to_vec(), "truncated"),
        (Tar::new().pax("path", b"a").bytes(), "truncated"),
        (vec![7; 1024], "no tar archive"),
        (Tar::new().file("d/.wh..", "").bytes(), "names no file"),
        (Tar::new().link(EntryType::Link, "a", "gone").bytes(), "gone is missing"),
        (Tar::new().file("d/../../b", "").bytes(), "d/../../b escapes the root"),
        (Tar::new().link(EntryType::Link, "a", "../b").bytes(), "unpack a: ../b escapes the root"),
    ] {
        let error = layer::apply(tempdir().unwrap().path(), archive.as_slice()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_layer_may_end_with_its_last_files_last_byte() {
    let root = tempdir().unwrap();
    layer::apply(root.path(), &Tar::new().file("a", "1").bytes()[..513]).unwrap();
    assert_eq!(tree(root.path()), ["a=1"]);
}

#[test]
fn links_stay_inside_the_root() {
    let outer = tempdir().unwrap();
    let root = outer.path().join("root");
    std::fs::create_dir(&root).unwrap();
    let tar = Tar::new().link(EntryType::Symlink, "up", "..").file("up/a", "1").link(EntryType::Link, "b", "up/a");
    layer::apply(&root, tar.bytes().as_slice()).unwrap();
    assert_eq!(tree(outer.path()), ["root/", "root/a=1", "root/b=1", "root/up>.."]);
}
