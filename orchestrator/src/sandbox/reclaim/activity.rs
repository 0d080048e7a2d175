//! Tells from a VM's use of CPU and memory what should be done about it.

use std::time::{Duration, Instant};

use aenv_proto::daemon::Load;

use crate::capacity::MemoryPressure;

/// A guest that uses more than this part of one CPU is busy. Timers and light background jobs stay below it.
const BUSY_PART: u32 = 10;
/// So is one that waits for a CPU this part of the time, however little a crowded host gives it.
const STARVED_PART: u32 = 2;
/// Shorter samples say little about that.
const CPU_WINDOW: Duration = Duration::from_secs(1);
/// While memory is short, this long without work is idle.
const BRIEFLY: Duration = Duration::from_secs(2);
/// A guest reports free pages every 2 s, a part of them each time.
const REPORTED_WITHIN: Duration = Duration::from_secs(8);
/// A restored guest faults in about this much again, so it is not worth moving for less.
const MIN_GAIN: u64 = 32 << 20;
const RETRY: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReclaimAction {
    Trim,
    Reclaim,
    Hold,
    ReclaimAndHold,
    Release,
}

#[derive(Clone, Copy)]
pub struct ReclaimPolicy {
    pub idle_after: Option<Duration>,
    /// What a VMM keeps to itself, whatever its guest does.
    pub vmm_bytes: u64,
}

pub struct Activity {
    pub load: Load,
    pub busy_at: Instant,
    /// The end of the last window. Nothing is known of the time since, which on a large node may be long.
    seen_at: Instant,
    /// The start of the current window, unless the node's own work falls into it.
    window: Option<(Instant, Load)>,
    /// Its private bytes before the host ran out, or when it was last stopped.
    mark: u64,
    trimmed_at: Option<Instant>,
    failed_at: Option<Instant>,
}

impl Activity {
    pub fn new(load: Load, now: Instant) -> Self {
        Self {
            load,
            busy_at: now,
            seen_at: now,
            window: None,
            mark: load.private_bytes,
            trimmed_at: None,
            failed_at: None,
        }
    }

    pub fn observe(&mut self, load: Load, pressure: MemoryPressure, last_request: Instant, now: Instant) {
        match self.window {
            Some((began, _)) if now - began < CPU_WINDOW => {}
            window => {
                let was_busy = |(began, then): (Instant, Load)| {
                    let over = |count: u64, earlier, part| {
                        Duration::from_micros(count.saturating_sub(earlier)) > (now - began) / part
                    };
                    over(load.cpu_micros, then.cpu_micros, BUSY_PART)
                        || over(load.starved_micros, then.starved_micros, STARVED_PART)
                };
                if window.is_some_and(was_busy) {
                    self.busy_at = now;
                }
                self.seen_at = window.map_or(self.seen_at, |_| now);
                self.window = Some((now, load));
            }
        }
        self.busy_at = self.busy_at.max(last_request);
        self.trimmed_at = self.trimmed_at.filter(|trimmed| *trimmed > self.busy_at);
        self.mark =
            if pressure == MemoryPressure::Critical { self.mark.min(load.private_bytes) } else { load.private_bytes };
        self.load = load;
    }

    pub fn has_done(&mut self, action: ReclaimAction, has_failed: bool, now: Instant) {
        (self.window, self.mark) = (None, self.load.private_bytes);
        match action {
            ReclaimAction::Trim => self.trimmed_at = Some(now),
            _ if has_failed => self.failed_at = Some(now),
            // This value stands until the sandbox is measured again.
            ReclaimAction::Reclaim | ReclaimAction::ReclaimAndHold => self.load.private_bytes = 0,
            ReclaimAction::Hold | ReclaimAction::Release => {}
        }
    }

