//! A team's quota over all nodes. The directory has what runs, and each start that is under way holds a reservation.
//!
//! A start is in every gateway's directory before its reservation ends, so no start goes uncounted.

use std::collections::HashSet;
use std::sync::Arc;

use aenv_cluster::Key;
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::wire::{ListSnapshotIdsRequest, Load, SandboxSummary, TeamName};
use aenv_orchestrator::{CapacityError, Error, Team};
use futures_util::future::try_join_all;

use super::client::NodeClient;
use super::cluster::Cluster;
use super::reservation::Reservation;
use super::view::owner_of;
use crate::auth::Keys;
use crate::control::Answer;

#[derive(Clone)]
pub struct Quotas {
    pub cluster: Arc<Cluster>,
    pub keys: Arc<Keys>,
}

/// Keeps the admitted starts counted against the quota until it is dropped.
pub struct Admission {
    /// How many of the starts that were asked for may go ahead.
    pub count: usize,
    /// Why no more of them may.
    pub limit: Option<Error>,
    _reservation: Option<Reservation>,
}

impl Admission {
    /// Fails unless every start was admitted.
    pub fn require_all(mut self) -> Answer<Self> {
        self.limit.take().map_or(Ok(self), |limit| Err(limit.into()))
    }
}

impl Quotas {
    /// Whether [`Self::admit`] needs to know the size of the team's sandboxes.
    pub fn limits_size(&self, team: &Team) -> bool {
        let quota = self.keys.quota(team);
        quota.cpus.or(quota.memory_mb).is_some()
    }

    /// Admits up to `count` starts, each of which needs `each`.
    pub async fn admit(&self, team: &Team, each: Load, count: usize) -> Answer<Admission> {
        let quota = self.keys.quota(team);
        let limits = [("sandboxes", quota.sandboxes), ("cpus", quota.cpus), ("memory_mb", quota.memory_mb)];
        let limits = Vec::from_iter((0..3).zip(limits).filter_map(|(index, (what, most))| Some((index, what, most?))));
        if let Some(&(_, what, most)) = limits.iter().find(|(index, _, most)| each[*index] > *most) {
            return Err(CapacityError::OverQuota { team: team.clone(), what, most }.into());
        }
        if limits.is_empty() {
            return Ok(Admission { count, limit: None, _reservation: None });
        }
        let (queue, load) = (Key::of(&["quota", team.as_str()]), each.map(|one| one * count as u64));
        let mut reservation = Reservation::new(&self.cluster, queue, load).await?;
        loop {
            let ahead = reservation.ahead().await?;
            let used = self.cluster.read().directory.usage_of(team.as_str()).running;
            let room = |&(index, what, most): &(usize, _, u64)| {
                ((most.saturating_sub(used[index] + ahead[index]) / each[index].max(1)) as usize, what, most)
            };
            let (room, what, most) = limits.iter().map(room).min().expect("there is a limit");
            // A start that is ahead may be counted twice, or may fail, so a refusal waits until none is ahead.
            if room >= count || ahead == [0; 3] {
                let limit = (room < count).then(|| CapacityError::TeamFull { team: team.clone(), what, most }.into());
                return Ok(Admission { count: room.min(count), limit, _reservation: Some(reservation) });
            }
        }
    }

    /// Refuses a new sandbox to a team that has as many paused ones as it may.
    pub fn check_paused(&self, team: &Team) -> Answer<()> {
        match self.keys.quota(team).paused {
            Some(most) if self.cluster.read().directory.usage_of(team.as_str()).paused >= most => {
                Err(CapacityError::OverQuota { team: team.clone(), what: "paused", most }.into())
            }
            _ => Ok(()),
        }
    }

    /// Admits the resume of a paused sandbox. Returns `None` if the sandbox runs by now.
    pub async fn admit_resume(&self, paused: &SandboxSummary) -> Answer<Option<Admission>> {
        let admission = self.admit(&owner_of(paused), paused.load(), 1).await?;
        // A call that came just before may have resumed it.
        let has_resumed = self.cluster.read().directory.find(&paused.id).is_some_and(|(_, now)| !now.is_paused);
        if has_resumed { Ok(None) } else { admission.require_all().map(Some) }
    }

    /// Admits one more snapshot. The caller keeps the reservation until the snapshot has been taken.
    pub async fn admit_snapshot(&self, team: &Team, idempotency_key: Option<&str>) -> Answer<Option<Reservation>> {
        let Some(most) = self.keys.quota(team).snapshots else { return Ok(None) };
        let mut reservation = Reservation::new(&self.cluster, Key::of(&["snapshots", team.as_str()]), [1; 3]).await?;
        // A snapshot that is ahead may be counted twice, or may fail, so a refusal waits until none is ahead.
        while let [ahead, ..] = reservation.ahead().await?
            && self.count_snapshots(team, idempotency_key).await? + ahead >= most
        {
            if ahead == 0 {
                return Err(CapacityError::OverQuota { team: team.clone(), what: "snapshots", most }.into());
            }
        }
        Ok(Some(reservation))
    }

    /// Counts the snapshots in the store, and those on each node that are not there yet.
    async fn count_snapshots(&self, team: &Team, idempotency_key: Option<&str>) -> Answer<u64> {
        let list = |(position, node): (usize, NodeClient)| async move {
            let request = ListSnapshotIdsRequest {
                team: team.to_string(),
                with_store: position == 0,
                except_idempotency_key: idempotency_key.map(str::to_owned),
            };
            node.rpc().list_snapshot_ids(request).await.into_reply()
        };
        let lists = try_join_all(self.cluster.reachable_nodes().await?.into_iter().enumerate().map(list)).await?;
        Ok(HashSet::<String>::from_iter(lists.into_iter().flat_map(|list| list.names)).len() as u64)
    }

    /// Admits a build of the template with this name. The caller keeps the lock until the template exists.
    pub async fn admit_template(&self, team: &Team, name: &str) -> Answer<Option<Reservation>> {
        let Some(most) = self.keys.quota(team).templates else { return Ok(None) };
        let lock = Reservation::lock(&self.cluster, Key::of(&["templates", team.as_str()])).await?;
        let list = |node: NodeClient| async move {
            node.rpc().list_template_names(TeamName { team: team.to_string() }).await.into_reply()
        };
        let lists = try_join_all(self.cluster.reachable_nodes().await?.into_iter().map(list)).await?;
        let names = HashSet::<String>::from_iter(lists.into_iter().flat_map(|list| list.names));
        if names.len() as u64 >= most && !names.contains(name) {
            return Err(CapacityError::OverQuota { team: team.clone(), what: "templates", most }.into());
        }
        Ok(Some(lock))
    }
}
