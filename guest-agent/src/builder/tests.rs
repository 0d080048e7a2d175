use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use tar::{Builder, EntryType, Header};
use tempfile::{TempDir, tempdir};

use super::{apply_confined, layer};

const TIME: i64 = 1_600_000_000;

struct Tar(Builder<Vec<u8>>);

impl Tar {
    fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    fn entry(mut self, kind: EntryType, name: &str, data: &[u8], edit: impl FnOnce(&mut Header)) -> Self {
        let mut header = Header::new_ustar();
        // Written directly, because the builder refuses `..`.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_size(data.len() as u64);
        header.set_mode(0o755);
        header.set_uid(rustix::process::getuid().as_raw().into());
        header.set_gid(rustix::process::getgid().as_raw().into());
        header.set_mtime(TIME.cast_unsigned());
        edit(&mut header);
        header.set_cksum();
        self.0.append(&header, data).unwrap();
        self
    }

    fn file(self, name: &str, text: &str) -> Self {
        self.entry(EntryType::Regular, name, text.as_bytes(), |_| {})
    }

    fn folder(self, name: &str) -> Self {
        self.entry(EntryType::Directory, name, b"", |_| {})
    }

    fn link(self, kind: EntryType, name: &str, target: &str) -> Self {
        self.entry(kind, name, b"", |header| header.set_link_name(target).unwrap())
    }

    fn pax(mut self, key: &str, value: &[u8]) -> Self {
        self.0.append_pax_extensions([(key, value)]).unwrap();
        self
    }

    fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

fn stack<const N: usize>(layers: [Tar; N]) -> TempDir {
    let root = tempdir().unwrap();
    for tar in layers {
        layer::apply(root.path(), tar.bytes().as_slice()).unwrap();
    }
    root
}

fn tree(folder: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for child in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (name, kind) = (child.file_name().into_string().unwrap(), child.file_type().unwrap());
        if kind.is_dir() {
            lines.push(format!("{name}/"));
            lines.extend(tree(&child.path()).iter().map(|line| format!("{name}/{line}")));
        } else if kind.is_symlink() {
            lines.push(format!("{name}>{}", fs::read_link(child.path()).unwrap().display()));
        } else {
            lines.push(format!("{name}={}", fs::read_to_string(child.path()).unwrap()));
        }
    }
    lines.sort();
    lines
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
fn damaged_archives_are_refused() {
    let whole = Tar::new().file("big", &"x".repeat(4000)).bytes();
    let nameless_whiteout = Tar::new().file("d/.wh..", "").bytes();
    let dangling = Tar::new().link(EntryType::Link, "a", "missing").bytes();
    for archive in [&whole[..2048], &whole[..100], &[7; 1024], &nameless_whiteout, &dangling] {
        assert!(layer::apply(tempdir().unwrap().path(), archive).is_err());
    }
}

#[test]
#[ignore = "needs root, for chroot, chown and mknod"]
fn links_stay_inside_the_root_and_owners_and_devices_are_kept() {
    let outer = tempdir().unwrap();
    let root = outer.path().join("root");
    fs::create_dir(&root).unwrap();
    let tar = Tar::new()
        .link(EntryType::Symlink, "up", "..")
        .file("up/a", "1")
        .file("../b", "2")
        .entry(EntryType::Regular, "su", b"", |header| {
            header.set_uid(1234);
            header.set_mode(0o4755);
        })
        .entry(EntryType::Char, "null", b"", |header| {
            header.set_device_major(1).unwrap();
            header.set_device_minor(3).unwrap();
        });
    apply_confined(&root, tar.bytes().as_slice()).unwrap();

    assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 1);
    assert!(root.join("a").exists() && root.join("b").exists());
    let su = root.join("su").metadata().unwrap();
    assert_eq!((su.uid(), su.mode() & 0o7777), (1234, 0o4755));
    assert_eq!(root.join("null").metadata().unwrap().rdev(), rustix::fs::makedev(1, 3));
}