    pub fn next(
        &self,
        policy: ReclaimPolicy,
        pressure: MemoryPressure,
        is_held: bool,
        now: Instant,
    ) -> Option<ReclaimAction> {
        let is_large = self.load.private_bytes > policy.vmm_bytes + MIN_GAIN;
        let may_reclaim = is_large && self.failed_at.is_none_or(|failed| now - failed > RETRY);
        let is_idle_for = |time| self.seen_at - self.busy_at >= time;
        match pressure {
            MemoryPressure::Critical
                if self.load.private_bytes > self.mark.max(policy.vmm_bytes) + MIN_GAIN && !is_held =>
            {
                Some(ReclaimAction::Hold)
            }
            MemoryPressure::Critical if !may_reclaim => None,
            MemoryPressure::Critical => Some(ReclaimAction::ReclaimAndHold),
            // Only a held guest is reclaimed, because a running one would grow right back.
            MemoryPressure::High if is_held && may_reclaim => Some(ReclaimAction::Reclaim),
            _ if is_held => Some(ReclaimAction::Release),
            _ if !may_reclaim => None,
            MemoryPressure::High => is_idle_for(BRIEFLY).then_some(ReclaimAction::Reclaim),
            MemoryPressure::Low if !policy.idle_after.is_some_and(is_idle_for) => None,
            MemoryPressure::Low => match self.trimmed_at {
                None => Some(ReclaimAction::Trim),
                Some(trimmed) => (self.seen_at - trimmed >= REPORTED_WITHIN).then_some(ReclaimAction::Reclaim),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: ReclaimPolicy = ReclaimPolicy { idle_after: Some(Duration::from_secs(30)), vmm_bytes: 0 };

    /// The seconds at which actions are taken on a guest with this many MiB and milliseconds of CPU in each second.
    fn actions(pressure: MemoryPressure, guest: impl Fn(u64) -> (u64, u64)) -> Vec<(u64, ReclaimAction)> {
        let (start, mut load, mut done) = (Instant::now(), Load::default(), Vec::new());
        let (mut activity, mut freed, mut is_held) = (Activity::new(load, start), 0, false);
        for second in 1..100 {
            let (now, (mib, millis)) = (start + Duration::from_secs(second), guest(second));
            if !is_held {
                (load.private_bytes, load.cpu_micros) = ((mib - freed) << 20, load.cpu_micros + millis * 1000);
            }
            activity.observe(load, pressure, start, now);
            let Some(action) = activity.next(POLICY, pressure, is_held, now) else { continue };
            if matches!(action, ReclaimAction::Reclaim | ReclaimAction::ReclaimAndHold) {
                (freed, load.private_bytes) = (mib, 0);
            }
            is_held = matches!(action, ReclaimAction::Hold | ReclaimAction::ReclaimAndHold);
            load.cpu_micros += 900_000;
            activity.has_done(action, false, now);
            done.push((second, action));
        }
        done
    }

    #[test]
    fn only_a_large_idle_guest_is_trimmed_and_then_moved() {
        assert_eq!(
            actions(MemoryPressure::Low, |_| (100, 5)),
            [(30, ReclaimAction::Trim), (38, ReclaimAction::Reclaim)]
        );
        let at_work = |second| (100, if second <= 20 { 500 } else { 5 });
        assert_eq!(actions(MemoryPressure::Low, at_work), [(50, ReclaimAction::Trim), (58, ReclaimAction::Reclaim)]);
        assert_eq!(actions(MemoryPressure::Low, |_| (100, 500)), []);
        assert_eq!(actions(MemoryPressure::Low, |_| (10, 5)), []);
    }

    #[test]
    fn a_guest_that_waits_for_a_cpu_is_not_idle() {
        let start = Instant::now();
        for (starved_millis, expected) in [(900, None), (100, Some(ReclaimAction::Trim))] {
            let mut activity = Activity::new(Load::default(), start);
            for second in 1..=40 {
                let (cpu_micros, starved_micros) = (second * 50_000, second * starved_millis * 1000);
                let load = Load { cpu_micros, starved_micros, private_bytes: 100 << 20, ..Load::default() };
                activity.observe(load, MemoryPressure::Low, start, start + Duration::from_secs(second));
            }
            assert_eq!(activity.next(POLICY, MemoryPressure::Low, false, start + Duration::from_secs(40)), expected);
        }
    }

    #[test]
    fn time_in_which_nobody_looked_is_not_idle() {
        let (start, load) = (Instant::now(), Load { private_bytes: 100 << 20, ..Load::default() });
        assert_eq!(
            Activity::new(load, start).next(POLICY, MemoryPressure::Low, false, start + Duration::from_secs(99)),
            None
        );
    }

    #[test]
    fn under_pressure_the_idle_go_first_and_the_growing_are_stopped() {
        assert_eq!(actions(MemoryPressure::High, |_| (100, 5)), [(2, ReclaimAction::Reclaim)]);
        assert_eq!(actions(MemoryPressure::High, |second| (100 * second, 500)), []);
        assert_eq!(
            actions(MemoryPressure::Critical, |second| (100 * second, 500)),
            [(1, ReclaimAction::Hold), (2, ReclaimAction::ReclaimAndHold)]
        );
    }
}
