//! Finding what a name stands for, a template or a snapshot, on this node or in the store.

mod repeats;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::run_to_completion;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::capacity::{Admission, QuotaReservation};
use crate::model::{
    Checkpoint, CheckpointId, Error, NAMES, Result, SNAPSHOTS, SnapshotError, Team, TemplateError, is_random_id,
    name_key, snapshot_key,
};
use crate::storage::{
    CheckpointInfo, Durability, ImageName, Lineage, ManifestRef, Origin, PublishState, PutOptions, RemoteStorage,
    SharedRecord, SharedRecords, UPLOAD_DELAY,
};
use crate::templates::{Built, NAME_TRUSTED_FOR, Pushed, TemplateService, check_name};

/// A snapshot in the shared records.
#[derive(Serialize, Deserialize)]
struct Shared {
    #[serde(rename = "step")]
    checkpoint: Checkpoint,
    env: BTreeMap<String, String>,
    /// The name may have moved on since.
    name: Option<String>,
}

pub(crate) enum Named {
    Template(Box<Built>),
    /// A snapshot, with its id.
    Snapshot(CheckpointId, Origin),
}

fn info_of(
    Shared { checkpoint, name, .. }: Shared,
    named: impl FnOnce(&str) -> Option<CheckpointId>,
) -> CheckpointInfo {
    let name = name.filter(|name| named(&name_key(&checkpoint.team, name)).as_ref() == Some(&checkpoint.id));
    CheckpointInfo { checkpoint: checkpoint.into(), name, durability: Some(Durability::Store) }
}

pub struct SnapshotService {
    pub(crate) lineage: Arc<Lineage>,
    pub(crate) records: Arc<SharedRecords>,
    pub(crate) remote: Arc<RemoteStorage>,
    pub(crate) templates: Arc<TemplateService>,
    pub(crate) admission: Arc<Admission>,
}

impl SnapshotService {
    /// This node's snapshots, and the forks and deleted snapshots that something descends from, in no order.
    pub fn checkpoints(&self, team: &Team) -> Vec<CheckpointInfo> {
        self.lineage.checkpoints().into_iter().filter(|info| team.sees(&info.checkpoint.team)).collect()
    }

    /// One of this node's own.
    pub fn get_local(&self, team: &Team, id_or_name: &str) -> Result<CheckpointInfo> {
        self.lineage.snapshot(team, id_or_name)
    }

    /// Finds a snapshot that any node on the store has taken.
    pub async fn find(&self, team: &Team, id_or_name: &str) -> Result<CheckpointInfo> {
        let id = self.snapshot_id(team, id_or_name).await?;
        if let Ok(own) = self.lineage.snapshot(team, &id) {
            if let Some(name) = &own.name {
                self.named_id(&own.checkpoint.team, name).await?;
            }
            let own = self.lineage.snapshot(team, &id)?;
            if own.durability == Some(Durability::Store) {
                for key in self.unsent_records(&own) {
                    self.records.settle(&key).await;
                }
            }
            return Ok(self.as_others_find_it(own));
        }
        let shared = self.shared_snapshot(team, &id, id_or_name).await?.0;
        let named = match &shared.name {
            Some(name) => self
                .records
                .get(&name_key(&shared.checkpoint.team, name), NAME_TRUSTED_FOR)
                .await?
                .map(|item| item.value),
            None => None,
        };
        Ok(info_of(shared, |_| named))
    }

    /// Lists the snapshots of all nodes on the store, in no particular order.
    pub async fn list(&self, team: &Team) -> Result<Vec<CheckpointInfo>> {
        let own = self.checkpoints(team).into_iter().filter(|info| info.durability.is_some());
        // The store decides whether a snapshot that has reached it still exists, and what it is called.
        let (mut all, mut sent): (Vec<_>, Vec<_>) = own.partition(|info| !self.is_sent(&info.checkpoint.id));
        let mut foreign: BTreeMap<String, Shared> = self.records.list(SNAPSHOTS).await?;
        all.iter().for_each(|own| drop(foreign.remove(&snapshot_key(&own.checkpoint.id))));
        sent.retain(|own| foreign.remove(&snapshot_key(&own.checkpoint.id)).is_some());
        foreign.retain(|_, shared| team.sees(&shared.checkpoint.team));
        if foreign.is_empty() && sent.iter().all(|own| own.name.is_none()) {
            all.extend(sent);
        } else {
            let names: BTreeMap<String, CheckpointId> = self.records.list(NAMES).await?;
            for mut own in sent {
                let CheckpointInfo { checkpoint, name, .. } = &mut own;
                if name.take_if(|name| names.get(&name_key(&checkpoint.team, name)) != Some(&checkpoint.id)).is_some() {
                    self.lineage.unname(&checkpoint.id).await?;
                }
                all.push(own);
            }
            all.extend(foreign.into_values().map(|shared| info_of(shared, |key| names.get(key).cloned())));
        }
        Ok(all.into_iter().map(|info| self.as_others_find_it(info)).collect())
    }

