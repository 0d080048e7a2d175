//! The queues for guests that build. Creates have their own, so that none waits behind a build's steps.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::Team;

/// A step may hang until its limit, so a queue has more guests than CPUs on a small host.
const MIN_GUESTS: usize = 8;

/// Lets so many guests run at once, of which a team gets at most half. The operator may take all.
pub struct Queue {
    all: Arc<Semaphore>,
    share: usize,
    teams: Mutex<HashMap<Team, Arc<Semaphore>>>,
}

/// The right to run one guest.
pub struct Permit {
    _of_the_team: Option<OwnedSemaphorePermit>,
    _of_all: OwnedSemaphorePermit,
}

impl Queue {
    pub fn for_this_host() -> Self {
        Self::new(aenv_host::cpu_count().max(MIN_GUESTS))
    }

    fn new(guests: usize) -> Self {
        Self { all: Semaphore::new(guests).into(), share: guests / 2, teams: Mutex::default() }
    }

    /// What a team asks for beyond its share waits aside, and so is ahead of no other team.
    pub async fn enter(&self, team: &Team) -> Permit {
        let acquire = async |free: Arc<Semaphore>| free.acquire_owned().await.expect("it is never closed");
        let _of_the_team = match team.is_operator() {
            true => None,
            false => Some(acquire(self.share_of(team)).await),
        };
        Permit { _of_the_team, _of_all: acquire(self.all.clone()).await }
    }

    fn share_of(&self, team: &Team) -> Arc<Semaphore> {
        self.teams.lock().entry(team.clone()).or_insert_with(|| Semaphore::new(self.share).into()).clone()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_team_at_its_share_holds_up_no_other() {
        let (queue, busy, other) = (Queue::new(4), Team::named("busy").unwrap(), Team::named("other").unwrap());
        let (first, _second) = (queue.enter(&busy).await, queue.enter(&busy).await);
        let mut third = queue.enter(&busy).boxed();
        assert!((&mut third).now_or_never().is_none());

        let others = [&other, &Team::Operator].map(|team| queue.enter(team).now_or_never());
        assert!(others.iter().all(Option::is_some));
        assert!(queue.enter(&Team::Operator).now_or_never().is_none());
        drop(first);
        assert!(third.now_or_never().is_some());
    }
}
