//! A team's quota over all nodes. What runs is in the directory, and what is starting holds a ticket at one node.
//!
//! A start is in every gateway's directory before its ticket is given back, so none goes uncounted.

use aenv_cluster::Key;
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::wire::{Load, ReserveRequest, Resources, SandboxSummary};
use aenv_orchestrator::{Error, Team};
use axum::http::Method;
use futures_util::StreamExt;
use serde_json::Value;
use tonic::Streaming;

use super::Gateway;
use super::call::Call;
use super::cluster::{Cluster, NodeClient, unavailable};
use crate::api::Answer;

/// A place in a queue that one node keeps for all gateways. It lasts until it is dropped.
pub struct Reservation(Streaming<Resources>);

impl Reservation {
    /// Returns the sum of the reservations ahead: at once the first time, and after that when it has changed.
    pub async fn ahead(&mut self) -> Answer<Load> {
        let ahead = self.0.next().await.and_then(Result::ok);
        ahead.map(Load::from).ok_or_else(|| unavailable("the node that counts starts has gone; try again"))
    }
}

impl Cluster {
    pub async fn ticket(&self, queue: Key, load: Load) -> Answer<Reservation> {
        let node = self.look(|view| view.nearest(queue)).await?;
        let request = ReserveRequest { queue: Some(queue), resources: Some(load.into()) };
        let ahead = node.channel.streaming_rpc().reserve(request).await.into_reply();
        // A reservation ends with its call, so a call that was cut can be repeated too.
        ahead.map(Reservation).map_err(|error| unavailable(error.message))
    }

    /// Waits for a lock that holds among all gateways.
    pub async fn turn(&self, queue: Key) -> Answer<Reservation> {
        let mut reservation = self.ticket(queue, [1; 3]).await?;
        while reservation.ahead().await? != [0; 3] {}
        Ok(reservation)
    }
}

/// How many of those that were asked for may start, and why no more.
pub struct Admitted {
    pub count: usize,
    pub limit: Option<Error>,
    _ticket: Option<Reservation>,
}

impl Admitted {
    fn whole(mut self) -> Answer<Self> {
        self.limit.take().map_or(Ok(self), |limit| Err(limit.into()))
    }
}

impl Gateway {
    pub async fn admit(&self, team: &Team, each: Load, count: usize) -> Answer<Admitted> {
        let quota = self.site.keys.quota(team);
        let limits = [("sandboxes", quota.sandboxes), ("cpus", quota.cpus), ("memory_mb", quota.memory_mb)];
        let limits = Vec::from_iter((0..3).zip(limits).filter_map(|(index, (what, most))| Some((index, what, most?))));
        if let Some(&(_, what, most)) = limits.iter().find(|(index, _, most)| each[*index] > *most) {
            return Err(Error::OverQuota { team: team.clone(), what, most }.into());
        }
        if limits.is_empty() {
            return Ok(Admitted { count, limit: None, _ticket: None });
        }
        let mut ticket =
            self.cluster.ticket(Key::of(&["quota", team.as_str()]), each.map(|one| one * count as u64)).await?;
        loop {
            let (ahead, used) = (ticket.ahead().await?, self.cluster.read().directory.usage_of(team.as_str()).running);
            let room = |&(index, what, most): &(usize, _, u64)| {
                ((most.saturating_sub(used[index] + ahead[index]) / each[index].max(1)) as usize, what, most)
            };
            let (room, what, most) = limits.iter().map(room).min().expect("there is a limit");
            // One that is ahead may be counted twice, or may fail.
            if room >= count || ahead == [0; 3] {
                let limit = (room < count).then(|| Error::TeamFull { team: team.clone(), what, most });
                return Ok(Admitted { count: room.min(count), limit, _ticket: Some(ticket) });
            }
        }
    }

    pub fn check_paused(&self, team: &Team) -> Answer<()> {
        match self.site.keys.quota(team).paused {
            Some(most) if self.cluster.read().directory.usage_of(team.as_str()).paused >= most => {
                Err(Error::OverQuota { team: team.clone(), what: "paused", most }.into())
            }
            _ => Ok(()),
        }
    }

    pub async fn admit_create(
        &self,
        call: &Call,
        name: &str,
        home: Option<&NodeClient>,
        taker: Option<&NodeClient>,
    ) -> Answer<Admitted> {
        self.check_paused(&call.team)?;
        let (quota, mut each) = (self.site.keys.quota(&call.team), [1, 0, 0]);
        if quota.cpus.or(quota.memory_mb).is_some() {
            let way = match home.or(taker) {
                Some(way) => way.clone(),
                None => self.cluster.home(Key::origin(call.team.as_str(), name)).await?,
            };
            self.share(call, name, taker, &way).await?;
            let size: Value = way.send(&call.to(Method::POST, "/node/size")?).await.checked()?.json()?;
            each[1..].copy_from_slice(&["cpuCount", "memoryMB"].map(|field| size[field].as_u64().unwrap_or(0)));
        }
        self.admit(&call.team, each, 1).await?.whole()
    }

    /// Another team's sandbox is left for the node to refuse.
    pub async fn admit_resume(&self, call: &Call, entry: Option<&SandboxSummary>) -> Answer<Option<Admitted>> {
        let is_seen = |entry: &&SandboxSummary| call.team.is_operator() || entry.team == call.team.as_str();
        let Some(entry) = entry.filter(|entry| entry.is_paused).filter(is_seen) else { return Ok(None) };
        self.admit_paused(entry).await
    }

    /// `None` if it runs by now.
    pub async fn admit_paused(&self, entry: &SandboxSummary) -> Answer<Option<Admitted>> {
        let admitted = self.admit(&owner_of(entry), entry.load(), 1).await?;
        // A call that came just before may have resumed it.
        let has_resumed = self.cluster.read().directory.find(&entry.id).is_some_and(|(_, now)| !now.is_paused);
        if has_resumed { Ok(None) } else { admitted.whole().map(Some) }
    }
}

pub fn owner_of(entry: &SandboxSummary) -> Team {
    Team::named(&entry.team).unwrap_or_default()
}
