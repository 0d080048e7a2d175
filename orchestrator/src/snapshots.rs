//! Finding what a name stands for, a template or a snapshot, on this node or in the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::lineage::{Origin, Step, StepInfo};
use crate::node::Node;
use crate::quota::QuotaReservation;
use crate::remote::ImageName;
use crate::shelf::{Item, Put, Stage};
use crate::storage::{Durability, Kept};
use crate::team::Team;
use crate::template::{Built, NAME_TRUSTED_FOR, NewBuild, Pushed, check_name};

pub(crate) const SNAPSHOTS: &str = "snapshots";
pub(crate) const NAMES: &str = "names";
/// Most snapshots of a search, and most pauses between two turns, are gone before this has passed.
pub(crate) const UPLOAD_DELAY: Duration = Duration::from_secs(5);

/// A snapshot on the shelf.
#[derive(Serialize, Deserialize)]
struct Shared {
    step: Step,
    env: BTreeMap<String, String>,
    /// The name may have moved on since.
    name: Option<String>,
}

pub(crate) enum Named {
    Template(Box<Built>),
    /// With its id.
    Snapshot(String, Origin),
}

pub(crate) fn snapshot_key(id: &str) -> String {
    format!("{SNAPSHOTS}/{id}")
}

/// No name has a `+`, and no key may be the folder of another.
pub(crate) fn name_key(team: &Team, name: &str) -> String {
    format!("{NAMES}/{}", team.scope(name).replace('/', "+"))
}

fn info_of(Shared { step, name, .. }: Shared, named: impl FnOnce(&str) -> Option<String>) -> StepInfo {
    let name = name.filter(|name| named(&name_key(&step.team, name)).as_ref() == Some(&step.id));
    StepInfo { step: step.into(), name, durability: Some(Durability::Store) }
}

impl Node {
    /// One of this node's own.
    pub fn snapshot(&self, team: &Team, id_or_name: &str) -> Result<StepInfo> {
        self.lineage.snapshot(team, id_or_name)
    }

    /// Of any node on the store.
    pub async fn find_snapshot(&self, team: &Team, id_or_name: &str) -> Result<StepInfo> {
        let id = self.snapshot_id(team, id_or_name).await?;
        if let Ok(own) = self.lineage.snapshot(team, &id) {
            if let Some(name) = &own.name {
                self.named_id(&own.step.team, name).await?;
            }
            let own = self.lineage.snapshot(team, &id)?;
            if own.durability == Some(Durability::Store) {
                for key in self.unsent_records(&own) {
                    self.shelf.settle(&key).await;
                }
            }
            return Ok(self.as_others_find_it(own));
        }
        let shared = self.shared_snapshot(team, &id, id_or_name).await?.0;
        let named = match &shared.name {
            Some(name) => {
                self.shelf.get(&name_key(&shared.step.team, name), NAME_TRUSTED_FOR).await?.map(|item| item.value)
            }
            None => None,
        };
        Ok(info_of(shared, |_| named))
    }

    /// Of all nodes on the store, in no order.
    pub async fn snapshots(&self, team: &Team) -> Result<Vec<StepInfo>> {
        let own = self.steps(team).into_iter().filter(|info| info.durability.is_some());
        // Of those that have reached the store, the store says whether they exist and what they are called.
        let (mut all, mut sent): (Vec<_>, Vec<_>) = own.partition(|info| !self.is_sent(&info.step.id));
        let mut foreign: BTreeMap<String, Shared> = self.shelf.list(SNAPSHOTS).await?;
        all.iter().for_each(|own| drop(foreign.remove(&snapshot_key(&own.step.id))));
        sent.retain(|own| foreign.remove(&snapshot_key(&own.step.id)).is_some());
        foreign.retain(|_, shared| team.sees(&shared.step.team));
        if foreign.is_empty() && sent.iter().all(|own| own.name.is_none()) {
            all.extend(sent);
        } else {
            let names: BTreeMap<String, String> = self.shelf.list(NAMES).await?;
            for mut own in sent {
                let StepInfo { step, name, .. } = &mut own;
                if name.take_if(|name| names.get(&name_key(&step.team, name)) != Some(&step.id)).is_some() {
                    self.lineage.unname(&step.id).await?;
                }
                all.push(own);
            }
            all.extend(foreign.into_values().map(|shared| info_of(shared, |key| names.get(key).cloned())));
        }
        Ok(all.into_iter().map(|info| self.as_others_find_it(info)).collect())
    }

    /// A snapshot's data reaches the store before its record and its name do, and is of no use to other nodes until then.
    fn as_others_find_it(&self, mut info: StepInfo) -> StepInfo {
        if info.durability == Some(Durability::Store) && !self.unsent_records(&info).is_empty() {
            info.durability = Some(Durability::Disk);
        }
        info
    }

    fn unsent_records(&self, StepInfo { step, name, .. }: &StepInfo) -> Vec<String> {
        let keys = [snapshot_key(&step.id)].into_iter().chain(name.iter().map(|name| name_key(&step.team, name)));
        keys.filter(|key| self.shelf.stage(key).is_some_and(|stage| stage != Stage::Sent)).collect()
    }

