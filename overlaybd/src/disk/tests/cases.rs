//! Tests of specific guarantees that the random model does not reach or cannot count.

use std::sync::Arc;

use rand::prelude::*;

use super::sim::{Fault, Sim};
use super::{SECTORS, SIZE, lower, read_stamps, seeds, stamped};
use crate::disk::extents::Extents;
use crate::disk::storage::Directory;
use crate::{Disk, Error, Result, SECTOR, Stack};

fn stack() -> Arc<Stack> {
    Arc::new(Stack::new(vec![lower()]).unwrap())
}

fn create(sim: &Sim) -> Disk {
    Disk::create_in(stack(), Box::new(sim.clone()), SIZE).unwrap()
}

fn reopen(sim: &Sim, after: Fault) -> Result<Disk> {
    sim.host().crashed = Some(after);
    sim.host().restart();
    Disk::open_in(stack(), Box::new(sim.clone()))
}

fn write(disk: &Disk, sector: u64, stamp: u64) {
    disk.write_at(&stamped(sector..sector + 1, stamp), sector * SECTOR).unwrap();
}

#[test]
fn creating_and_sealing_neither_sync_nor_copy() {
    let sim = Sim::new(0);
    let disk = create(&sim);
    disk.write_at(&stamped(0..SECTORS, 2), 0).unwrap();
    let before = sim.host().bytes_written;
    disk.snapshot_runtime().unwrap();
    let host = sim.host();
    assert_eq!((host.syncs, host.reads), (0, 0));
    // A header, an index, a trailer and a record.
    assert_eq!(host.bytes_written - before, 3 * 4096 + 32);
}

#[test]
fn a_flush_of_overwrites_costs_one_sync() {
    let sim = Sim::new(0);
    let disk = create(&sim);
    write(&disk, 0, 2);
    disk.flush().unwrap();
    let before = sim.host().syncs;
    write(&disk, 0, 3);
    disk.flush().unwrap();
    assert_eq!(sim.host().syncs - before, 1);
}

#[test]
fn a_read_costs_one_read_of_storage_after_any_number_of_seals() {
    let sim = Sim::new(0);
    let disk = create(&sim);
    write(&disk, 0, 2);
    for seal in 0..300 {
        disk.snapshot_runtime().unwrap();
        write(&disk, 1 + seal % 8, 3 + seal);
        let before = sim.host().reads;
        assert_eq!(read_stamps(&disk, 0..1), [2]);
        assert_eq!(sim.host().reads - before, 1);
    }
}

#[test]
fn writing_and_discarding_for_ever_keeps_the_log_short() {
    let sim = Sim::new(0);
    let disk = create(&sim);
    for round in 2..5000 {
        write(&disk, 7, round);
        disk.discard(7 * SECTOR, SECTOR).unwrap();
        assert!(sim.host().file("log").len() < 2048);
    }
    assert_eq!(sim.list().unwrap(), ["log", "top-0.lsmt"]);
}

#[test]
fn a_flush_does_not_vouch_for_work_done_while_it_runs() {
    for seed in seeds(300) {
        let sim = Sim::new(seed);
        let disk = Arc::new(create(&sim));
        write(&disk, 0, 2);
        let (other, mut rng, mut sector) = (Arc::clone(&disk), SmallRng::seed_from_u64(seed), 0);
        *sim.after_sync.lock() = Some(Box::new(move || {
            sector += 1;
            write(&other, sector, 2);
            if rng.random_bool(0.3) {
                other.snapshot_runtime().unwrap();
            }
        }));
        disk.flush().unwrap();
        *sim.after_sync.lock() = None;
        let flushed = if seed % 2 == 0 { disk.flush().map(|()| 4).unwrap() } else { 1 };

        let stamps = read_stamps(&reopen(&sim, Fault::PowerCut).unwrap(), 0..4);
        assert!(stamps[..flushed].iter().all(|&stamp| stamp == 2), "{stamps:?}");
        assert!(stamps[flushed..].iter().all(|&stamp| stamp == 1 || stamp == 2), "{stamps:?}");
    }
}

#[test]
fn a_failed_sync_stops_the_disk_and_its_sealed_layers() {
    let sim = Sim::new(0);
    let disk = create(&sim);
    write(&disk, 0, 2);
    disk.flush().unwrap();
    write(&disk, 1, 3);
    let layer = disk.snapshot_runtime().unwrap();
    sim.host().plan = Some((Fault::Error, 0));
    assert_eq!(disk.flush().unwrap_err().errno(), rustix::io::Errno::NOSPC.raw_os_error());
    assert!(matches!(disk.flush(), Err(Error::WritesLost { .. })));
    assert!(layer.write_to(Vec::new()).is_err());

    let disk = reopen(&sim, Fault::Kill).unwrap();
    assert!(disk.rolled_back());
    assert_eq!(read_stamps(&disk, 0..2), [2, 1]);
}

#[test]
fn damage_to_any_metadata_is_an_error_that_names_the_file() {
    let sim = Sim::new(0);
    let disk = create(&sim);
    write(&disk, 0, 2);
    disk.discard(4 * SECTOR, SECTOR).unwrap();
    disk.snapshot_runtime().unwrap();
    write(&disk, 1, 3);
    disk.flush().unwrap();
    drop(disk);

    for name in sim.list().unwrap() {
        let good = sim.host().file(&name).clone();
        let expect_refusal = |bytes: Vec<u8>| {
            *sim.host().file(&name) = bytes;
            match reopen(&sim, Fault::Kill) {
                Err(Error::Damaged { name: blamed, .. }) => assert_eq!(blamed, format!("sim/{name}")),
                other => panic!("{name}: {other:?}"),
            }
        };
        let data = if name == "log" { 0..0 } else { 4096..4096 + SIZE as usize };
        for at in (0..good.len()).filter(|at| !data.contains(at)) {
            let mut flipped = good.clone();
            flipped[at] ^= 1 << (at % 8);
            expect_refusal(flipped);
        }
        for len in (1..good.len()).step_by(31) {
            expect_refusal(good[..len].to_vec());
        }
        *sim.host().file(&name) = good;
    }
    assert_eq!(read_stamps(&reopen(&sim, Fault::Kill).unwrap(), 0..5), [2, 3, 1, 1, 0]);
    sim.remove("top-0.lsmt").unwrap();
    assert!(matches!(reopen(&sim, Fault::Kill), Err(Error::Damaged { name, .. }) if name == "sim/top-0.lsmt"));
}

#[test]
fn extents_match_an_array_and_stay_joined() {
    for seed in seeds(50) {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (mut extents, mut array) = (Extents::new(), [None; 64]);
        for _ in 0..100 {
            let start = rng.random_range(0..64);
            let (end, value) = (64.min(start + rng.random_range(1..10)), rng.random_range(0..3));
            extents.set(start as u64..end as u64, value);
            array[start..end].fill(Some(value));
            assert_eq!(extents.len(), array.chunk_by(|a, b| a == b).filter(|run| run[0].is_some()).count());
            for at in 0..64 {
                let run = array[at..].iter().take_while(|&&other| other == array[at]).count();
                assert_eq!(extents.first_in(at as u64..64), (array[at], (at + run) as u64));
            }
        }
    }
}
