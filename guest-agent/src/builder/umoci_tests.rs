//! Compares the result of this unpacker with that of `umoci` for the same layers.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};
use tar::EntryType::{Block, Char, Directory, Fifo, Link, Regular, Symlink};

use super::layer;
use crate::archive::sample::Tar;

/// `cap_dac_override,cap_fowner=ep`, whose mask is a newline.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// A default ACL that gives uid 5 everything.
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x02\0\x07\0\x05\0\0\0\x04\0\x05\0\xff\xff\xff\xff\
                     \x10\0\x07\0\xff\xff\xff\xff\x20\0\x05\0\xff\xff\xff\xff";

/// A layer for each of GNU tar's ways to store long names, large ids, early times and sparse files.
const GNU_LAYERS: &str = r#"
    long=$(printf 'n%.0s' $(seq 90)) number=2
    for format in gnu 'posix --sparse-version=0.0' 'posix --sparse-version=0.1' 'posix --sparse-version=1.0'; do
        mkdir -p "s$number/$long/$long"
        for at in $(seq 30); do echo "$at" | dd of="s$number/$long/$long/holes" bs=16K seek="$at" status=none; done
        truncate -s 1M "s$number/$long/$long/holes" "s$number/void"
        ln "s$number/$long/$long/holes" "s$number/z"
        ln -s "$long/$long/holes" "s$number/link"
        chown 3000000:4000000 "s$number/void"
        touch -d '1960-01-01 00:00:00.25' "s$number/void"
        [ "$format" = gnu ] || format="$format --sparse"
        tar --sort=name --format=$format -cf "$number.tar" "s$number"
        number=$((number + 1))
    done
    tar --sparse --format=gnu -cf old-sparse.tar s2
    mkdir -p "u/$long" && echo 1 >"u/$long/$long" && tar --format=ustar -cf 6.tar u"#;

const UMOCI: &str = r#"
    umoci init --layout image && umoci new --image image:t
    for layer in ?.tar; do umoci raw add-layer --image image:t "$layer"; done
    umoci unpack --image image:t bundle"#;

fn lower() -> Tar {
    let owned = |mode| {
        move |header: &mut tar::Header| {
            header.set_uid(1234);
            header.set_gid(99);
            header.set_mode(mode);
        }
    };
    let device = |header: &mut tar::Header| {
        header.set_device_major(240).unwrap();
        header.set_device_minor(300).unwrap();
    };
    let mut tar = Tar::new().folder("./");
    for folder in ["gone", "opaque", "opaque/sub", "late", "late/sub", "to-file", "to-link", "usr", "usr/lib", "kept"] {
        tar = tar.folder(folder).file(&format!("{folder}/old"), "1");
    }
    tar.file("to-folder", "1")
        .file("implicit/parents/file", "1")
        .file("first", "1")
        .link(Link, "second", "first")
        .link(Symlink, "lib", "/usr/lib")
        .link(Symlink, "was-link", "usr")
        .link(Symlink, "dangling", "not/yet")
        .entry(Regular, "setuid", b"1", owned(0o6755))
        .entry(Directory, "setgid", b"", owned(0o3775))
        .file("setgid/roots", "1")
        .pax("SCHILY.xattr.security.capability", CAPABILITY)
        .entry(Regular, "capable", b"1", owned(0o750))
        .pax("SCHILY.xattr.user.lower", b"a\nb\0")
        .folder("relisted")
        .pax("SCHILY.xattr.system.posix_acl_default", ACL)
        .folder("acl")
        .file("acl/file", "1")
        .folder("acl/folder")
        .pax("SCHILY.xattr.trusted.note", b"1")
        .entry(Symlink, "owned-link", b"", |header| {
            owned(0o777)(header);
            header.set_link_name("first").unwrap();
        })
        .entry(Char, "char", b"", device)
        .entry(Block, "block", b"", device)
        .pax("mtime", b"12.5")
        .entry(Fifo, "fifo", b"", owned(0o666))
}