    /// A snapshot's data reaches the store before its record and its name do, and is of no use to other nodes until then.
    fn as_others_find_it(&self, mut info: CheckpointInfo) -> CheckpointInfo {
        if info.durability == Some(Durability::Store) && !self.unsent_records(&info).is_empty() {
            info.durability = Some(Durability::Disk);
        }
        info
    }

    fn unsent_records(&self, CheckpointInfo { checkpoint, name, .. }: &CheckpointInfo) -> Vec<String> {
        let keys =
            [snapshot_key(&checkpoint.id)].into_iter().chain(name.iter().map(|name| name_key(&checkpoint.team, name)));
        keys.filter(|key| self.records.publish_state(key).is_some_and(|state| state != PublishState::Sent)).collect()
    }

    /// Harms nothing that was made from it.
    pub async fn delete(self: &Arc<Self>, team: &Team, id_or_name: &str) -> Result<()> {
        let (service, CheckpointInfo { checkpoint, name, .. }) = (self.clone(), self.find(team, id_or_name).await?);
        let delete = async move {
            let key = snapshot_key(&checkpoint.id);
            let is_own = service.lineage.snapshot(&checkpoint.team, &checkpoint.id).is_ok();
            if is_own {
                service.lineage.delete(&checkpoint.id).await?;
            } else if service.records.local::<Shared>(&key)?.is_none() {
                return Err(SnapshotError::NotFound(checkpoint.id.to_string()).into());
            }
            service.records.retract(&key).await?;
            if let Some(name) = name.as_deref().map(|name| name_key(&checkpoint.team, name))
                && service
                    .records
                    .get::<CheckpointId>(&name, Duration::ZERO)
                    .await
                    .ok()
                    .flatten()
                    .is_some_and(|named| named.value == checkpoint.id)
            {
                service.records.delete(&name).await?;
                tokio::join!(service.records.settle(&name), service.records.settle(&key));
                return Ok(());
            }
            service.records.settle(&key).await;
            Ok(())
        };
        run_to_completion(delete).await
    }

    /// Drops the local copy of a snapshot that another node has just deleted.
    pub async fn forget(self: &Arc<Self>, id: &str) -> Result<()> {
        match self.lineage.snapshot(&Team::Operator, id) {
            Ok(_) => self.delete(&Team::Operator, id).await,
            Err(_) if self.is_sent(id) => self.records.forget(&snapshot_key(id)).await,
            Err(_) => Ok(()),
        }
    }

