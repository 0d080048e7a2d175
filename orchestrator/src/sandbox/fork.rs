//! Forking: the parent's actor takes one checkpoint, and each child is a create from it.

use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::run_to_completion;
use futures_util::future::join_all;
use tracing::instrument;

use super::actor::Command;
use super::create::{Started, unless_abandoned};
use super::handle::Sandbox;
use super::index::Label;
use super::requests::{NewFork, NewSandbox};
use super::service::SandboxService;
use crate::model::{Error, OPERATION, RequestKey, Result, SandboxError, SandboxInfo, Team};
use crate::storage::Origin;
use crate::vm::Start;

/// How long the first children of a fork may have to wait for the last. If the server dies meanwhile, it is also how
/// long they live on although no client knows of them.
const FORK_LIMIT: Duration = Duration::from_secs(3600);

impl SandboxService {
    /// Each child starts or fails by itself, and all their timeouts count from the return. With an idempotency key, the
    /// fork goes on if the caller stops waiting, and a repeat gives those of its children that live.
    pub async fn fork(self: &Arc<Self>, parent: &Arc<Sandbox>, new: NewFork) -> Result<Vec<Started>> {
        let Some(wanted) = new.request_key.clone() else { return self.fork_anew(parent, new).await };
        let (service, parent) = (self.clone(), parent.clone());
        let find_or_fork = async move {
            let team = parent.info().team.clone();
            let _one_at_a_time = service.forks.lock(&format!("{team} {}", wanted.key)).await;
            let mut children = Vec::from_iter(service.children_for(&team, &wanted)?.into_iter().map(Ok));
            if children.is_empty() {
                children = service.fork_anew(&parent, new).await?;
            } else {
                children.resize_with(new.count.max(children.len()), || Err(SandboxError::ChildGone.into()));
            }
            // The first answer and a repeat then have the same order.
            children.sort_by_key(|child| child.as_ref().map(|child| child.info().id.clone()).map_err(drop));
            Ok(children)
        };
        run_to_completion(find_or_fork).await
    }

    /// This node's children of the fork that had this idempotency key.
    pub fn children_for(&self, team: &Team, wanted: &RequestKey) -> Result<Vec<Arc<Sandbox>>> {
        let children = self.shared.index.with(&Label::RequestKey(team.clone(), wanted.key.clone()));
        match children.iter().map(|child| child.info()).find(|info| info.request_key.as_ref() != Some(wanted)) {
            Some(other) => Err(Error::KeyReused(format!("sandbox {}", other.id))),
            None => Ok(children),
        }
    }

    /// Takes the checkpoint that the children start from.
    pub(crate) async fn prepare_fork(&self, parent: &Sandbox) -> Result<Origin> {
        parent.ask(Command::PrepareFork).await
    }

    /// The parent may be a sandbox of another node.
    pub(crate) async fn start_children(
        self: &Arc<Self>,
        parent: &SandboxInfo,
        origin: Origin,
        fork: NewFork,
    ) -> Vec<Started> {
        let NewFork { count, timeout, metadata: added, env, request_key } = fork;
        let SandboxInfo { team, template, metadata, lifecycle, policy, ingress, volumes, .. } = parent.clone();
        let new = NewSandbox {
            template,
            timeout: FORK_LIMIT,
            metadata: metadata.into_iter().chain(added).collect(),
            env,
            request_key,
            lifecycle,
            policy,
            ingress,
            volumes,
            ..NewSandbox::of(team)
        };
        let service = self.clone();
        let children = unless_abandoned(async move |abandoned| {
            let starts =
                (0..count).map(|_| service.start(&origin, Start::AsOneOf(count as u64), new.clone(), &abandoned));
            let children = join_all(starts).await;
            let start_countdown = async |child: Started| {
                let child = child?;
                match child.set_timeout(timeout).await {
                    // Somebody may have found the child in a listing, and paused it.
                    Ok(()) | Err(Error::Sandbox(SandboxError::Paused(_))) => Ok(child),
                    Err(error) => child.kill().await.and(Err(error)),
                }
            };
            join_all(children.into_iter().map(start_countdown)).await
        });
        children.await
    }

    #[instrument(target = OPERATION, name = "fork", skip_all, fields(sandbox_id = parent.info().id.as_str()))]
    async fn fork_anew(self: &Arc<Self>, parent: &Sandbox, fork: NewFork) -> Result<Vec<Started>> {
        self.check_paused_quota(&parent.info().team)?;
        let origin = self.prepare_fork(parent).await?;
        Ok(self.start_children(&parent.info(), origin, fork).await)
    }
}
