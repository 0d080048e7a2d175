//! How many of something were lately asked for at about the same time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A wave begins with a request, and takes in those of so long. That is about how long a pool must last unfilled.
const WAVE: Duration = Duration::from_secs(5);
const RECENT: Duration = Duration::from_secs(120);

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

    pub fn forget_older_than(&mut self, age: Duration, now: Instant) {
        self.0.retain(|(began, _)| now - *began < age);
    }

    pub fn largest(&self) -> usize {
        self.0.iter().map(|(_, size)| *size).max().unwrap_or(0)
    }

    /// How many starts from one template are likely to come at once.
    ///
    /// A task's group of rollouts comes once, and then the next image. So among other templates, one counts only from its
    /// second wave on, and not for long. A burst from the only template in use is taken to come again.
    pub fn likely_again(&self, is_only_template: bool, now: Instant) -> usize {
        if is_only_template && self.largest() > 1 {
            return self.largest();
        }
        let counts = |began: &Instant| is_only_template || now - *began < RECENT;
        let mut sizes = Vec::from_iter(self.0.iter().filter(|(began, _)| counts(began)).map(|(_, size)| *size));
        sizes.sort_unstable();
        sizes.into_iter().nth_back(1).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_expected_again_if_it_has_repeated_or_its_template_is_the_only_one() {
        let (mut demand, start) = (Demand::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let expected = |demand: &Demand, now| [false, true].map(|is_only| demand.likely_again(is_only, at(now)));
        demand.note(at(0));
        assert_eq!((demand.largest(), expected(&demand, 0)), (1, [0, 0]));
        (1..16).for_each(|number| demand.note(at(number / 4)));
        assert_eq!((demand.largest(), expected(&demand, 10)), (16, [0, 16]));
        (0..8).for_each(|_| demand.note(at(60)));
        assert_eq!((expected(&demand, 60), expected(&demand, 121)), ([8, 16], [0, 16]));
        demand.forget_older_than(Duration::from_secs(900), at(901));
        assert_eq!(demand.largest(), 8);
    }
}
