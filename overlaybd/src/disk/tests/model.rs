//! Random work and faults, checked against a model of which values each sector may hold.

use std::ops::Range;
use std::sync::Arc;

use rand::prelude::*;

use super::sim::{Fault, INJECTED, Sim};
use super::{SECTORS, SIZE, lower, read_stamps, seeds, stack_stamps, stamped};
use crate::{Disk, Error, Result, SECTOR, Stack};

const FAULTS: [Fault; 3] = [Fault::Error, Fault::Kill, Fault::PowerCut];

struct World {
    rng: SmallRng,
    sim: Sim,
    lower: Arc<Stack>,
    /// For each sector, the values that a read may return: one, unless a write failed.
    current: Vec<Vec<u64>>,
    /// For each sector, the values that a power cut may leave: the flushed one and all written since.
    durable: Vec<Vec<u64>>,
    /// What the disk held at each seal.
    images: Vec<Vec<u64>>,
    flushed_seals: usize,
    created: bool,
    flushed: bool,
    writes: u64,
    /// Whether the next opening is entitled to lose unflushed work.
    may_roll_back: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let lower = Arc::new(Stack::new(vec![lower()]).unwrap());
        let values: Vec<_> = stack_stamps(&lower).into_iter().map(|stamp| vec![stamp]).collect();
        Self {
            rng: SmallRng::seed_from_u64(seed),
            sim: Sim::new(!seed),
            lower,
            current: values.clone(),
            durable: values,
            images: Vec::new(),
            flushed_seals: 0,
            created: false,
            flushed: false,
            writes: 1,
            may_roll_back: false,
        }
    }

    /// Simulates one process, which opens the disk and works until it crashes or has taken `steps`. Returns whether the
    /// fault occurred.
    fn live(&mut self, plan: Option<(Fault, u64)>, steps: usize) -> bool {
        self.sim.host().plan = plan;
        if let Some(disk) = self.open() {
            // Some processes seldom flush or seal, so that the log grows until it is rewritten.
            let calm = self.rng.random_bool(0.5);
            for _ in 0..steps {
                let failed = self
                    .step(&disk, calm)
                    .inspect_err(|error| assert!(error.to_string().contains(INJECTED), "{error}"))
                    .is_err();
                if self.sim.host().crashed.is_some() {
                    break;
                }
                if failed && matches!(disk.read_at(&mut [0; 512], 0), Err(Error::WritesLost { .. })) {
                    assert!(disk.flush().is_err() && disk.snapshot_runtime().is_err() && disk.discard(0, 512).is_err());
                    self.may_roll_back = true;
                    break;
                }
                if failed {
                    self.observe(&disk);
                }
            }
        }
        let mut host = self.sim.host();
        let struck = host.plan.take().is_none();
        if host.crashed.is_none() && self.rng.random_bool(0.3) {
            host.crashed = Some(Fault::PowerCut);
        }
        self.may_roll_back |= host.crashed == Some(Fault::PowerCut);
        host.restart();
        struck
    }

    fn open(&mut self) -> Option<Disk> {
        let (lower, dir) = (Arc::clone(&self.lower), Box::new(self.sim.clone()));
        if !self.created {
            self.sim.host().wipe();
            self.may_roll_back = false;
            return Disk::create_in(lower, dir, SIZE).ok().inspect(|_| self.created = true);
        }
        let disk = match Disk::open_in(lower, dir) {
            Ok(disk) => disk,
            Err(error) if error.to_string().contains(INJECTED) => return None,
            Err(Error::NoDisk { .. } | Error::Damaged { .. }) if self.may_roll_back && !self.flushed => {
                let (rng, sim) = (self.rng.clone(), self.sim.clone());
                *self = Self { rng, sim, ..Self::new(0) };
                return None;
            }
            Err(error) => panic!("cannot reopen: {error}"),
        };
        assert!(self.may_roll_back || !disk.rolled_back());
        let layers = disk.sealed_layers();
        if std::mem::take(&mut self.may_roll_back) {
            self.current = self.durable.clone();
            assert!(layers.len() >= self.flushed_seals, "a flushed seal is gone");
            self.images.truncate(layers.len());
        }
        let image = self.observe(&disk);
        // A seal that a crash interrupted may have happened, and then nothing was written after it.
        if layers.len() == self.images.len() + 1 {
            self.images.push(image);
        }
        assert_eq!(layers.len(), self.images.len(), "a seal is gone");
        for depth in 1..=layers.len() {
            self.check_seal(&disk, depth);
        }
        Some(disk)
    }

    /// Reads and checks the whole disk. From then on, the model accepts only the values that were read.
    fn observe(&mut self, disk: &Disk) -> Vec<u64> {
        let image = read_stamps(disk, 0..SECTORS);
        for (sector, (allowed, &stamp)) in self.current.iter_mut().zip(&image).enumerate() {
            assert!(allowed.contains(&stamp), "sector {sector} holds write {stamp}, not one of {allowed:?}");
            *allowed = vec![stamp];
        }
        image
    }

    fn check_seal(&self, disk: &Disk, depth: usize) {
        let layers = std::iter::once(lower()).chain(disk.sealed_layers().into_iter().take(depth)).collect();
        assert_eq!(stack_stamps(&Stack::new(layers).unwrap()), self.images[depth - 1], "seal {depth} changed");
    }

    fn step(&mut self, disk: &Disk, calm: bool) -> Result<()> {
        let start = self.rng.random_range(0..SECTORS);
        let longest = if self.rng.random_bool(0.9) { 6 } else { SECTORS };
        let range = start..SECTORS.min(start + self.rng.random_range(1..=longest));
        match self.rng.random_range(0..if calm { 200 } else { 16 }) {
            0 | 1 => {
                disk.flush()?;
                self.durable = self.current.clone();
                (self.flushed, self.flushed_seals) = (true, self.images.len());
            }
            2 => {
                let image = self.observe(disk);
                disk.snapshot_runtime()?;
                self.images.push(image);
                self.check_seal(disk, self.images.len());
            }
            choice if choice % 5 == 0 => {
                for (sector, stamp) in range.clone().zip(read_stamps(disk, range)) {
                    assert_eq!(self.current[sector as usize], [stamp], "sector {sector}");
                }
            }
            choice if choice % 2 == 0 => {
                let outcome = disk.discard(start * SECTOR, (range.end - start) * SECTOR);
                self.note(range, 0, outcome)?;
            }
            _ => {
                self.writes += 1;
                let outcome = disk.write_at(&stamped(range.clone(), self.writes), start * SECTOR);
                self.note(range, self.writes, outcome)?;
            }
        }
        Ok(())
    }

    fn note(&mut self, range: Range<u64>, stamp: u64, outcome: Result<()>) -> Result<()> {
        for sector in range.map(|sector| sector as usize) {
            if outcome.is_ok() {
                self.current[sector].clear();
            }
            self.current[sector].push(stamp);
            self.durable[sector].push(stamp);
        }
        outcome
    }
}

#[test]
fn a_fault_at_each_call_in_turn_loses_nothing_promised() {
    for seed in seeds(12) {
        for fault in FAULTS {
            for call in 0.. {
                let mut world = World::new(seed);
                let struck = world.live(Some((fault, call)), 160);
                world.live(None, 20);
                world.live(None, 0);
                if !struck {
                    break;
                }
            }
        }
    }
}

#[test]
fn repeated_faults_lose_nothing_promised() {
    for seed in seeds(1000) {
        let mut world = World::new(seed);
        for _ in 0..12 {
            // Early faults strike during recovery.
            let horizon = *[8, 60, 400].choose(&mut world.rng).unwrap();
            let plan = (*FAULTS.choose(&mut world.rng).unwrap(), world.rng.random_range(0..horizon));
            let steps = world.rng.random_range(0..200);
            world.live(Some(plan), steps);
        }
        world.live(None, 0);
    }
}
