//! Which code answers which call.

use std::sync::Arc;

use aenv_orchestrator::{Node, Team};
use aenv_proto::public::sandboxes_server::Sandboxes;
use aenv_proto::public::*;
use tokio::sync::broadcast;
use tonic::{Request, Response, Status, Streaming};

use super::rest::Rest;
use super::{Answer, Feed, commands, control, events, files};

pub enum Backend {
    Node(Arc<Node>),
    /// It passes calls for a guest on unread, so none of those arrives here.
    Gateway(broadcast::Sender<events::Relayed>),
}

pub struct Service(pub Backend);

impl Service {
    fn node(&self) -> Answer<&Arc<Node>> {
        match &self.0 {
            Backend::Node(node) => Ok(node),
            Backend::Gateway(_) => Err(Status::internal("a call for a guest was not passed on")),
        }
    }
}

type Reply<T> = Answer<Response<T>>;

fn rest<T>(request: &Request<T>) -> Rest {
    request.extensions().get::<Rest>().expect("every call has been admitted").clone()
}

fn team<T>(request: &Request<T>) -> Team {
    request.extensions().get::<Team>().expect("every call has been admitted").clone()
}

#[tonic::async_trait]
impl Sandboxes for Service {
    type BatchCreateStream = Feed<Outcome>;
    type RunStream = Feed<CommandEvent>;
    type ExecStream = Feed<CommandEvent>;
    type AttachStream = Feed<CommandEvent>;
    type DownloadStream = Feed<Chunk>;
    type WatchEventsStream = Feed<Event>;

    async fn create(&self, request: Request<CreateRequest>) -> Reply<Sandbox> {
        control::create(&rest(&request), request.get_ref()).await.map(Response::new)
    }

    async fn batch_create(&self, request: Request<BatchCreateRequest>) -> Reply<Feed<Outcome>> {
        control::batch_create(rest(&request), request.into_inner()).map(Response::new)
    }

    async fn get(&self, request: Request<SandboxRequest>) -> Reply<Sandbox> {
        control::get(&rest(&request), &request.get_ref().sandbox_id).await.map(Response::new)
    }

    async fn list(&self, request: Request<ListRequest>) -> Reply<ListResponse> {
        control::list(&rest(&request), request.into_inner()).await.map(Response::new)
    }

    async fn kill(&self, request: Request<SandboxRequest>) -> Reply<()> {
        control::kill(&rest(&request), &request.get_ref().sandbox_id).await.map(Response::new)
    }

    async fn set_timeout(&self, request: Request<SetTimeoutRequest>) -> Reply<()> {
        control::set_timeout(&rest(&request), request.into_inner()).await.map(Response::new)
    }

    async fn pause(&self, request: Request<PauseRequest>) -> Reply<()> {
        control::pause(&rest(&request), request.into_inner()).await.map(Response::new)
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Reply<Sandbox> {
        control::resume(&rest(&request), request.into_inner()).await.map(Response::new)
    }

    async fn fork(&self, request: Request<ForkRequest>) -> Reply<ForkResponse> {
        control::fork(&rest(&request), request.into_inner()).await.map(Response::new)
    }

    async fn create_snapshot(&self, request: Request<CreateSnapshotRequest>) -> Reply<Snapshot> {
        control::create_snapshot(&rest(&request), request.into_inner()).await.map(Response::new)
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Reply<ListSnapshotsResponse> {
        control::list_snapshots(&rest(&request), request.into_inner()).await.map(Response::new)
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> Reply<()> {
        control::delete_snapshot(&rest(&request), &request.get_ref().snapshot_id).await.map(Response::new)
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Reply<Sandbox> {
        control::rollback(&rest(&request), request.into_inner()).await.map(Response::new)
    }

    async fn run(&self, request: Request<Command>) -> Reply<Feed<CommandEvent>> {
        commands::run(self.node()?, &team(&request), request.into_inner()).await.map(Response::new)
    }

    async fn exec(&self, request: Request<Streaming<ExecRequest>>) -> Reply<Feed<CommandEvent>> {
        commands::exec(self.node()?, &team(&request), request.into_inner()).await.map(Response::new)
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Reply<Feed<CommandEvent>> {
        commands::attach(self.node()?, &team(&request), request.into_inner()).await.map(Response::new)
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Reply<UploadResponse> {
        files::upload(self.node()?, &team(&request), request.into_inner()).await.map(Response::new)
    }

    async fn download(&self, request: Request<File>) -> Reply<Feed<Chunk>> {
        files::download(self.node()?, &team(&request), request.into_inner()).await.map(Response::new)
    }

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> Reply<Feed<Event>> {
        let all = match &self.0 {
            Backend::Node(node) => events::of_node(node.sandboxes.events()),
            Backend::Gateway(events) => events::of_cluster(events.subscribe()),
        };
        Ok(Response::new(events::watch(all, team(&request), request.into_inner())))
    }
}