    /// Harms nothing that was made from it.
    pub async fn delete_snapshot(self: &Arc<Self>, team: &Team, id_or_name: &str) -> Result<()> {
        let (node, StepInfo { step, name, .. }) = (self.clone(), self.find_snapshot(team, id_or_name).await?);
        let delete = async move {
            let key = snapshot_key(&step.id);
            let is_own = node.lineage.snapshot(&step.team, &step.id).is_ok();
            if is_own {
                node.lineage.delete(&step.id).await?;
            } else if node.shelf.local::<Shared>(&key)?.is_none() {
                return Err(Error::UnknownSnapshot(step.id.clone()));
            }
            node.shelf.retract(&key).await?;
            if let Some(name) = name.as_deref().map(|name| name_key(&step.team, name))
                && node
                    .shelf
                    .get::<String>(&name, Duration::ZERO)
                    .await
                    .ok()
                    .flatten()
                    .is_some_and(|named| named.value == step.id)
            {
                node.shelf.delete(&name).await?;
                tokio::join!(node.shelf.settle(&name), node.shelf.settle(&key));
                return Ok(());
            }
            node.shelf.settle(&key).await;
            Ok(())
        };
        // A task of its own, so that a caller who hangs up cannot leave it half done.
        tokio::spawn(delete).await.unwrap_or(Err(Error::Stopped))
    }

    /// For a snapshot that another node has just deleted.
    pub async fn forget_snapshot(self: &Arc<Self>, id: &str) -> Result<()> {
        match self.lineage.snapshot(&Team::OPERATOR, id) {
            Ok(_) => self.delete_snapshot(&Team::OPERATOR, id).await,
            Err(_) if self.is_sent(id) => self.shelf.forget(&snapshot_key(id)).await,
            Err(_) => Ok(()),
        }
    }

    /// Returns the build's id, and the request with the tags that it will give.
    pub async fn request_build(&self, request: NewBuild) -> Result<(String, NewBuild)> {
        let base = |name: &str| name.split(':').next().map(str::to_owned);
        let is_it = |info: &StepInfo| {
            [Some(&info.step.id), info.name.as_ref()]
                .into_iter()
                .flatten()
                .any(|name| base(name) == base(&request.name))
        };
        let team = &request.team;
        self.admission.check_size(team, request.sizes.cpu_count, request.sizes.memory_mib)?;
        if self.steps(team).iter().filter(|info| info.step.team == *team).any(is_it) {
            return Err(Error::NameTaken(request.name));
        }
        let existing = || async {
            let mut own = self.library.templates(team).await?;
            own.retain(|template| !template.built_in);
            // Another build of a template needs no room.
            let is_new = own.iter().all(|template| Some(&template.name) != base(&request.name).as_ref());
            Ok(if is_new { own.len() } else { 0 })
        };
        let most = self.admission.quota(team).templates;
        let _reserved = self.admission.reservations.reserve(team, "templates", most, existing).await?;
        self.library.request_build(request).await
    }

    /// Publishes the root disk of a template or a snapshot.
    pub async fn push(self: &Arc<Self>, team: &Team, name: &str, target: ImageName) -> Result<Pushed> {
        if !team.is_operator() && target.credentials.is_none() && self.site.remote.registries.has_logins() {
            return Err(Error::NeedsLogin);
        }
        let (library, named) = (self.library.clone(), self.resolve(team, name).await?);
        let push = async move {
            match named {
                Named::Template(built) => library.push_template(&built, &target).await,
                Named::Snapshot(_, origin) => library.push_snapshot(origin.kept, &target).await,
            }
        };
        // A task of its own, so that a caller who hangs up leaves no machine behind.
        tokio::spawn(push).await.unwrap_or(Err(Error::Stopped))
    }

    pub(crate) async fn resolve(&self, team: &Team, name: &str) -> Result<Named> {
        // One that is known needs no answer from the store on whether it is a template.
        let is_snapshot = [snapshot_key(name), name_key(team, name)].iter().any(|key| self.shelf.stage(key).is_some());
        if (self.library.has(team, name) || !is_snapshot)
            && self.lineage.snapshot(team, name).is_err()
            && let Some(built) = self.library.find(team, name).await?
        {
            return Ok(Named::Template(built.into()));
        }
        match self.snapshot_origin(team, name).await {
            Err(Error::UnknownSnapshot(_)) => Ok(Named::Template(self.library.require(team, name).await?.into())),
            found => found.map(|(id, origin)| Named::Snapshot(id, origin)),
        }
    }

    /// With its id. Only in a cluster is another node's snapshot a step in this node's lineage.
    pub(crate) async fn snapshot_origin(&self, team: &Team, id_or_name: &str) -> Result<(String, Origin)> {
        let id = self.snapshot_id(team, id_or_name).await?;
        if let Ok(own) = self.lineage.origin(team, &id) {
            return Ok((id, own));
        }
        let (Shared { step, env, .. }, kept) = self.shared_snapshot(team, &id, id_or_name).await?;
        Ok((id, Origin { kept, step: self.lineage.pin(&step.id), root: step.place.root, env }))
    }

