//! The real directory and scheduler, on simulated nodes, beside round robin.
//!
//! Groups of rollouts draw their images by Zipf's law. Each group goes through the gateways in turn before any of it has started.
//! A node's cache is the images that it used last, and a start is cold if that lacks its image.

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::{Duration, Instant};

use aenv_cluster::Key;
use aenv_cluster::directory::{Directory, NodeIndex, Reachability};
use aenv_cluster::schedule::PlacementRequest;
use aenv_cluster::wire::{KeyChanges, NodeStatus, SandboxSummary, Update};
use hashlink::LruCache;
use rand::distr::weighted::WeightedIndex;
use rand::prelude::*;

const NODES: usize = 1000;
const GATEWAYS: usize = 3;
const MAX_SANDBOXES: u32 = 256;
const ALIVE: usize = 100_000;
const STARTS: usize = 3 * ALIVE;
const IMAGES: usize = 50_000;
const CACHED_IMAGES: usize = 100;

#[derive(Default)]
struct Outcome {
    cold: usize,
    fullest: u64,
    /// Placing, following the node's updates, and finding the sandbox again: all that one gateway does for its starts.
    spent: Duration,
}

fn status(number: usize, running: u64) -> Update {
    let (id, memory_mib, gateways) = (number.to_string(), 1 << 18, GATEWAYS as u32);
    let available_mib = memory_mib - 512 * running.min(500);
    Update::Status(NodeStatus {
        id,
        cpus: 32,
        max_sandboxes: MAX_SANDBOXES,
        memory_mib,
        available_mib,
        gateways,
        is_ready: true,
        ..NodeStatus::default()
    })
}

fn simulate(group: usize, is_scheduled: bool) -> Outcome {
    let mut gateways: [Directory; GATEWAYS] = Default::default();
    for (directory, number) in (0..GATEWAYS).flat_map(|gateway| (0..NODES).map(move |number| (gateway, number))) {
        gateways[directory].replace(&number.to_string(), Reachability::Connected, [status(number, 0)]);
    }
    let popularity = WeightedIndex::new((1..=IMAGES).map(|rank| 1.0 / rank as f64)).expect("the weights are positive");
    let mut caches = vec![LruCache::<Key, ()>::new_unbounded(); NODES];
    let (mut rng, mut alive, mut running, mut outcome) =
        (SmallRng::seed_from_u64(1), VecDeque::new(), [0; NODES], Outcome::default());
    for first in (0..STARTS).step_by(group) {
        let placement = PlacementRequest::new(Key::origin("", &popularity.sample(&mut rng).to_string()));
        let began = Instant::now();
        let place = |number: usize| match is_scheduled {
            true => gateways[number % GATEWAYS].place(&placement).expect("there is room"),
            false => NodeIndex(number % NODES),
        };
        let indices = Vec::from_iter((first..first + group).map(place));
        outcome.spent += began.elapsed();

        for (number, index) in (first..).zip(indices) {
            let (id, cache) = (format!("{number:020}"), &mut caches[index.0]);
            let mut updates =
                vec![(index, Update::Sandbox(SandboxSummary { id: id.clone(), ..SandboxSummary::default() }))];
            if cache.insert(placement.origin, ()).is_none() {
                outcome.cold += 1;
                let evicted = (cache.len() > CACHED_IMAGES).then(|| cache.remove_lru()).flatten();
                let removed = Vec::from_iter(evicted.map(|(key, ())| key));
                updates.push((index, Update::Keys(KeyChanges { added: vec![placement.origin], removed })));
            }
            running[index.0] += 1;
            outcome.fullest = outcome.fullest.max(running[index.0]);
            updates.push((index, status(index.0, running[index.0])));
            alive.push_back((index, id.clone()));
            if alive.len() > ALIVE {
                let (index, id) = alive.swap_remove_back(rng.random_range(0..ALIVE)).expect("there are so many");
                running[index.0] -= 1;
                updates.extend([(index, Update::SandboxGone(id)), (index, status(index.0, running[index.0]))]);
            }
            let began = Instant::now();
            if is_scheduled {
                gateways[number % GATEWAYS].finish_start(placement.origin, index);
                for directory in &mut gateways {
                    updates.iter().for_each(|(index, update)| directory.apply(*index, update.clone()));
                }
                assert_eq!(black_box(gateways[0].find(&id)).map(|(found, _)| found), Some(index));
            }
            outcome.spent += began.elapsed();
        }
    }
    outcome
}

fn main() {
    println!("SIMULATED: {NODES} nodes, {GATEWAYS} gateways on one core, {ALIVE} sandboxes at a time, {IMAGES} images");
    for group in [1, 8, 64] {
        let (ours, turns) = (simulate(group, true), simulate(group, false));
        println!(
            "groups of {group}: {:.0} placements a second; {} cold starts, {:.2} of round robin's; the fullest node ran {} ({})",
            STARTS as f64 / ours.spent.as_secs_f64(),
            ours.cold,
            ours.cold as f64 / turns.cold as f64,
            ours.fullest,
            turns.fullest,
        );
    }
}
