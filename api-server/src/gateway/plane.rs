//! The control API over many nodes. This file says which node, or which part of the gateway, answers each operation.

use std::sync::Arc;

use aenv_api_types::*;
use aenv_cluster::Key;
use aenv_service::tasks::run_to_completion;
use async_trait::async_trait;
use axum::http::StatusCode;

use super::cluster::Cluster;
use super::files::Files;
use super::forks::Forks;
use super::lineage::Lineage;
use super::listings::Listings;
use super::names::Names;
use super::overview::Overview;
use super::starts::Starts;
use crate::control::paging::PageRequest;
use crate::control::{self, Answer, ApiError, Caller, Download, Upload};

pub struct ClusterPlane {
    pub cluster: Arc<Cluster>,
    pub starts: Starts,
    pub forks: Forks,
    pub names: Names,
    pub listings: Listings,
    pub lineage: Lineage,
    pub files: Files,
    pub overview: Overview,
    /// The certificate of the gateway's generated CA.
    pub authority: Option<String>,
}

/// A call with an idempotency key goes on when its caller hangs up. It keeps its lock to the end, so that a repeat finds
/// what it has made.
async fn finish_if_keyed<T, F>(caller: &Caller, call: impl FnOnce(Caller) -> F) -> T
where
    T: Send + 'static,
    F: Future<Output = T> + Send + 'static,
{
    let call = Box::pin(call(caller.clone()));
    if caller.idempotency_key.is_some() { run_to_completion(call).await } else { call.await }
}

impl ClusterPlane {
    /// Makes a call that may resume a sandbox. A node finishes such a call when the caller hangs up, so the gateway does
    /// too. Otherwise the resume would stop counting against the team's quota while it is still under way.
    async fn resume<O: Operation>(&self, caller: &Caller, id: String, operation: O) -> Answer<O::Response> {
        let (starts, caller) = (self.starts.clone(), caller.clone());
        run_to_completion(async move { starts.resume(&caller, &id, &operation).await }).await
    }

    /// Makes a call at the node that has the team's volumes and secrets.
    async fn call_home<O: Operation>(&self, caller: &Caller, operation: &O) -> Answer<O::Response> {
        self.cluster.home_node(Key::home(caller.team()?.as_str())).await?.call(caller, operation).await
    }
}

/// Implements the trait of one resource. Each row gives a method, its operation, and its body, in which the three names in
/// parentheses stand for the plane, the caller and the request.
macro_rules! implement {
    ($resource:ident ($plane:ident, $caller:ident, $request:ident) { $($method:ident: $operation:ty => $body:expr,)* }) => {
        #[async_trait]
        impl control::$resource for ClusterPlane {$(
            // Not every body needs all three names.
            #[allow(unused_variables)]
            async fn $method(&self, $caller: &Caller, $request: $operation) -> Answer<<$operation as Operation>::Response> {
                let $plane = self;
                $body
            }
        )*}
    };
}

implement!(Sandboxes (plane, caller, request) {
    create_sandbox: CreateSandbox => {
        let starts = plane.starts.clone();
        finish_if_keyed(caller, |caller| async move { starts.create(&caller, &request, &request.body).await }).await
    },
    create_sandbox_v1: CreateSandboxV1 => {
        let starts = plane.starts.clone();
        finish_if_keyed(caller, |caller| async move { starts.create(&caller, &request, &request.body).await }).await
    },
    list_sandboxes: ListSandboxes => plane.listings.sandboxes(caller, request).await,
    list_sandboxes_v1: ListSandboxesV1 => plane.listings.sandboxes_v1(caller, request).await,
    get_sandbox: GetSandbox => plane.listings.sandbox(caller, &request).await,
    kill_sandbox: KillSandbox => plane.cluster.call_sandbox(caller, &request.id, &request).await,
    connect_sandbox: ConnectSandbox => plane.resume(caller, request.id.clone(), request).await,
    connect_sandbox_v1: ConnectSandboxV1 => plane.resume(caller, request.id.clone(), request).await,
    set_timeout: SetTimeout => plane.cluster.call_sandbox(caller, &request.id, &request).await,
    refresh_sandbox: RefreshSandbox => plane.cluster.call_sandbox(caller, &request.id, &request).await,
    set_network: SetNetwork => plane.cluster.call_sandbox(caller, &request.id, &request).await,
});

