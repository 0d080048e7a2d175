//! Giving templates the present guest agent. A snapshot holds the agent that it was made with, so after an upgrade it
//! is made again from its build's disk. The build keeps its id and its tags, and no step runs again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::guest::Protocol;
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::names::{build_key, parts_of};
use super::start::Root;
use super::{Build, Built, Library, Sizes, TEMPLATES, Tag};
use crate::error::{Error, Result};
use crate::shelf::Item;
use crate::storage::Kept;

/// Creates wait for a new snapshot until this long after its making began, which is half of what E2B's SDKs allow a
/// request. After that they start from the old one.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(600);

/// What a build's snapshot was made by.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Maker {
    node: String,
    /// The fingerprint of that node's guest kernel and agent.
    guest: String,
}

#[derive(Clone, Copy)]
struct Attempts {
    began: Instant,
    last_failure: Option<Instant>,
}

/// Those that have not succeeded yet, by the build's id.
#[derive(Default)]
pub(super) struct Remakes(Mutex<HashMap<String, Attempts>>);

impl Remakes {
    fn of(&self, build: &Build) -> Attempts {
        *self.0.lock().entry(build.id.clone()).or_insert(Attempts { began: Instant::now(), last_failure: None })
    }
}

impl Library {
    pub(super) fn maker(&self) -> Option<Maker> {
        let site = &self.builder.site;
        Some(Maker { node: site.remote.node.clone(), guest: site.host.guest_fingerprint.clone() })
    }

    /// Nodes of one release may have guest files that differ, so only the maker goes by those.
    fn is_outdated(&self, Built { build, kept }: &Built) -> bool {
        let site = &self.builder.site;
        let has_other_files =
            |maker: &Maker| maker.node == site.remote.node && maker.guest != site.host.guest_fingerprint;
        kept.manifest().protocol() < Protocol::CURRENT || build.maker.as_ref().is_some_and(has_other_files)
    }

    /// The snapshot that a create of this build starts from.
    pub(super) async fn newest_snapshot(self: &Arc<Self>, built: Built) -> Arc<Kept> {
        if !self.is_outdated(&built) {
            return built.kept;
        }
        let Attempts { began, last_failure } = self.remakes.of(&built.build);
        if last_failure.is_some_and(|failure| failure.elapsed() < RETRY_AFTER) {
            return built.kept;
        }
        match tokio::time::timeout_at(began + PATIENCE, self.remake(built.build)).await {
            Ok(Ok(kept)) => kept,
            _ => built.kept,
        }
    }

    /// The tagged builds that this node has made or used, one at a time. Others have their turn with their next create.
    pub(super) async fn remake_outdated(self: &Arc<Self>) {
        for key in self.shelf.local_keys(TEMPLATES) {
            if let Some(built) = self.local_build(&key).filter(|built| self.is_outdated(built)) {
                let _logged = self.remake(built.build).await;
            }
        }
    }

    /// The build that the tag with this key points at, without asking the store.
    pub(super) fn local_build(&self, tag_key: &str) -> Option<Built> {
        let tag = self.shelf.local::<Tag>(tag_key).ok()??.value;
        let Item { value: build, kept, .. } = self.shelf.local(&build_key(parts_of(tag_key)?.0, &tag.build)).ok()??;
        Some(Built { build, kept: kept? })
    }

    async fn remake(self: &Arc<Self>, build: Build) -> Result<Arc<Kept>> {
        let (library, flight) = (self.clone(), format!("remake {}", build.id));
        let work = async move {
            let attempts = library.remakes.of(&build);
            let outcome = library.replace_snapshot(&build).await;
            let mut remakes = library.remakes.0.lock();
            match outcome.as_ref().map_err(Error::root) {
                Ok(_) | Err(Error::UnknownBuild(_)) => remakes.remove(&build.id),
                Err(error) => {
                    let (name, cause) = (build.team.scope(&build.name), error.for_log());
                    tracing::warn!("template {name} keeps its old guest agent for now; build it again: {cause}");
                    remakes.insert(build.id.clone(), Attempts { last_failure: Some(Instant::now()), ..attempts })
                }
            };
            outcome
        };
        self.starts.join(flight, work.boxed()).await
    }

    async fn replace_snapshot(&self, build: &Build) -> Result<Arc<Kept>> {
        // Another node may have been first, or the template may have been deleted.
        let reread = async || match self.shelf.get(&build_key(&build.scoped_id(), &build.id), Duration::ZERO).await? {
            Some(Item { value: build, kept: Some(kept), .. }) => Ok(Built { build, kept }),
            _ => Err(Error::UnknownBuild(build.id.clone())),
        };
        let built = reread().await?;
        if !self.is_outdated(&built) {
            return Ok(built.kept);
        }
        let kept = self.make_start(&build.team, Root::Template(built.into()), Sizes::default(), Vec::new()).await?;
        self.builder.site.storage.store(&kept).await?;
        // First, so that the record follows the last look at once. What fails here is sent with the record.
        let _ = self.shelf.upload(&kept).await;
        let _no_deletion = self.deleting.lock().await;
        if self.is_outdated(&reread().await?) {
            self.put_build(&Built { build: Build { maker: self.maker(), ..build.clone() }, kept: kept.clone() })
                .await?;
            tracing::info!("template {} has the present guest agent now", build.team.scope(&build.name));
        }
        Ok(kept)
    }
}
