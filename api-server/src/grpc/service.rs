//! Says which function answers each call of `aenv.proto`.

use std::sync::Arc;

use aenv_orchestrator::Node;
use aenv_proto::public::nodes_server::Nodes;
use aenv_proto::public::sandboxes_server::Sandboxes;
use aenv_proto::public::secrets_server::Secrets;
use aenv_proto::public::templates_server::Templates;
use aenv_proto::public::volumes_server::Volumes;
use aenv_proto::public::{self as pb, *};
use tokio::sync::broadcast;
use tonic::{Request, Response, Status, Streaming};

use super::client::Client;
use super::{
    Answer, MessageStream, builds, commands, events, files, monitoring, nodes, sandboxes, secrets, snapshots,
    templates, volumes,
};

/// Serves the calls that are not operations of the control plane: commands, files and events.
#[derive(Clone)]
pub enum Backend {
    Node(Arc<Node>),
    /// A gateway forwards the calls for a guest to its node, so none of those arrives here.
    Gateway(broadcast::Sender<events::Relayed>),
}

impl Backend {
    fn node(&self) -> Answer<&Arc<Node>> {
        match self {
            Self::Node(node) => Ok(node),
            Self::Gateway(_) => Err(Status::internal("a call for a guest was not passed on")),
        }
    }
}

type Reply<T> = Answer<Response<T>>;

fn split<T>(request: Request<T>) -> (Client, T) {
    let (_metadata, mut extensions, message) = request.into_parts();
    (extensions.remove().expect("every call has been authenticated"), message)
}

/// Implements a service. Each row names a method, its request, its response, and the function that answers it from a
/// [`Client`] and the request. The second block holds any further items of the trait.
macro_rules! serve {
    ($service:ident { $($method:ident($request:ty) -> $response:ty = $function:path;)* } { $($item:tt)* }) => {
        #[tonic::async_trait]
        impl $service for Backend {
            $($item)*

            $(async fn $method(&self, request: Request<$request>) -> Reply<$response> {
                let (client, message) = split(request);
                $function(client, message).await.map(Response::new)
            })*
        }
    };
}

