//! Summary statistics of timing samples.

use std::time::Duration;

use serde::Serialize;

#[derive(Serialize, Clone, Copy)]
pub struct Summary {
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub min_ms: f64,
    pub max_ms: f64,
}

impl Summary {
    /// Computes percentiles by nearest rank, so with fewer than 100 samples p99 is the slowest one. `samples` must not
    /// be empty.
    pub fn of(samples: impl IntoIterator<Item = Duration>) -> Self {
        let mut samples: Vec<Duration> = samples.into_iter().collect();
        samples.sort();
        let at = |percent: usize| samples[(samples.len() * percent).div_ceil(100).max(1) - 1].as_micros() as f64 / 1e3;
        Self { p50_ms: at(50), p99_ms: at(99), min_ms: at(0), max_ms: at(100) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let of = |count: u64| Summary::of((1..=count).rev().map(Duration::from_millis));
        assert_eq!((of(200).p50_ms, of(200).p99_ms, of(200).min_ms, of(200).max_ms), (100.0, 198.0, 1.0, 200.0));
        assert_eq!((of(5).p50_ms, of(5).p99_ms), (3.0, 5.0));
        assert_eq!((of(1).p50_ms, of(1).p99_ms), (1.0, 1.0));
    }
}