implement!(Pauses (plane, caller, request) {
    pause_sandbox: PauseSandbox => plane.cluster.call_sandbox(caller, &request.id, &request).await,
    resume_sandbox: ResumeSandbox => plane.resume(caller, request.id.clone(), request).await,
    renew_session: RenewSession => plane.cluster.call_sandbox(caller, &request.id, &request).await,
    close_session: CloseSession => plane.cluster.call_sandbox(caller, &request.id, &request).await,
    set_paused_retention: SetPausedRetention => plane.cluster.call_sandbox(caller, &request.id, &request).await,
    reclaim: Reclaim => plane.cluster.call_sandbox(caller, &request.id, &request).await,
});

implement!(Snapshots (plane, caller, request) {
    fork_sandbox: ForkSandbox => {
        let forks = plane.forks.clone();
        finish_if_keyed(caller, |caller| async move { forks.fork(&caller, &request).await }).await
    },
    create_snapshot: CreateSnapshot => {
        let (names, caller) = (plane.names.clone(), caller.clone());
        run_to_completion(async move { names.create_snapshot(&caller, request).await }).await
    },
    roll_back: RollBack => {
        let (starts, caller) = (plane.starts.clone(), caller.clone());
        run_to_completion(async move { starts.roll_back(&caller, &request).await }).await
    },
    recover_sandbox: RecoverSandbox => {
        let (starts, caller) = (plane.starts.clone(), caller.clone());
        run_to_completion(async move { starts.recover(&caller, request).await }).await
    },
    list_snapshots: ListSnapshots => {
        let limit = PageRequest::new(request.query.limit, &request.query.next_token)?.limit;
        plane.listings.stored(caller, &request, limit).await
    },
    get_snapshot: GetSnapshot => plane.names.call(caller, &request.id, &request).await,
    get_lineage: GetLineage => plane.lineage.get(caller, &request).await,
});

implement!(Templates (plane, caller, request) {
    list_templates: ListTemplates => {
        let limit = PageRequest::new(request.query.limit, &request.query.next_token)?.limit;
        plane.listings.stored(caller, &request, limit).await
    },
    list_templates_v1: ListTemplatesV1 => Ok(plane.listings.stored(caller, &request, usize::MAX).await?.items),
    get_template: GetTemplate => plane.names.call(caller, &request.id, &request).await,
    get_template_v1: GetTemplateV1 => plane.names.call(caller, &request.id, &request).await,
    delete_template: DeleteTemplate => plane.names.delete(caller, &request).await,
    find_template: FindTemplate => plane.names.call(caller, &request.name, &request).await,
    assign_tags: AssignTags => plane.names.call(caller, &request.body.target, &request).await,
    remove_tags: RemoveTags => plane.names.call(caller, &request.body.name, &request).await,
    list_tags: ListTags => plane.names.call(caller, &request.id, &request).await,
    push_template: PushTemplate => plane.names.call(caller, &request.id, &request).await,
    warm_template: WarmTemplate => plane.starts.warm(caller, &request).await,
});

implement!(Builds (plane, caller, request) {
    request_build: RequestBuild => plane.names.request_build(caller, &request).await,
    get_upload_link: GetUploadLink => plane.files.upload_link(caller, &request).await,
    start_build: StartBuild => plane.names.call(caller, &request.id, &request).await,
    get_build_status: GetBuildStatus => plane.names.call(caller, &request.id, &request).await,
    list_builds: ListBuilds => plane.names.call(caller, &request.id, &request).await,
});