serve!(Sandboxes {
    create(CreateRequest) -> Sandbox = sandboxes::create;
    batch_create(BatchCreateRequest) -> MessageStream<Outcome> = sandboxes::batch_create;
    get(SandboxRequest) -> Sandbox = sandboxes::get;
    list(ListRequest) -> ListResponse = sandboxes::list;
    kill(SandboxRequest) -> () = sandboxes::kill;
    set_timeout(SetTimeoutRequest) -> () = sandboxes::set_timeout;
    extend_timeout(SetTimeoutRequest) -> () = sandboxes::extend_timeout;
    pause(PauseRequest) -> () = sandboxes::pause;
    resume(ResumeRequest) -> Sandbox = sandboxes::resume;
    connect(ConnectRequest) -> ConnectResponse = sandboxes::connect;
    renew_session(RenewSessionRequest) -> () = sandboxes::renew_session;
    close_session(CloseSessionRequest) -> () = sandboxes::close_session;
    set_paused_retention(SetPausedRetentionRequest) -> () = sandboxes::set_paused_retention;
    set_egress_policy(SetEgressPolicyRequest) -> () = sandboxes::set_egress_policy;
    reclaim(SandboxRequest) -> () = sandboxes::reclaim;
    get_size(CreateRequest) -> SandboxSize = sandboxes::get_size;

    fork(ForkRequest) -> ForkResponse = snapshots::fork;
    create_snapshot(CreateSnapshotRequest) -> Snapshot = snapshots::create;
    get_snapshot(GetSnapshotRequest) -> Snapshot = snapshots::get;
    list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse = snapshots::list;
    delete_snapshot(DeleteSnapshotRequest) -> () = snapshots::delete;
    rollback(RollbackRequest) -> Sandbox = snapshots::rollback;
    recover(RecoverRequest) -> RecoverResponse = snapshots::recover;
    get_lineage(GetLineageRequest) -> MessageStream<LineageEntry> = snapshots::lineage;

    list_failed(ListFailedRequest) -> ListFailedResponse = monitoring::list_failed;
    get_metrics(GetMetricsRequest) -> GetMetricsResponse = monitoring::metrics;
    get_latest_metrics(GetLatestMetricsRequest) -> GetLatestMetricsResponse = monitoring::latest_metrics;
    get_logs(GetLogsRequest) -> GetLogsResponse = monitoring::logs;
} {
    type BatchCreateStream = MessageStream<Outcome>;
    type GetLineageStream = MessageStream<LineageEntry>;
    type RunStream = MessageStream<CommandEvent>;
    type ExecStream = MessageStream<CommandEvent>;
    type AttachStream = MessageStream<CommandEvent>;
    type DownloadStream = MessageStream<Chunk>;
    type WatchEventsStream = MessageStream<Event>;

    async fn run(&self, request: Request<Command>) -> Reply<MessageStream<CommandEvent>> {
        let (client, command) = split(request);
        commands::run(self.node()?, client.team(), command).await.map(Response::new)
    }

    async fn exec(&self, request: Request<Streaming<ExecRequest>>) -> Reply<MessageStream<CommandEvent>> {
        let (client, requests) = split(request);
        commands::exec(self.node()?, client.team(), requests).await.map(Response::new)
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Reply<MessageStream<CommandEvent>> {
        let (client, request) = split(request);
        commands::attach(self.node()?, client.team(), request).await.map(Response::new)
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Reply<UploadResponse> {
        let (client, requests) = split(request);
        files::upload(self.node()?, client.team(), requests).await.map(Response::new)
    }

    async fn download(&self, request: Request<File>) -> Reply<MessageStream<Chunk>> {
        let (client, file) = split(request);
        files::download(self.node()?, client.team(), file).await.map(Response::new)
    }

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> Reply<MessageStream<Event>> {
        let (client, filter) = split(request);
        let all = match self {
            Self::Node(node) => events::of_node(node.sandboxes.events()),
            Self::Gateway(events) => events::of_cluster(events.subscribe()),
        };
        Ok(Response::new(events::watch(all, client.team().clone(), filter)))
    }
});

serve!(Templates {
    list(ListTemplatesRequest) -> ListTemplatesResponse = templates::list;
    get(TemplateRequest) -> GetTemplateResponse = templates::get;
    resolve(TemplateRequest) -> ResolveTemplateResponse = templates::resolve;
    delete(TemplateRequest) -> () = templates::delete;
    list_tags(TemplateRequest) -> ListTagsResponse = templates::list_tags;
    assign_tags(AssignTagsRequest) -> AssignTagsResponse = templates::assign_tags;
    remove_tags(RemoveTagsRequest) -> () = templates::remove_tags;
    push(PushRequest) -> PushResponse = templates::push;
    warm(WarmRequest) -> WarmResponse = templates::warm;

    create_build(CreateBuildRequest) -> CreateBuildResponse = builds::create;
    check_files(BuildFiles) -> CheckFilesResponse = builds::check_files;
    upload_files(Streaming<UploadFilesRequest>) -> () = builds::upload_files;
    start_build(StartBuildRequest) -> () = builds::start;
    get_build(GetBuildRequest) -> GetBuildResponse = builds::get;
    list_builds(ListBuildsRequest) -> ListBuildsResponse = builds::list;
} {});

serve!(Volumes {
    create(CreateVolumeRequest) -> Volume = volumes::create;
    get(VolumeRequest) -> Volume = volumes::get;
    list(ListVolumesRequest) -> ListVolumesResponse = volumes::list;
    delete(VolumeRequest) -> () = volumes::delete;

    stat(VolumePath) -> VolumeEntry = volumes::stat;
    list_directory(ListDirectoryRequest) -> MessageStream<VolumeEntry> = volumes::list_directory;
    make_directory(NewVolumeEntry) -> VolumeEntry = volumes::make_directory;
    set_ownership(SetOwnershipRequest) -> VolumeEntry = volumes::set_ownership;
    remove(VolumePath) -> () = volumes::remove;
    upload(Streaming<VolumeUploadRequest>) -> VolumeEntry = volumes::upload;
    download(VolumePath) -> MessageStream<Chunk> = volumes::download;
} {
    type ListDirectoryStream = MessageStream<VolumeEntry>;
    type DownloadStream = MessageStream<Chunk>;
});

serve!(Secrets {
    create(CreateSecretRequest) -> Secret = secrets::create;
    get(SecretRequest) -> Secret = secrets::get;
    list(ListSecretsRequest) -> ListSecretsResponse = secrets::list;
    update(UpdateSecretRequest) -> Secret = secrets::update;
    delete(SecretRequest) -> () = secrets::delete;
} {});

serve!(Nodes {
    get(NodeRequest) -> pb::Node = nodes::get;
    get_load(NodeRequest) -> NodeLoad = nodes::load;
    check_ready(CheckReadyRequest) -> () = nodes::check_ready;
    list(ListNodesRequest) -> ListNodesResponse = nodes::list;
    drain(DrainRequest) -> DrainResponse = nodes::drain;
    reopen(NodeRequest) -> () = nodes::reopen;
    fsck(FsckRequest) -> FsckResponse = nodes::fsck;
    collect_garbage(CollectGarbageRequest) -> CollectGarbageResponse = nodes::collect_garbage;
} {});
