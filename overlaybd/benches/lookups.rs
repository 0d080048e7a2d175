//! Index lookups at random offsets, as a ratio to `partition_point` on the same ends in the same run.
//!
//! Independent lookups may overlap in the CPU. Chained ones cannot, as each offset depends on the answer before it.

#[path = "../src/index.rs"]
#[allow(dead_code)]
mod index;

use std::hint::black_box;
use std::time::Instant;

use index::{Index, Method};
use rand::prelude::*;

const LOOKUPS: usize = 100_000;
/// Short rounds taken in turn, and their median, keep a busy host from favouring one case.
const ROUNDS: usize = 41;

/// Nanoseconds a lookup, and the sum of the answers.
fn time<const CHAINED: bool>(offsets: &[u64], find: impl Fn(u64) -> usize) -> (f64, usize) {
    let start = Instant::now();
    let step =
        |sum: usize, offset: &u64| sum.wrapping_add(find(if CHAINED { offset ^ (sum as u64 & 1) } else { *offset }));
    let sum = black_box(offsets).iter().fold(0, step);
    (start.elapsed().as_nanos() as f64 / offsets.len() as f64, sum)
}

fn compare<const CHAINED: bool>(ends: &[u64], rng: &mut SmallRng) {
    let methods = Method::all();
    let indexes: Vec<_> = methods.iter().map(|method| Index::new(ends.iter().copied(), *method)).collect();
    let mut samples = vec![Vec::new(); 1 + indexes.len()];
    for _ in 0..ROUNDS {
        let offsets: Vec<u64> = (0..LOOKUPS).map(|_| rng.random_range(0..ends[ends.len() - 1])).collect();
        let (plain, expected) = time::<CHAINED>(&offsets, |offset| ends.partition_point(|end| *end <= offset));
        samples[0].push(plain);
        for (index, samples) in indexes.iter().zip(&mut samples[1..]) {
            let (own, sum) = time::<CHAINED>(&offsets, |offset| index.passed(offset));
            assert_eq!(sum, expected);
            samples.push(own);
        }
    }
    samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
    let plain = samples[0][ROUNDS / 2];
    print!("{:>9} {:<12} partition_point {plain:>6.1} ns", ends.len(), if CHAINED { "chained" } else { "independent" });
    for (method, samples) in methods.iter().zip(&samples[1..]) {
        print!("   {} {:>5.1} ns {:>4.1} x", method.name, samples[ROUNDS / 2], plain / samples[ROUNDS / 2]);
    }
    println!();
}

fn main() {
    let mut rng = SmallRng::seed_from_u64(0);
    for count in [1_000, 10_000, 100_000, 1_000_000] {
        let mut end = 0;
        let next = |_| {
            end += 4096 * rng.random_range(1..=16);
            end
        };
        let ends: Vec<u64> = (0..count).map(next).collect();
        compare::<false>(&ends, &mut rng);
        compare::<true>(&ends, &mut rng);
    }
}