    pub(crate) async fn admit_snapshot(&self, team: &Team, name: Option<&str>) -> Result<Option<QuotaReservation>> {
        if let Some(name) = name {
            check_name(name)?;
            if self.lineage.snapshot(team, name).is_ok_and(|snapshot| snapshot.step.id == name) {
                return Err(Error::NameTaken(name.to_owned()));
            }
        }
        let existing = || async {
            let all = if self.lease().is_some() { self.snapshots(team).await? } else { self.steps(team) };
            Ok(all.iter().filter(|info| info.durability.is_some()).count())
        };
        self.admission.reservations.reserve(team, "snapshots", self.admission.quota(team).snapshots, existing).await
    }

    /// Sends one of this node's snapshots on its way to the store.
    pub(crate) async fn share_snapshot(&self, info: &StepInfo) -> Result<()> {
        let Origin { kept, env, .. } = self.lineage.origin(&info.step.team, &info.step.id)?;
        // One that has the data of a pause is reported as in the store whenever that is.
        let delay = if kept.durability() == Durability::Store { Duration::ZERO } else { UPLOAD_DELAY };
        let (key, shared) =
            (snapshot_key(&info.step.id), Shared { step: Step::clone(&info.step), env, name: info.name.clone() });
        self.shelf
            .put(&key, &shared, Put { kept: Some(kept), after: None, step: Some(info.step.id.clone()), delay })
            .await?;
        if let Some(name) = &info.name {
            self.shelf
                .put(&name_key(&info.step.team, name), &info.step.id, Put { after: Some(key), delay, ..Put::default() })
                .await?;
        }
        Ok(())
    }

    /// Returns when one of this node's own is in the store.
    pub async fn publish_snapshot(&self, info: &StepInfo) -> Result<()> {
        self.shelf.publish(&snapshot_key(&info.step.id)).await?;
        match &info.name {
            Some(name) => self.shelf.publish(&name_key(&info.step.team, name)).await,
            None => Ok(()),
        }
    }

    /// Finishes what a crash between the lineage and the shelf has left.
    pub(crate) async fn reconcile_snapshots(&self) -> Result<()> {
        for info in self.lineage.steps().iter().filter(|info| info.durability.is_some()) {
            let stage = self.shelf.stage(&snapshot_key(&info.step.id));
            if stage.is_none() || stage == Some(Stage::Unsent) && info.name.is_some() {
                self.share_snapshot(info).await?;
            }
        }
        Ok(())
    }

    /// Lets go of the snapshots that another node has deleted.
    pub async fn follow_deletions(&self) -> Result<()> {
        for key in self.shelf.forget_deleted(SNAPSHOTS).await? {
            match self.lineage.delete(&key[SNAPSHOTS.len() + 1..]).await {
                Err(Error::UnknownSnapshot(_)) => {}
                outcome => outcome?,
            }
        }
        self.shelf.forget_deleted(NAMES).await.map(drop)
    }

    async fn snapshot_id(&self, team: &Team, id_or_name: &str) -> Result<String> {
        let own = self.lineage.snapshot(team, id_or_name).map(|info| info.step.id.clone());
        if own.as_ref().is_ok_and(|id| id == id_or_name) || check_name(id_or_name).is_err() {
            return own;
        }
        if self.shelf.stage(&snapshot_key(id_or_name)).is_some() {
            return Ok(id_or_name.to_owned());
        }
        Ok(self.named_id(team, id_or_name).await?.unwrap_or_else(|| id_or_name.to_owned()))
    }

    /// The snapshot that has the name now. One of this node's own loses it if another node has moved or deleted it.
    async fn named_id(&self, team: &Team, name: &str) -> Result<Option<String>> {
        let own = self.lineage.snapshot(team, name).ok().map(|info| info.step.id.clone());
        if own.as_ref().is_some_and(|id| !self.is_sent(id)) {
            return Ok(own);
        }
        let named = self.shelf.get(&name_key(team, name), NAME_TRUSTED_FOR).await?.map(|item| item.value);
        if let Some(former) = own.filter(|id| Some(id) != named.as_ref()) {
            self.lineage.unname(&former).await?;
        }
        Ok(named)
    }

    fn is_sent(&self, id: &str) -> bool {
        self.shelf.stage(&snapshot_key(id)) == Some(Stage::Sent)
    }

    async fn shared_snapshot(&self, team: &Team, id: &str, given: &str) -> Result<(Shared, Arc<Kept>)> {
        if crate::machine::is_random_id(id)
            && let Some(Item::<Shared> { value, kept: Some(kept), .. }) =
                self.shelf.get(&snapshot_key(id), NAME_TRUSTED_FOR).await?
            && team.sees(&value.step.team)
        {
            return Ok((value, kept));
        }
        Err(Error::UnknownSnapshot(given.to_owned()))
    }
}
