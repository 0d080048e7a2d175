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
use super::{Build, Built, Sizes, Tag, TemplateService};
use crate::model::{Error, NodeId, Result, TEMPLATES, TemplateError};
use crate::storage::{ManifestRef, SharedRecord};

/// Creates wait for a new snapshot until this long after its making began, which is half of what E2B's SDKs allow a
/// request. After that they start from the old one.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(600);

/// What a build's snapshot was made by.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Maker {
    node: NodeId,
    /// The fingerprint of that node's guest kernel and agent.
    guest: String,
}

#[derive(Clone, Copy)]
struct Attempts {
    began: Instant,
    last_failure: Option<Instant>,
}

/// The remakes that have not succeeded yet, by the build's id.
#[derive(Default)]
pub(super) struct Remakes(Mutex<HashMap<String, Attempts>>);

impl Remakes {
    fn of(&self, build: &Build) -> Attempts {
        *self.0.lock().entry(build.id.clone()).or_insert(Attempts { began: Instant::now(), last_failure: None })
    }
}

impl TemplateService {
    pub(super) fn maker(&self) -> Option<Maker> {
        let context = &self.builder.context;
        Some(Maker { node: context.remote.node.clone(), guest: context.host.guest_fingerprint.clone() })
    }

    /// Nodes of one release may have guest files that differ, so only the maker goes by those.
    fn is_outdated(&self, Built { build, manifest_ref }: &Built) -> bool {
        let context = &self.builder.context;
        let has_other_files =
            |maker: &Maker| maker.node == context.remote.node && maker.guest != context.host.guest_fingerprint;
        manifest_ref.manifest().protocol() < Protocol::CURRENT || build.maker.as_ref().is_some_and(has_other_files)
    }

    /// The snapshot that a create of this build starts from.
    pub(super) async fn newest_snapshot(self: &Arc<Self>, built: Built) -> ManifestRef {
        if !self.is_outdated(&built) {
            return built.manifest_ref;
        }
        let Attempts { began, last_failure } = self.remakes.of(&built.build);
        if last_failure.is_some_and(|failure| failure.elapsed() < RETRY_AFTER) {
            return built.manifest_ref;
        }
        match tokio::time::timeout_at(began + PATIENCE, self.remake(built.build)).await {
            Ok(Ok(manifest_ref)) => manifest_ref,
            _ => built.manifest_ref,
        }
    }

    /// The tagged builds that this node has made or used, one at a time. Others have their turn with their next create.
    pub(super) async fn remake_outdated(self: &Arc<Self>) {
        for key in self.records.local_keys(TEMPLATES) {
            if let Some(built) = self.local_build(&key).filter(|built| self.is_outdated(built)) {
                let _logged = self.remake(built.build).await;
            }
        }
    }

    /// The build that the tag with this key points at, without asking the store.
    pub(super) fn local_build(&self, tag_key: &str) -> Option<Built> {
        let tag = self.records.local::<Tag>(tag_key).ok()??.value;
        let SharedRecord { value: build, manifest_ref, .. } =
            self.records.local(&build_key(parts_of(tag_key)?.0, &tag.build)).ok()??;
        Some(Built { build, manifest_ref: manifest_ref? })
    }

    async fn remake(self: &Arc<Self>, build: Build) -> Result<ManifestRef> {
        let (templates, flight) = (self.clone(), format!("remake {}", build.id));
        let work = async move {
            let attempts = templates.remakes.of(&build);
            let outcome = templates.replace_snapshot(&build).await;
            let mut remakes = templates.remakes.0.lock();
            match outcome.as_ref().map_err(Error::root) {
                Ok(_) | Err(Error::Template(TemplateError::BuildNotFound(_))) => remakes.remove(&build.id),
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

    async fn replace_snapshot(&self, build: &Build) -> Result<ManifestRef> {
        // Another node may have been first, or the template may have been deleted.
        let reread = async || match self.records.get(&build_key(&build.scoped_id(), &build.id), Duration::ZERO).await? {
            Some(SharedRecord { value: build, manifest_ref: Some(manifest_ref), .. }) => {
                Ok(Built { build, manifest_ref })
            }
            _ => Err(Error::Template(TemplateError::BuildNotFound(build.id.clone()))),
        };
        let built = reread().await?;
        if !self.is_outdated(&built) {
            return Ok(built.manifest_ref);
        }
        let manifest_ref =
            self.make_start(&build.team, Root::Template(built.into(), None), Sizes::default(), Vec::new()).await?;
        self.builder.context.storage.persist(&manifest_ref).await?;
        // The data is uploaded first, so that the record follows the last check at once. What fails here is sent with
        // the record.
        let _ = self.records.upload(&manifest_ref).await;
        let _no_deletion = self.deleting.lock().await;
        if self.is_outdated(&reread().await?) {
            self.put_build(&Built {
                build: Build { maker: self.maker(), ..build.clone() },
                manifest_ref: manifest_ref.clone(),
            })
            .await?;
            tracing::info!("template {} has the present guest agent now", build.team.scope(&build.name));
        }
        Ok(manifest_ref)
    }
}
