//! The disk on a real file system. Crashes are simulated beside its source.

use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use overlaybd::{Disk, Error, FileSource, Stack};
use rand::prelude::*;

use crate::{commit, contents, open, random_layer, u64_at, upstream_slots};

fn nothing() -> Arc<Stack> {
    Arc::new(Stack::new(Vec::new()).unwrap())
}

fn read_all(disk: &Disk) -> Vec<u8> {
    let mut image = vec![0xEE; disk.size() as usize];
    disk.read_at(&mut image, 0).unwrap();
    image
}

fn space_used(dir: &Path) -> u64 {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().metadata().unwrap().blocks() * 512).sum()
}

#[test]
fn unflushed_writes_discards_and_seals_survive_reopening() {
    let dir = tempfile::tempdir().unwrap();
    let mut image = vec![0; 1 << 20];
    let base = open(random_layer(&mut SmallRng::seed_from_u64(3), &mut image[..512 << 10])).unwrap();
    let lower = Arc::new(Stack::new(vec![Arc::clone(&base)]).unwrap());
    let disk = Disk::create(Arc::clone(&lower), dir.path(), 1 << 20).unwrap();
    disk.write_at(&[1; 8192], 512).unwrap();
    image[512..8704].fill(1);
    disk.discard(4096, 100 << 10).unwrap();
    image[4096..][..100 << 10].fill(0);
    let (sealed, at_seal) = (disk.snapshot_runtime().unwrap(), image.clone());
    disk.write_at(&[2; 512], 1024).unwrap();
    image[1024..1536].fill(2);
    drop(disk);

    let disk = Disk::open(lower, dir.path()).unwrap();
    assert!(!disk.rolled_back() && read_all(&disk) == image);
    assert!(commit(&disk.sealed_layers()[0]) == commit(&sealed));

    let path = Path::new(sealed.name());
    assert_eq!(upstream_slots(&fs::read(path).unwrap()), [(1, 7, 9, false), (8, 200, 8, true)]);
    let from_file = open(FileSource::open(path).unwrap()).unwrap();
    drop((disk, dir));
    assert!(contents(vec![Arc::clone(&base), from_file]).unwrap() == at_seal);
    assert!(contents(vec![base, sealed]).unwrap() == at_seal);
}

#[test]
fn rewriting_takes_no_space_and_discarding_returns_it() {
    const SIZE: u64 = 4 << 20;
    let dir = tempfile::tempdir().unwrap();
    let disk = Disk::create(nothing(), dir.path(), SIZE).unwrap();
    for round in 0..10 {
        (0..SIZE).step_by(4096).for_each(|offset| disk.write_at(&[round; 4096], offset).unwrap());
    }
    disk.flush().unwrap();
    assert!(space_used(dir.path()) < SIZE + SIZE / 16);
    disk.discard(0, SIZE).unwrap();
    disk.flush().unwrap();
    assert!(space_used(dir.path()) < SIZE / 16);
}

#[test]
fn misuse_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let lower = Arc::new(
        Stack::new(vec![open(random_layer(&mut SmallRng::seed_from_u64(0), &mut [0; 8192])).unwrap()]).unwrap(),
    );
    assert!(matches!(Disk::open(nothing(), dir.path()), Err(Error::NoDisk { .. })));
    assert!(matches!(Disk::create(nothing(), dir.path(), 1000), Err(Error::InvalidSize { .. })));
    assert!(matches!(Disk::create(Arc::clone(&lower), dir.path(), 4096), Err(Error::InvalidSize { .. })));

    let disk = Disk::create(nothing(), dir.path(), 4096).unwrap();
    assert!(matches!(Disk::open(nothing(), dir.path()), Err(Error::InUse { .. })));
    for outcome in [
        disk.write_at(&[0; 100], 0),
        disk.write_at(&[0; 512], 4096),
        disk.read_at(&mut [0; 512], 1),
        disk.discard(512, u64::MAX - 511),
    ] {
        assert_eq!(outcome.unwrap_err().errno(), rustix::io::Errno::INVAL.raw_os_error());
    }
    disk.discard(4096, 0).unwrap();
    drop(disk);
    assert!(matches!(Disk::create(nothing(), dir.path(), 4096), Err(Error::NotEmpty { .. })));
    assert!(matches!(Disk::open(lower, dir.path()), Err(Error::InvalidSize { .. })));
}

