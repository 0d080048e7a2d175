//! Keeping a template and a snapshot from getting the same name while either is still being made.
//!
//! Each side first reserves the name and then looks for the other, so of two that race at least one is refused. Other
//! nodes are seen through the store. While that is silent a node goes by what it knows, as both must work in an outage.

use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_store::Record;
use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::time::timeout;

use super::names::{DEFAULT_TAG, Name, folder};
use super::{TemplateService, template_id};
use crate::concurrency::KeyedLocks;
use crate::model::{Result, SnapshotError, Team, name_key};

/// A folder for each template, with a record for each node that has an unfinished build of it.
const UNFINISHED: &str = "making/templates";
/// A node writes its records again every two minutes, so an older one is that of a node that has gone.
const VALID_FOR: SignedDuration = SignedDuration::from_mins(6);
const STORE_LIMIT: Duration = Duration::from_secs(1);

/// A snapshot's team and name, less its tag. The name is reserved while this lives.
pub type Reservation = Arc<(Team, String)>;

#[derive(Default)]
pub(super) struct Reservations {
    snapshots: Mutex<Vec<Weak<(Team, String)>>>,
    /// Held while a record of unfinished builds is written or deleted.
    announcing: KeyedLocks,
}

impl TemplateService {
    /// Fails if a template has that name, or will have it when its build is ready.
    pub(crate) async fn reserve_for_snapshot(&self, team: &Team, name: Option<&str>) -> Result<Option<Reservation>> {
        let Some(name) = name else { return Ok(None) };
        let base = Name::parse(name)?.base;
        let reservation = Arc::new((team.clone(), base.to_owned()));
        {
            let mut snapshots = self.reservations.snapshots.lock();
            snapshots.retain(|other| other.strong_count() > 0);
            snapshots.push(Arc::downgrade(&reservation));
        }
        // The checks are in the order in which a build passes through these states.
        if self.is_building(team, base) || self.has(team, base) || self.is_on_another_node(team, base).await {
            return Err(SnapshotError::NameTaken(name.to_owned()).into());
        }
        Ok(Some(reservation))
    }

    async fn is_on_another_node(&self, team: &Team, name: &str) -> bool {
        let remote = &self.builder.context.remote;
        let look = async |id: String| {
            let (building, built) = (format!("{UNFINISHED}/{id}"), folder(&id));
            let (building, built) =
                tokio::join!(remote.store.list_records(&building), remote.store.list_records(&built));
            let mut others =
                building.into_iter().flatten().filter(|record| !record.key.ends_with(remote.node.as_str()));
            // One that this node still has an entry for is being deleted.
            others.any(|record| Timestamp::now().duration_since(record.modified) < VALID_FOR)
                || built.into_iter().flatten().any(|record| self.records.publish_state(&record.key).is_none())
        };
        let looks = join_all(self.scoped_ids(team, name).into_iter().map(look));
        timeout(STORE_LIMIT, looks).await.is_ok_and(|found| found.contains(&true))
    }

    /// Fails if a snapshot has the template's name, alone or with one of these tags, or is being given it.
    pub(super) async fn require_no_snapshot(&self, team: &Team, name: &str, tags: &[String]) -> Result<()> {
        let is_it = |other: Reservation| other.0 == *team && other.1 == name;
        if self.reservations.snapshots.lock().iter().filter_map(Weak::upgrade).any(is_it) {
            return Err(SnapshotError::NameTaken(name.to_owned()).into());
        }
        self.require_no_stored_snapshot(team, name, tags).await
    }

    /// Leaves out this node's reservations, which an unfinished build wins against.
    pub(super) async fn require_no_stored_snapshot(&self, team: &Team, name: &str, tags: &[String]) -> Result<()> {
        let check = async |name: String| {
            let key = name_key(team, &name);
            match timeout(STORE_LIMIT, self.records.get::<IgnoredAny>(&key, Duration::ZERO)).await {
                Ok(Ok(Some(_))) => Err(SnapshotError::NameTaken(name).into()),
                _ => Ok(()),
            }
        };
        let tagged = tags.iter().filter(|tag| *tag != DEFAULT_TAG).map(|tag| format!("{name}:{tag}"));
        join_all(tagged.chain([name.to_owned()]).map(check).collect::<Vec<_>>()).await.into_iter().collect()
    }

    /// Tells other nodes whether this one has an unfinished build of that template.
    pub(super) async fn announce_builds(&self, team: &Team, name: &str) {
        let remote = &self.builder.context.remote;
        let key = format!("{UNFINISHED}/{}/{}", team.scope(&template_id(name)), remote.node);
        let announce = async {
            let _in_order = self.reservations.announcing.lock(&key).await;
            match self.is_building(team, name) {
                true => remote.store.put_record(&key, &Record { blobs: Vec::new(), body: ().into() }).await,
                false => remote.store.delete_record(&key).await,
            }
        };
        if !matches!(timeout(STORE_LIMIT, announce).await, Ok(Ok(()))) {
            tracing::debug!("the store's record {key} is behind");
        }
    }
}