    /// Publishes the root disk of a template or a snapshot.
    pub fn push<'a>(
        self: &'a Arc<Self>,
        team: &'a Team,
        name: &'a str,
        target: ImageName,
    ) -> BoxFuture<'a, Result<Pushed>> {
        Box::pin(async move {
            if !team.is_operator() && target.credentials.is_none() && self.remote.registries.has_logins() {
                return Err(TemplateError::NeedsLogin.into());
            }
            let (templates, named) = (self.templates.clone(), self.resolve(team, name).await?);
            let push = async move {
                match named {
                    Named::Template(built) => templates.push_template(&built, &target).await,
                    Named::Snapshot(_, origin) => templates.push_snapshot(origin.manifest_ref, &target).await,
                }
            };
            // It runs to completion, so that a caller who hangs up leaves no VM behind.
            run_to_completion(push).await
        })
    }

    pub(crate) async fn resolve(&self, team: &Team, name: &str) -> Result<Named> {
        // One that is known needs no answer from the store on whether it is a template.
        let is_snapshot =
            [snapshot_key(name), name_key(team, name)].iter().any(|key| self.records.publish_state(key).is_some());
        if (self.templates.has(team, name) || !is_snapshot)
            && self.lineage.snapshot(team, name).is_err()
            && let Some(built) = self.templates.find(team, name).await?
        {
            return Ok(Named::Template(built.into()));
        }
        match self.origin(team, name).await {
            Err(Error::Snapshot(SnapshotError::NotFound(_))) => {
                Ok(Named::Template(self.templates.require(team, name).await?.into()))
            }
            found => found.map(|(id, origin)| Named::Snapshot(id, origin)),
        }
    }

    /// Returns a snapshot's id and origin. Another node's snapshot enters this node's lineage only in a cluster.
    pub(crate) async fn origin(&self, team: &Team, id_or_name: &str) -> Result<(CheckpointId, Origin)> {
        let id = self.snapshot_id(team, id_or_name).await?;
        if let Ok(own) = self.lineage.origin(team, &id) {
            return Ok((id, own));
        }
        let (Shared { checkpoint, env, .. }, manifest_ref) = self.shared_snapshot(team, &id, id_or_name).await?;
        Ok((
            id,
            Origin { manifest_ref, checkpoint: self.lineage.pin(&checkpoint.id), root: checkpoint.position.root, env },
        ))
    }

    pub(crate) async fn admit(&self, team: &Team, name: Option<&str>) -> Result<Option<QuotaReservation>> {
        if let Some(name) = name {
            check_name(name)?;
            if self.lineage.snapshot(team, name).is_ok_and(|snapshot| snapshot.checkpoint.id.as_str() == name) {
                return Err(SnapshotError::NameTaken(name.to_owned()).into());
            }
        }
        let existing = || async {
            let all = if self.records.is_in_cluster() { self.list(team).await? } else { self.checkpoints(team) };
            Ok(all.iter().filter(|info| info.durability.is_some()).count())
        };
        self.admission.reservations.reserve(team, "snapshots", self.admission.quota(team).snapshots, existing).await
    }

    /// Sends one of this node's snapshots on its way to the store.
    pub(crate) async fn share(&self, info: &CheckpointInfo) -> Result<()> {
        let Origin { manifest_ref, env, .. } = self.lineage.origin(&info.checkpoint.team, &info.checkpoint.id)?;
        // One that has the data of a pause is reported as in the store whenever that is.
        let delay = if manifest_ref.durability() == Durability::Store { Duration::ZERO } else { UPLOAD_DELAY };
        let (key, shared) = (
            snapshot_key(&info.checkpoint.id),
            Shared { checkpoint: Checkpoint::clone(&info.checkpoint), env, name: info.name.clone() },
        );
        self.records
            .put(
                &key,
                &shared,
                PutOptions {
                    manifest_ref: Some(manifest_ref),
                    after: None,
                    checkpoint: Some(info.checkpoint.id.clone()),
                    delay,
                },
            )
            .await?;
        if let Some(name) = &info.name {
            self.records
                .put(
                    &name_key(&info.checkpoint.team, name),
                    &info.checkpoint.id,
                    PutOptions { after: Some(key), delay, ..PutOptions::default() },
                )
                .await?;
        }
        Ok(())
    }

    /// Returns when one of this node's own is in the store.
    pub async fn publish(&self, info: &CheckpointInfo) -> Result<()> {
        self.records.publish(&snapshot_key(&info.checkpoint.id)).await?;
        match &info.name {
            Some(name) => self.records.publish(&name_key(&info.checkpoint.team, name)).await,
            None => Ok(()),
        }
    }

    /// Finishes what a crash between the lineage and the shared records has left.
    pub(crate) async fn reconcile(&self) -> Result<()> {
        for info in self.lineage.checkpoints().iter().filter(|info| info.durability.is_some()) {
            let state = self.records.publish_state(&snapshot_key(&info.checkpoint.id));
            if state.is_none() || state == Some(PublishState::Unsent) && info.name.is_some() {
                self.share(info).await?;
            }
        }
        Ok(())
    }

    /// Lets go of the snapshots that another node has deleted.
    pub async fn follow_deletions(&self) -> Result<()> {
        for key in self.records.forget_deleted(SNAPSHOTS).await? {
            match self.lineage.delete(&key[SNAPSHOTS.len() + 1..]).await {
                Err(Error::Snapshot(SnapshotError::NotFound(_))) => {}
                outcome => outcome?,
            }
        }
        self.records.forget_deleted(NAMES).await.map(drop)
    }

    async fn snapshot_id(&self, team: &Team, id_or_name: &str) -> Result<CheckpointId> {
        let own = self.lineage.snapshot(team, id_or_name).map(|info| info.checkpoint.id.clone());
        if own.as_ref().is_ok_and(|id| id.as_str() == id_or_name) || check_name(id_or_name).is_err() {
            return own;
        }
        if self.records.publish_state(&snapshot_key(id_or_name)).is_some() {
            return Ok(CheckpointId::new(id_or_name));
        }
        Ok(self.named_id(team, id_or_name).await?.unwrap_or_else(|| CheckpointId::new(id_or_name)))
    }

    /// The snapshot that has the name now. One of this node's own loses it if another node has moved or deleted it.
    async fn named_id(&self, team: &Team, name: &str) -> Result<Option<CheckpointId>> {
        let own = self.lineage.snapshot(team, name).ok().map(|info| info.checkpoint.id.clone());
        if own.as_ref().is_some_and(|id| !self.is_sent(id)) {
            return Ok(own);
        }
        let named = self.records.get(&name_key(team, name), NAME_TRUSTED_FOR).await?.map(|item| item.value);
        if let Some(former) = own.filter(|id| Some(id) != named.as_ref()) {
            self.lineage.unname(&former).await?;
        }
        Ok(named)
    }

    fn is_sent(&self, id: &str) -> bool {
        self.records.publish_state(&snapshot_key(id)) == Some(PublishState::Sent)
    }

    async fn shared_snapshot(&self, team: &Team, id: &CheckpointId, given: &str) -> Result<(Shared, ManifestRef)> {
        if is_random_id(id)
            && let Some(SharedRecord::<Shared> { value, manifest_ref: Some(manifest_ref), .. }) =
                self.records.get(&snapshot_key(id), NAME_TRUSTED_FOR).await?
            && team.sees(&value.checkpoint.team)
        {
            return Ok((value, manifest_ref));
        }
        Err(SnapshotError::NotFound(given.to_owned()).into())
    }
}

#[test]
fn stored_records_keep_their_fields() {
    use crate::model::samples;

    let snapshots = samples::table("Shelf").into_iter().filter(|(key, _)| key.starts_with(SNAPSHOTS));
    assert_ne!(snapshots.map(|(_, row)| samples::assert_round_trip::<Shared>(&row["value"])).count(), 0);
}
