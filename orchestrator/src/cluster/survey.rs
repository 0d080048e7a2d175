//! Which nodes are alive, and what the dead ones have left.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_service::tasks::run_to_completion;
use jiff::Timestamp;
use tokio::sync::Mutex;

use super::ClusterService;
use super::claims::naming;
use super::lease::Lease;
use super::lease_record::{LEASES, LeaseRecord, lease_key, takeover_key, takeovers};
use crate::model::{ClusterError, NodeId, Result, SandboxId, SandboxInfo, Team};
use crate::sandbox::Failure;
use crate::storage::parse;

const TRUSTED_FOR: Duration = Duration::from_secs(1);
const LOOKUP_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Surveys {
    last: Mutex<Option<Arc<Survey>>>,
    /// The deaths whose pauses have an heir.
    settled: Mutex<HashSet<String>>,
}

pub(super) struct Survey {
    taken: Instant,
    alive: Vec<NodeId>,
    dead: Vec<Arc<DeadMember>>,
    /// The lost sandboxes, by their ids.
    pub lost: HashMap<SandboxId, (Arc<DeadMember>, SandboxInfo)>,
}

pub(super) struct DeadMember {
    pub id: NodeId,
    pub last_seen: Timestamp,
    pub record: LeaseRecord,
    /// When this node found it dead, if it knew it alive.
    noticed: Option<Instant>,
}

/// A node whose lease has run out.
#[derive(Debug, Clone)]
pub struct DeadNode {
    pub id: NodeId,
    pub name: String,
    pub last_seen: Timestamp,
}

impl DeadMember {
    fn name(&self) -> &str {
        if self.record.name.is_empty() { &self.id } else { &self.record.name }
    }

    /// Whether it was drained, and has taken nothing with it.
    fn has_retired(&self) -> bool {
        self.record.is_draining && self.record.sandboxes.is_empty() && self.record.homes.is_empty()
    }
}

fn failure(dead: &DeadMember, info: &SandboxInfo) -> Failure {
    let remedy = match (info.wants_recovery(), info.has_fallback() || info.is_paused()) {
        (false, _) => "it has opted out of recovery",
        (true, true) => "`aenv recover` resumes it from its last state in the store, if there is one",
        (true, false) => "it had no snapshot",
    };
    let cause = format!("it was lost with its node {}, last seen at {:.0}; {remedy}", dead.name(), dead.last_seen);
    Failure::of(info, dead.last_seen, cause)
}

impl ClusterService {
    /// The ids of the nodes whose leases have not run out. The pauses of the others have an heir by then.
    pub async fn live_nodes(self: &Arc<Self>) -> Result<Vec<NodeId>> {
        let Some(survey) = self.inherit_from_dead_nodes().await? else { return Ok(Vec::new()) };
        // Any node must be able to say what was lost before a gateway asks.
        let is_news = |dead: &&Arc<DeadMember>| dead.noticed.is_some_and(|time| time.elapsed() < 2 * TRUSTED_FOR);
        Ok(survey.alive.iter().chain(survey.dead.iter().filter(is_news).map(|dead| &dead.id)).cloned().collect())
    }

    /// Returns the id of a dead node whose lease record passes that test.
    pub async fn dead_node(&self, is_wanted: impl Fn(&LeaseRecord) -> bool) -> Result<Option<NodeId>> {
        let survey = self.survey().await?;
        Ok(survey
            .iter()
            .flat_map(|survey| &survey.dead)
            .find(|dead| is_wanted(&dead.record))
            .map(|dead| dead.id.clone()))
    }

    /// Lists the dead nodes, except those that were drained and left nothing behind.
    pub async fn dead_nodes(&self) -> Result<Vec<DeadNode>> {
        let survey = self.survey().await?;
        let dead = survey.iter().flat_map(|survey| &survey.dead).filter(|dead| !dead.has_retired());
        let view = |dead: &Arc<DeadMember>| DeadNode {
            id: dead.id.clone(),
            name: dead.name().to_owned(),
            last_seen: dead.last_seen,
        };
        Ok(dead.map(view).collect())
    }

    /// `None` unless the sandbox was lost with its node, as far as the store tells within a moment.
    pub async fn loss_of(&self, id: &str) -> Option<Failure> {
        let survey = tokio::time::timeout(LOOKUP_LIMIT, self.survey()).await.ok()?.ok()??;
        survey.lost.get(id).map(|(dead, info)| failure(dead, info))
    }

    /// The sandboxes of dead nodes, in no order.
    pub async fn lost(&self, team: &Team) -> Result<Vec<Arc<Failure>>> {
        let Some(survey) = self.survey().await? else { return Ok(Vec::new()) };
        let seen = survey.lost.values().filter(|(_, info)| team.sees(&info.team));
        Ok(seen.map(|(dead, info)| failure(dead, info).into()).collect())
    }

    pub(crate) async fn cause_of_loss(&self, team: &Team, id: &str) -> Option<String> {
        self.loss_of(id).await.filter(|failure| team.sees(&failure.team)).map(|failure| failure.cause)
    }

    pub(super) async fn forget_survey(&self) {
        self.surveys.last.lock().await.take();
    }

