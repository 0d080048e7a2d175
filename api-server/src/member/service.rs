//! The node's side of `proto/cluster.proto`, which describes each call.
//!
//! A call that changes something answers only after [`Publisher::sync`](super::Publisher::sync), when all gateways know.

use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::Key;
use aenv_cluster::rpc::{CallError, MAX_MESSAGE_BYTES};
use aenv_cluster::wire::node_server::{self, NodeServer};
use aenv_cluster::wire::{
    self, ConfirmQuiescedRequest, DeadHome, DeadNodes, Existence, ForkCapture, ForkResults, IdempotencyKey,
    LeaseContents, ListChildrenRequest, ListSnapshotIdsRequest, MoveRequest, Names, NodeId, ReadFramesRequest,
    ReadFramesResponse, RecoverSandboxResponse, ReserveRequest, Resources, SandboxId, SandboxSummary, SnapshotId,
    Snapshots, StartChildrenRequest, TeamName, TeamResource, WatchRequest, WatchResponse,
};
use aenv_orchestrator::{
    BuildStatus, CheckpointInfo, DeadNode, Error, LeaseRecord, NewFork, RequestKey, Resume, SandboxError, SandboxInfo,
    Team, TemplateError,
};
use aenv_store::FrameRequest;
use axum::Router;
use axum::body::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use super::Member;
use super::publisher::{self, summary};
use crate::control::{Answer, ApiError, from_json, views};

/// How many of a drained node's paused sandboxes are taken from the store at once.
const ADOPTED_AT_ONCE: usize = 16;

type Reply<T> = Result<Response<T>, Status>;
type Messages<T> = BoxStream<'static, Result<T, Status>>;

struct Service(Arc<Member>);

pub fn router(member: Arc<Member>) -> Router {
    Routes::new(NodeServer::new(Service(member)).max_decoding_message_size(MAX_MESSAGE_BYTES)).into_axum_router()
}

/// Does the work of a call, and turns its error into a status from which the caller gets the same error back.
async fn reply<T>(work: impl Future<Output = Answer<T>>) -> Reply<T> {
    work.await.map(Response::new).map_err(|ApiError { status, message, is_unfit }| {
        CallError { status, message, is_incompatible: is_unfit, is_transport_failure: false }.into()
    })
}

fn team(name: &str) -> Answer<Team> {
    Ok(if name.is_empty() { Team::Operator } else { Team::named(name)? })
}

fn node_id(request: Request<NodeId>) -> aenv_orchestrator::NodeId {
    aenv_orchestrator::NodeId::new(request.into_inner().id)
}

fn to_json(value: &impl Serialize) -> Answer<Bytes> {
    Ok(serde_json::to_vec(value).map_err(Error::from)?.into())
}

fn request_key(IdempotencyKey { key, digest }: IdempotencyKey) -> RequestKey {
    RequestKey { key, digest }
}

fn home_keys(record: &LeaseRecord) -> impl Iterator<Item = Key> {
    record.homes.iter().map(|team| Key::home(team)).chain(record.volumes.iter().map(|id| Key::volume(id)))
}

#[tonic::async_trait]
impl node_server::Node for Service {
    type WatchStream = Messages<WatchResponse>;
    type ReserveStream = Messages<Resources>;
    type PrepareForkStream = Messages<ForkCapture>;

    async fn watch(&self, request: Request<Streaming<WatchRequest>>) -> Reply<Self::WatchStream> {
        let updates = publisher::subscribe(self.0.clone(), request.into_inner());
        Ok(Response::new(updates.map(|update| WatchResponse { update: Some(update) }).map(Ok).boxed()))
    }

    async fn list_live_nodes(&self, _: Request<()>) -> Reply<Names> {
        reply(async {
            let names = self.0.node.cluster.live_nodes().await?.iter().map(ToString::to_string).collect();
            self.0.publisher.sync().await;
            Ok(Names { names })
        })
        .await
    }

    async fn list_dead_nodes(&self, _: Request<()>) -> Reply<DeadNodes> {
        let message = |DeadNode { id, name, last_seen, .. }| wire::DeadNode {
            id: id.to_string(),
            name,
            last_seen_unix_nanos: wire::unix_nanos(last_seen),
        };
        reply(async {
            Ok(DeadNodes { nodes: self.0.node.cluster.dead_nodes().await?.into_iter().map(message).collect() })
        })
        .await
    }

    async fn get_lease_record(&self, request: Request<NodeId>) -> Reply<LeaseContents> {
        reply(async {
            let record = self.0.node.cluster.lease_record_of(&node_id(request)).await?.unwrap_or_default();
            let paused = record.stored.iter().map(|(id, team)| SandboxSummary {
                id: id.to_string(),
                team: team.to_string(),
                is_paused: true,
                ..SandboxSummary::default()
            });
            let sandboxes = record.sandboxes.iter().map(summary).chain(paused).collect();
            Ok(LeaseContents { sandboxes, keys: home_keys(&record).collect() })
        })
        .await
    }

