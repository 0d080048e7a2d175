use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use aenv_store::Cut;

use crate::support::*;

const MOUNT_POINT: &str = "AENV_STORE_TEST_XFS";

/// The test runs itself again in a new mount namespace. The end of that namespace also frees the loop device.
#[tokio::test]
#[ignore = "needs root, mkfs.xfs and a loop device"]
async fn on_xfs() {
    if let Some(mount) = std::env::var_os(MOUNT_POINT) {
        let mount = Path::new(&mount);
        a_file_is_reflinked(mount).await;
        return a_nearly_full_store_refuses_only_pieces(mount).await;
    }
    let folder = tempfile::tempdir().unwrap();
    let (image, mount) = (folder.path().join("image"), folder.path().join("mount"));
    File::create(&image).unwrap().set_len(512 << 20).unwrap();
    fs::create_dir(&mount).unwrap();
    let script =
        r#"mkfs.xfs -q -m reflink=1 "$1" && mount -o loop "$1" "$2" && "$0" --ignored --exact reflink::on_xfs"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script]).args([&std::env::current_exe().unwrap(), &image, &mount]);
    let output = command.env(MOUNT_POINT, &mount).output().expect("THIS TEST CANNOT RUN without unshare");
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(!stdout.is_empty(), "THIS TEST CANNOT RUN without root, mkfs.xfs, XFS and a loop device: {stderr}");
    assert!(stdout.contains(" 1 passed"), "{stdout}{stderr}");
}

fn free_bytes(mount: &Path) -> u64 {
    let space = rustix::fs::statvfs(mount).unwrap();
    space.f_bavail * space.f_frsize
}

async fn a_file_is_reflinked(mount: &Path) {
    let place = Place::folder_in(mount);
    let (store, data, path) = (place.node(1), noise(1, 20 * MIB + 5), mount.join("layer"));
    fs::write(&path, &data).unwrap();
    File::open(&path).unwrap().sync_all().unwrap();
    let free = free_bytes(mount);
    let source = |size| Arc::new(Source { data: data.slice(..size), fails_at: None, file: Some(path.clone()) });
    for blob in [1, 2] {
        store.upload(&id(blob), source(data.len()), Cut::ByContent).await.unwrap();
    }
    assert!(free_bytes(mount) + 2 * MIB as u64 > free, "the piece must share the file's blocks");
    let pieces = place.names("pieces").await;
    assert_eq!(pieces.len(), 1);
    assert!(place.names("tmp").await.is_empty());

    store.upload(&id(3), source(1000), Cut::ByContent).await.unwrap();
    fs::write(&path, "overwritten").unwrap();
    place.assert_holds(&id(1), &data).await;
    place.assert_holds(&id(3), &data.slice(..1000)).await;

    let mut damaged = data.to_vec();
    damaged[5 * MIB] ^= 1;
    place.put(&pieces[0], damaged).await;
    assert_fails(read(&store, &id(2), 5 * MIB..6 * MIB).await, false, &["corrupt", &pieces[0]]);
}

async fn a_nearly_full_store_refuses_only_pieces(mount: &Path) {
    let place = Place::folder_in(mount);
    let store = place.node(1);
    upload(&store, &id(1), &noise(1, 10)).await.unwrap();
    let ballast = File::create(mount.join("ballast")).unwrap();
    rustix::fs::fallocate(ballast, rustix::fs::FallocateFlags::empty(), 0, free_bytes(mount) - (100 << 20)).unwrap();
    assert_fails(upload(&store, &id(2), &noise(2, 10)).await, true, &["full", "256 MiB"]);
    store.put_record("a", &record(&[])).await.unwrap();
    store.repin(|| ids(&[])).await.unwrap();
    assert_eq!(collect(&store).await.unwrap().blobs, 1);
}