    /// `None` outside a cluster.
    pub(super) async fn survey(&self) -> Result<Option<Arc<Survey>>> {
        let Some(lease) = self.lease() else { return Ok(None) };
        if !lease.can_judge_others() {
            return Err(ClusterError::Unleased.into());
        }
        let mut last = self.surveys.last.lock().await;
        if last.as_ref().is_none_or(|survey| survey.taken.elapsed() > TRUSTED_FOR) {
            *last = Some(Box::pin(self.take_survey(lease, last.as_deref())).await?.into());
        }
        Ok(last.clone())
    }

    async fn take_survey(&self, lease: &Lease, last: Option<&Survey>) -> Result<Survey> {
        let (alive, dead, lost) = Default::default();
        let mut survey = Survey { taken: Instant::now(), alive, dead, lost };
        for (id, last_seen, age) in self.ages().await? {
            let known =
                last.iter().flat_map(|last| &last.dead).find(|dead| (&dead.id, dead.last_seen) == (&id, last_seen));
            let dead = match known {
                _ if age <= lease.life => {
                    survey.alive.push(id);
                    continue;
                }
                Some(dead) => dead.clone(),
                None => match self.lease_record_of(&id).await? {
                    Some(record) => {
                        let noticed = last.filter(|last| last.alive.contains(&id)).map(|_| Instant::now());
                        Arc::new(DeadMember { id, last_seen, record, noticed })
                    }
                    None => continue,
                },
            };
            if !dead.record.sandboxes.is_empty() {
                let listed = self.store().list_records(&takeovers(&dead.id)).await?;
                let taken: HashSet<String> = listed.into_iter().map(|listed| listed.key).collect();
                for info in dead.record.sandboxes.iter().filter(|info| !taken.contains(&takeover_key(&dead.id, info))) {
                    if !self.has_outlived(&dead.id, info).await? {
                        survey.lost.insert(info.id.clone(), (dead.clone(), info.clone()));
                    }
                }
            }
            survey.dead.push(dead);
        }
        Ok(survey)
    }

    /// Whether its pause has reached the store after all, and is there for any node or has been taken by another.
    async fn has_outlived(&self, node: &NodeId, info: &SandboxInfo) -> Result<bool> {
        let Some(pause_key) = info.pause_record() else { return Ok(false) };
        Ok(match self.claims.claimant(&pause_key).await? {
            Some(claimant) => claimant != *node,
            None => self.store().record(&pause_key).await?.is_some(),
        })
    }

    /// When each node wrote its lease record, and at least how long ago that is. Only the store's clock counts.
    pub(super) async fn ages(&self) -> Result<Vec<(NodeId, Timestamp, Duration)>> {
        let records = self.store().list_records(LEASES).await?;
        let now = records.iter().map(|listed| listed.modified).max().unwrap_or_default();
        let aged = |listed: aenv_store::Listed| {
            (
                NodeId::new(&listed.key[LEASES.len() + 1..]),
                listed.modified,
                now.duration_since(listed.modified).unsigned_abs(),
            )
        };
        Ok(records.into_iter().map(aged).collect())
    }

    /// What a node has, as it last told the store.
    pub async fn lease_record_of(&self, node: &NodeId) -> Result<Option<LeaseRecord>> {
        let key = lease_key(node);
        self.store().record(&key).await?.map(|record| parse(&key, &record.body)).transpose()
    }

    /// Takes over the pauses of dead nodes, so that they are listed and expire. Only one node does so for each. This
    /// never returns.
    pub(super) async fn keep_inheriting(self: &Arc<Self>, lease: &Lease) {
        loop {
            tokio::time::sleep(lease.life / 4).await;
            let _ = self.inherit_from_dead_nodes().await;
        }
    }

    /// Returns the survey that it has acted on.
    async fn inherit_from_dead_nodes(self: &Arc<Self>) -> Result<Option<Arc<Survey>>> {
        let Some(survey) = self.survey().await? else { return Ok(None) };
        let (cluster, dead) = (self.clone(), survey.dead.clone());
        run_to_completion(async move { cluster.settle(&dead).await }).await;
        Ok(Some(survey))
    }

    async fn settle(self: &Arc<Self>, dead: &[Arc<DeadMember>]) {
        let mut settled = self.surveys.settled.lock().await;
        for dead in dead.iter().filter(|_| !self.admission.is_draining()) {
            let key = format!("heirs/{}/{}", dead.id, dead.last_seen.as_second());
            if !settled.contains(&key) {
                match self.inherit(&key, &dead.record).await.and(self.drop_forks_of(&dead.id).await) {
                    Ok(()) => drop(settled.insert(key)),
                    Err(error) => tracing::warn!("cannot take up the pauses of node {}: {error}", dead.id),
                }
            }
        }
    }

    async fn inherit(self: &Arc<Self>, key: &str, record: &LeaseRecord) -> Result<()> {
        let paused = record.sandboxes.iter().filter(|info| info.is_paused()).map(|info| &info.id);
        let (ids, own) = (Vec::from_iter(record.stored.keys().chain(paused)), naming(self.node_id()));
        if !ids.is_empty()
            && (self.store().create_record(key, &own).await? || self.store().record(key).await? == Some(own))
        {
            for id in ids {
                Box::pin(self.import_pause(id)).await?;
            }
        }
        Ok(())
    }
}