fn upper() -> Tar {
    Tar::new()
        .file(".wh.gone", "")
        .file(".wh.never", "")
        .file("nowhere/.wh..wh..opq", "")
        .file("opaque/.wh..wh..opq", "")
        .file("opaque/new", "2")
        .folder("late/sub")
        .file("late/sub/new", "2")
        .file("late/.wh..wh..opq", "")
        .file("kept/new", "2")
        .file("kept/.wh.new", "")
        .file("to-file", "2")
        .link(Symlink, "to-link", "kept")
        .folder("to-folder")
        .folder("was-link")
        .file("lib/new", "2")
        .file("lib/.wh.old", "")
        .file("dangling/new", "2")
        .link(Link, "third", "second")
        .link(Link, "through", "lib/new")
        .link(Link, "link-to-link", "owned-link")
        .file("first", "2")
        .pax("SCHILY.xattr.user.upper", b"2")
        .entry(Directory, "relisted", b"", |header| header.set_mode(0o700))
}

fn shell(folder: &Path, script: &str) {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
}

fn xattrs(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut names = [0; 1024];
    let length = rustix::fs::llistxattr(path, &mut names).unwrap();
    let read = |name: &str| {
        let mut value = [0; 1024];
        let length = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        (name.to_owned(), value[..length].to_owned())
    };
    str::from_utf8(&names[..length]).unwrap().split_terminator('\0').map(read).collect()
}

/// Describes all properties of each file. An inode is identified by its first name.
fn describe(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut described, mut inodes, mut pending) = (BTreeMap::new(), HashMap::new(), vec![PathBuf::new()]);
    while let Some(name) = pending.pop() {
        let path = root.join(&name);
        let found = path.symlink_metadata().unwrap();
        if found.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|child| name.join(child.unwrap().file_name())));
            pending.sort();
        }
        let content = found.is_file().then(|| hex::encode(Sha256::digest(fs::read(&path).unwrap())));
        // umoci leaves the present time on folders that no layer lists, and on those that a late whiteout changes.
        let undated = ["implicit", "not", "late/sub"].iter().any(|folder| name.starts_with(folder)) && found.is_dir();
        let time = (!undated && name != Path::new("")).then(|| (found.mtime(), found.mtime_nsec()));
        let inode = inodes.entry(found.ino()).or_insert(name.clone());
        let facts =
            (found.uid(), found.gid(), found.rdev(), time, inode, content, path.read_link().ok(), xattrs(&path));
        described.insert(name, format!("{:o} {facts:?}", found.mode()));
    }
    described
}

#[test]
#[ignore = "needs root and umoci"]
fn layers_unpack_as_with_umoci() {
    let work = tempfile::tempdir().unwrap();
    let work = work.path();
    fs::write(work.join("0.tar"), lower().bytes()).unwrap();
    fs::write(work.join("1.tar"), upper().bytes()).unwrap();
    shell(work, GNU_LAYERS);
    shell(work, UMOCI);

    let root = work.join("ours");
    fs::create_dir(&root).unwrap();
    for number in 0..=6 {
        layer::apply(&root, BufReader::new(File::open(work.join(format!("{number}.tar"))).unwrap())).unwrap();
    }
    let (ours, theirs) = (describe(&root), describe(&work.join("bundle/rootfs")));
    assert_eq!(ours.keys().collect::<Vec<_>>(), theirs.keys().collect::<Vec<_>>());
    for (name, facts) in &ours {
        assert_eq!(facts, &theirs[name], "{}", name.display());
    }
    assert_eq!(xattrs(&root.join("capable"))["security.capability"], CAPABILITY);

    // umoci refuses GNU tar's oldest kind of sparse file, so this is compared with the same files stored whole.
    layer::apply(&root, BufReader::new(File::open(work.join("old-sparse.tar")).unwrap())).unwrap();
    assert_eq!(describe(&root), ours);
}
