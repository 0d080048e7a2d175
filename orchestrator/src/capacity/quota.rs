//! Keeps requests that arrive together from taking a team over its quota of snapshots, templates or volumes.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::concurrency::KeyedLocks;
use crate::model::{CapacityError, Result, Team};

#[derive(Default)]
pub(crate) struct QuotaReservations {
    deciding: KeyedLocks,
    /// How many are being made, by team and kind.
    under_way: Mutex<HashMap<String, watch::Sender<u64>>>,
}

/// Counts as one more until it is dropped, by when the thing must exist or have failed.
pub(crate) struct QuotaReservation(watch::Sender<u64>);

impl Drop for QuotaReservation {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl QuotaReservations {
    /// Reserves room for one more beside the `existing` ones. Without a limit nothing is counted.
    pub async fn reserve<Count: Future<Output = Result<usize>>>(
        &self,
        team: &Team,
        what: &'static str,
        most: Option<u64>,
        existing: impl Fn() -> Count,
    ) -> Result<Option<QuotaReservation>> {
        let Some(most) = most else { return Ok(None) };
        let key = format!("{team} {what}");
        let _one_at_a_time = self.deciding.lock(&key).await;
        let under_way = self.under_way.lock().entry(key).or_default().clone();
        let mut changes = under_way.subscribe();
        loop {
            let ahead = *changes.borrow_and_update();
            if existing().await? as u64 + ahead < most {
                under_way.send_modify(|count| *count += 1);
                return Ok(Some(QuotaReservation(under_way)));
            }
            if ahead == 0 {
                return Err(CapacityError::OverQuota { team: team.clone(), what, most }.into());
            }
            // One that is ahead may have been counted twice, or may fail.
            let _ = changes.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures_util::future::join_all;

    use super::*;
    use crate::model::Error;

    #[tokio::test]
    async fn a_burst_fills_the_quota_exactly_although_some_fail() {
        let (reservations, team, made) = (QuotaReservations::default(), Team::named("a").unwrap(), AtomicUsize::new(0));
        let make = async |number: usize| {
            let existing = async || Ok(made.load(Ordering::Relaxed));
            let _reserved = reservations.reserve(&team, "snapshots", Some(3), existing).await?;
            tokio::task::yield_now().await;
            made.fetch_add(usize::from(number > 1), Ordering::Relaxed);
            tokio::task::yield_now().await;
            Ok::<_, Error>(())
        };
        let refused = join_all((0..8).map(make)).await.iter().filter(|outcome| outcome.is_err()).count();
        assert_eq!((made.into_inner(), refused), (3, 3));
    }
}