#[test]
fn seals_and_flushes_race_safely_with_readers_and_writers() {
    const WRITERS: usize = 3;
    const REGION: usize = 8192;
    let dir = tempfile::tempdir().unwrap();
    let disk = Disk::create(nothing(), dir.path(), (2 * WRITERS * REGION) as u64).unwrap();
    let acknowledged = [const { AtomicU64::new(0) }; WRITERS];
    let stop = AtomicBool::new(false);
    let progress = || acknowledged.each_ref().map(|count| count.load(Ordering::SeqCst));

    let seals: overlaybd::Result<Vec<_>> = std::thread::scope(|scope| {
        for (writer, acknowledged) in acknowledged.iter().enumerate() {
            let (disk, stop, offset) = (&disk, &stop, (2 * writer * REGION) as u64);
            scope.spawn(move || {
                let mut read = [0; REGION];
                for count in (1u64..).take_while(|_| !stop.load(Ordering::SeqCst)) {
                    let data = count.to_le_bytes().repeat(REGION / 8);
                    disk.write_at(&data, offset).unwrap();
                    acknowledged.store(count, Ordering::SeqCst);
                    disk.read_at(&mut read, offset).unwrap();
                    assert!(read[..] == data);
                    // This churn makes the log be rewritten during the race.
                    disk.write_at(&data, offset + REGION as u64).unwrap();
                    disk.discard(offset + REGION as u64, REGION as u64).unwrap();
                }
            });
        }
        let seal = |_| {
            disk.flush()?;
            Ok((progress(), disk.snapshot_runtime()?, progress()))
        };
        let seals = (0..60).map(seal).collect();
        stop.store(true, Ordering::SeqCst);
        seals
    });

    let mut layers = Vec::new();
    for (before, layer, after) in seals.unwrap() {
        layers.push(layer);
        for (writer, region) in contents(layers.clone()).unwrap().chunks(REGION).step_by(2).enumerate() {
            assert!(region[8..] == region[..REGION - 8], "a seal split a write");
            assert!((before[writer]..=after[writer] + 1).contains(&u64_at(region, 0)));
        }
    }
    let image = read_all(&disk);
    drop(disk);
    assert!(read_all(&Disk::open(nothing(), dir.path()).unwrap()) == image);
}

#[test]
fn a_mover_is_lent_only_files_whose_bytes_need_no_check() {
    let (dir, tops) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let layer = |offset, value| {
        let mut writer = overlaybd::LayerWriter::new(Vec::new(), 1 << 20).unwrap();
        writer.write(offset, &[value; 8192]).unwrap();
        writer.finish().unwrap()
    };
    fs::write(dir.path().join("plain"), layer(0, 1)).unwrap();
    let layers = [open(FileSource::open(&dir.path().join("plain")).unwrap()), open(crate::checked(&layer(8192, 2)))];
    let disk =
        Disk::create(Stack::new(layers.map(Result::unwrap).to_vec()).unwrap().into(), tops.path(), 1 << 20).unwrap();
    disk.write_with(16384, 4096, |file: BorrowedFd, at| Ok(rustix::io::pwrite(file, &[3; 4096], at).map(drop)?))
        .unwrap();
    let moved = |offset, length| {
        let mut data = vec![0; length];
        let mover = |file: BorrowedFd, at| Ok(rustix::io::pread(file, &mut data, at).map(drop)?);
        disk.read_with(offset, length as u64, mover).unwrap().then_some(data)
    };
    assert_eq!((moved(512, 4096), moved(16384, 4096)), (Some(vec![1; 4096]), Some(vec![3; 4096])));
    // One with checksums, two layers, the top and a hole, and a hole.
    assert_eq!([moved(8192, 512), moved(4096, 8192), moved(16384, 8192), moved(65536, 512)], [const { None }; 4]);
    assert_eq!(read_all(&disk)[16380..16388], [2, 2, 2, 2, 3, 3, 3, 3]);
}

#[test]
fn scattered_writes_fill_the_file_from_its_start_in_whole_blocks() {
    let dir = tempfile::tempdir().unwrap();
    let disk = Disk::create(nothing(), dir.path(), 1 << 30).unwrap();
    for (offset, length) in [(900 << 20, 4096), (512, 512), (500 << 20, 8192), (0, 4096), (900 << 20, 512)] {
        disk.write_at(&vec![1; length], offset).unwrap();
    }
    // The first block is in the file already, and the second would not follow it there.
    assert!(!disk.write_with(0, 8192, |_: BorrowedFd, _| panic!("it cannot be written in one piece")).unwrap());
    let mut start = [0; 6 * 4096];
    File::open(dir.path().join("top-0.lsmt")).unwrap().read_exact_at(&mut start, 0).unwrap();
    assert!(start[4096..] == [1, 1, 1, 1, 0].map(|byte| [byte; 4096]).concat());
    assert_eq!(disk.snapshot_runtime().unwrap().data_bytes(), 4 * 4096);
}
