//! How many of something were lately asked for at about the same time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A wave begins with a request, and takes in those of so long. That is about how long a pool must last unfilled.
const WAVE: Duration = Duration::from_secs(5);
pub const REMEMBERED_FOR: Duration = Duration::from_secs(120);

/// Each wave's start and size, the oldest first.
#[derive(Default)]
pub struct Demand(VecDeque<(Instant, usize)>);

impl Demand {
    pub fn note(&mut self, now: Instant) {
        match self.0.back_mut() {
            Some((began, size)) if now - *began < WAVE => *size += 1,
            _ => self.0.push_back((now, 1)),
        }
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.0.retain(|(began, _)| now - *began < REMEMBERED_FOR);
    }

    /// The size that so many waves have reached.
    pub fn reached_by(&self, waves: usize) -> usize {
        let mut sizes = Vec::from_iter(self.0.iter().map(|(_, size)| *size));
        sizes.sort_unstable();
        sizes.into_iter().nth_back(waves - 1).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_counts_once_and_is_forgotten() {
        let (mut demand, start) = (Demand::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        (0..16).for_each(|number| demand.note(at(number / 4)));
        assert_eq!((demand.reached_by(1), demand.reached_by(2)), (16, 0));
        (0..8).for_each(|_| demand.note(at(60)));
        assert_eq!((demand.reached_by(1), demand.reached_by(2)), (16, 8));
        demand.forget_old(at(121));
        assert_eq!((demand.reached_by(1), demand.reached_by(2)), (8, 0));
    }
}