    async fn find_dead_home(&self, request: Request<Key>) -> Reply<DeadHome> {
        let wanted = request.into_inner();
        reply(async {
            let dead = self.0.node.cluster.dead_node(|record| home_keys(record).any(|key| key == wanted)).await?;
            Ok(DeadHome { node_id: dead.map(|id| id.to_string()) })
        })
        .await
    }

    async fn reserve(&self, request: Request<ReserveRequest>) -> Reply<Self::ReserveStream> {
        let ReserveRequest { queue, resources } = request.into_inner();
        let ahead = self.0.reservations.reserve(queue.unwrap_or_default(), resources.unwrap_or_default().into());
        Ok(Response::new(ahead.map(Resources::from).map(Ok).boxed()))
    }

    async fn read_frames(&self, request: Request<ReadFramesRequest>) -> Reply<ReadFramesResponse> {
        reply(async {
            let wanted: FrameRequest = from_json(&request.get_ref().wanted_json)?;
            let frames = self.0.node.cluster.store().serve(&wanted).await.map_err(Error::Store)?;
            Ok(ReadFramesResponse { data: frames.concat().into() })
        })
        .await
    }

    async fn confirm_quiesced(&self, request: Request<ConfirmQuiescedRequest>) -> Reply<()> {
        let ConfirmQuiescedRequest { sandbox_id, gateway } = request.into_inner();
        self.0.in_flight.confirm_quiesced(&sandbox_id, gateway);
        Ok(Response::new(()))
    }

    async fn publish_pause(&self, request: Request<SandboxId>) -> Reply<()> {
        reply(async { Ok(self.0.node.sandboxes.get(&request.get_ref().id)?.share().await?) }).await
    }

    async fn check_pause(&self, request: Request<SandboxId>) -> Reply<()> {
        reply(async {
            self.0.node.sandboxes.get(&request.get_ref().id)?.is_still_here().await;
            Ok(())
        })
        .await
    }

    async fn adopt_sandbox(&self, request: Request<MoveRequest>) -> Reply<()> {
        let MoveRequest { id, run_for_seconds, only_if_evicted, .. } = request.into_inner();
        reply(async {
            let sandbox = self.0.node.cluster.find_sandbox(&id).await?;
            if let Some(seconds) = run_for_seconds.filter(|_| !only_if_evicted || sandbox.info().evicted.is_some()) {
                let _start = self.0.begin_starts(1);
                sandbox.ensure_running(Resume::new(Duration::from_secs(seconds))).await?;
            }
            self.0.publisher.sync().await;
            Ok(())
        })
        .await
    }

    async fn adopt_drained_node(&self, request: Request<NodeId>) -> Reply<Names> {
        let node = &self.0.node;
        let adopt = |id: String| async move {
            let is_accounted_for = node.sandboxes.get(&id).is_ok()
                || matches!(
                    node.cluster.find_sandbox(&id).await,
                    Ok(_) | Err(Error::Sandbox(SandboxError::NotFound { .. }))
                );
            is_accounted_for.then_some(id)
        };
        reply(async {
            // A node that was not drained may be about to come back for its paused sandboxes.
            let record = node.cluster.lease_record_of(&node_id(request)).await?.filter(|record| record.is_draining);
            let adoptions = stream::iter(record.unwrap_or_default().stored.into_keys()).map(|id| adopt(id.to_string()));
            let ids: Vec<_> = adoptions.buffer_unordered(ADOPTED_AT_ONCE).collect().await;
            self.0.publisher.sync().await;
            Ok(Names { names: ids.into_iter().flatten().collect() })
        })
        .await
    }

    async fn recover_sandbox(&self, request: Request<TeamResource>) -> Reply<RecoverSandboxResponse> {
        let sandbox = request.into_inner();
        reply(async {
            let recovered = self.0.node.cluster.recover(&team(&sandbox.team)?, &sandbox.id).await?;
            self.0.publisher.sync().await;
            let taken_at_unix_nanos = wire::unix_nanos(recovered.taken_at);
            Ok(RecoverSandboxResponse { snapshot_id: recovered.snapshot.map(|id| id.to_string()), taken_at_unix_nanos })
        })
        .await
    }

    async fn prepare_fork(&self, request: Request<TeamResource>) -> Reply<Self::PrepareForkStream> {
        let parent = request.into_inner();
        reply(async {
            let _guard = self.0.in_flight.begin(parent.id.clone()).await;
            let parent = self.0.node.cluster.find_sandbox_of(&team(&parent.team)?, &parent.id).await?;
            let shared = self.0.node.cluster.share_fork(parent.clone()).await?;
            let capture = ForkCapture { key: shared.key.clone(), parent_json: to_json(&*parent.info())? };
            // The stream owns the capture, which is deleted when the stream is dropped.
            let keep_open = stream::once(async move {
                let _shared = shared;
                std::future::pending().await
            });
            Ok(stream::iter([Ok(capture)]).chain(keep_open).boxed())
        })
        .await
    }