implement!(Monitoring (plane, caller, request) {
    get_metrics: GetMetrics => plane.cluster.call_sandbox(caller, &request.id, &request).await,
    get_newest_metrics: GetNewestMetrics => plane.listings.newest_metrics(caller, &request).await,
    list_failed_sandboxes: ListFailedSandboxes => plane.listings.failed(caller, &request).await,
    get_logs: GetLogs => plane.cluster.call_sandbox(caller, &request.id, &request).await,
    get_logs_v1: GetLogsV1 => plane.cluster.call_sandbox(caller, &request.id, &request).await,
});

implement!(Secrets (plane, caller, request) {
    create_secret: CreateSecret => plane.call_home(caller, &request).await,
    list_secrets: ListSecrets => plane.call_home(caller, &request).await,
    get_secret: GetSecret => plane.call_home(caller, &request).await,
    update_secret: UpdateSecret => plane.call_home(caller, &request).await,
    delete_secret: DeleteSecret => plane.call_home(caller, &request).await,
});

implement!(Volumes (plane, caller, request) {
    create_volume: CreateVolume => plane.call_home(caller, &request).await,
    list_volumes: ListVolumes => plane.call_home(caller, &request).await,
    get_volume: GetVolume => plane.cluster.home_node(Key::volume(&request.id)).await?.call(caller, &request).await,
    delete_volume: DeleteVolume => {
        plane.cluster.home_node(Key::volume(&request.id)).await?.call(caller, &request).await
    },
});

implement!(VolumeContent (plane, caller, request) {
    list_volume_directory: ListVolumeDirectory => plane.files.call_volume(caller, &request.id, &request).await,
    make_volume_directory: MakeVolumeDirectory => plane.files.call_volume(caller, &request.id, &request).await,
    get_volume_path: GetVolumePath => plane.files.call_volume(caller, &request.id, &request).await,
    update_volume_path: UpdateVolumePath => plane.files.call_volume(caller, &request.id, &request).await,
    remove_volume_path: RemoveVolumePath => plane.files.call_volume(caller, &request.id, &request).await,
});

implement!(Nodes (plane, caller, request) {
    get_node: GetNode => plane.overview.describe(caller, request.query).await,
    get_node_load: GetNodeLoad => plane.overview.load(caller, request.query).await,
    get_size: GetSize => plane.starts.size(caller, &request.body).await,
    list_nodes: ListNodes => Ok(plane.overview.nodes()),
    drain_node: DrainNode => {
        let drain = DrainNode { query: NodeChoice::default(), body: request.body };
        plane.overview.call_chosen(caller, request.query, &drain).await
    },
    reopen_node: ReopenNode => {
        plane.overview.call_chosen(caller, request.query, &ReopenNode { query: NodeChoice::default() }).await
    },
    check_node: CheckNode => plane.overview.check(caller, request).await,
    collect_garbage: CollectGarbage => plane.cluster.any_node().await?.call(caller, &request).await,
    check_readiness: CheckReadiness => plane.cluster.read().require_complete(),
    get_node_metrics: GetNodeMetrics => Ok(plane.overview.metrics()),
    get_authority: GetAuthority => {
        let not_generated = || ApiError::new(StatusCode::NOT_FOUND, "this gateway has a certificate of its own");
        plane.authority.clone().map(Certificate::new).ok_or_else(not_generated)
    },
});

#[async_trait]
impl control::Transfers for ClusterPlane {
    async fn upload_files(&self, caller: &Caller, request: UploadFiles, upload: Upload) -> Answer<()> {
        self.files.upload(caller, request, upload).await
    }

    async fn read_volume_file(&self, caller: &Caller, request: ReadVolumeFile) -> Answer<Download> {
        self.files.read_volume(caller, &request).await
    }

    async fn write_volume_file(
        &self,
        caller: &Caller,
        request: WriteVolumeFile,
        upload: Upload,
    ) -> Answer<VolumeEntry> {
        self.files.write_volume(caller, &request.id, &request, upload).await
    }
}