    async fn start_children(&self, request: Request<StartChildrenRequest>) -> Reply<ForkResults> {
        let StartChildrenRequest { capture, count, timeout_ms, metadata, env, idempotency_key } = request.into_inner();
        let mut fork = NewFork::new(count as usize, Duration::from_millis(timeout_ms));
        (fork.metadata, fork.env, fork.request_key) = (metadata, env, idempotency_key.map(request_key));
        let capture = capture.unwrap_or_default();
        reply(async {
            let parent: SandboxInfo = from_json(&capture.parent_json)?;
            let starts = self.0.begin_starts(count);
            let children = self.0.node.cluster.fork_from(&parent, &capture.key, fork).await?;
            drop(starts);
            self.0.advertised.lock().add_origin(Key::origin(parent.team.as_str(), &parent.id));
            self.0.publisher.sync().await;
            Ok(ForkResults { json: to_json(&views::fork_outcomes(children, &self.0.domain))? })
        })
        .await
    }

    async fn list_children(&self, request: Request<ListChildrenRequest>) -> Reply<ForkResults> {
        let request = request.into_inner();
        reply(async move {
            let key = request_key(request.idempotency_key.unwrap_or_default());
            let children = self.0.node.sandboxes.children_for(&team(&request.team)?, &key)?;
            Ok(ForkResults {
                json: to_json(&views::fork_outcomes(children.into_iter().map(Ok).collect(), &self.0.domain))?,
            })
        })
        .await
    }

    async fn publish_snapshot(&self, request: Request<TeamResource>) -> Reply<()> {
        let snapshot = request.into_inner();
        reply(async {
            let info = self.0.node.snapshots.get_local(&team(&snapshot.team)?, &snapshot.id)?;
            Ok(self.0.node.snapshots.publish(&info).await?)
        })
        .await
    }

    async fn forget_snapshot(&self, request: Request<SnapshotId>) -> Reply<()> {
        reply(async {
            self.0.node.snapshots.forget(&request.get_ref().id).await?;
            self.0.publisher.sync_with_keys().await;
            Ok(())
        })
        .await
    }

    async fn list_snapshots(&self, request: Request<TeamName>) -> Reply<Snapshots> {
        reply(async {
            let all = self.0.node.snapshots.list(&team(&request.get_ref().team)?).await?;
            Ok(Snapshots { json: to_json(&Vec::from_iter(all.iter().map(views::snapshot)))? })
        })
        .await
    }

    async fn list_snapshot_ids(&self, request: Request<ListSnapshotIdsRequest>) -> Reply<Names> {
        let (node, request) = (&self.0.node, request.into_inner());
        reply(async {
            let team = team(&request.team)?;
            let all =
                if request.with_store { node.snapshots.list(&team).await? } else { node.snapshots.checkpoints(&team) };
            let excepted = request.except_idempotency_key.as_deref();
            let counts = |info: &&CheckpointInfo| {
                info.durability.is_some() && (excepted.is_none() || info.checkpoint.idempotency_key() != excepted)
            };
            Ok(Names { names: all.iter().filter(counts).map(|info| info.checkpoint.id.to_string()).collect() })
        })
        .await
    }

    async fn list_template_names(&self, request: Request<TeamName>) -> Reply<Names> {
        reply(async {
            let all = self.0.node.templates.list(&team(&request.get_ref().team)?).await?;
            let own = all.into_iter().filter(|template| !template.built_in);
            Ok(Names { names: own.map(|template| template.name).collect() })
        })
        .await
    }

    async fn snapshot_exists(&self, request: Request<TeamResource>) -> Reply<Existence> {
        let wanted = request.into_inner();
        reply(async {
            let team = team(&wanted.team)?;
            let is_wanted = |info: &CheckpointInfo| {
                let mut names = info.name.as_deref().into_iter().chain([info.checkpoint.id.as_str()]);
                info.checkpoint.team == team && names.any(|name| name.split(':').next() == Some(&wanted.id))
            };
            Ok(Existence { exists: self.0.node.snapshots.list(&team).await?.iter().any(is_wanted) })
        })
        .await
    }

    async fn template_exists(&self, request: Request<TeamResource>) -> Reply<Existence> {
        let wanted = request.into_inner();
        reply(async {
            let exists = match self.0.node.templates.template(&team(&wanted.team)?, &wanted.id).await {
                Ok(template) => template.builds.iter().any(|build| !matches!(build.status, BuildStatus::Failed { .. })),
                Err(Error::Template(TemplateError::NotFound { .. })) => false,
                Err(error) => return Err(error.into()),
            };
            Ok(Existence { exists })
        })
        .await
    }
}
