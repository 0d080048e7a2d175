//! The calls about snapshots, forks, rollbacks, recoveries and their lineage.

use aenv_api_types as api;
use aenv_proto::public as pb;
use aenv_proto::public::lineage_entry::Kind;
use tonic::Status;

use super::client::Client;
use super::fields::{self, given, required, sorted, time, unsorted};
use super::sandboxes::{id, outcome, started, timeout};
use super::{Answer, MessageStream, from_items, status};

/// The control plane gives a fork's children 15 s, which suits only SDKs that always send a timeout of their own.
const DEFAULT_FORK_TIMEOUT_SECONDS: u32 = 300;

fn snapshot(snapshot: api::Snapshot) -> pb::Snapshot {
    let api::Snapshot {
        snapshot_id,
        names,
        team,
        sandbox_id,
        template_id,
        parent_id,
        created_at,
        memory,
        metadata,
        added_bytes,
        durability,
    } = snapshot;
    pb::Snapshot {
        snapshot_id,
        names,
        sandbox_id,
        template_id,
        parent_id,
        created_at: Some(time(created_at)),
        disk_only: !memory,
        added_bytes,
        durability: fields::durability(durability),
        metadata: unsorted(metadata),
        team: team.unwrap_or_default(),
    }
}

fn lineage_entry(entry: api::LineageEntry) -> pb::LineageEntry {
    let api::LineageEntry { id, kind, parent_id, created_at, added_bytes, sandbox_id, names, memory, deleted, state } =
        entry;
    let kind = match kind {
        api::LineageKind::Template => Kind::Template,
        api::LineageKind::Snapshot => Kind::Snapshot,
        api::LineageKind::Fork => Kind::Fork,
        api::LineageKind::Sandbox => Kind::Sandbox,
    };
    pb::LineageEntry {
        id,
        kind: kind.into(),
        parent_id: parent_id.unwrap_or_default(),
        created_at: created_at.map(time),
        added_bytes: added_bytes.unwrap_or(0),
        sandbox_id: sandbox_id.unwrap_or_default(),
        names: names.unwrap_or_default(),
        disk_only: memory == Some(false),
        deleted: deleted == Some(true),
        state: state.map_or(pb::State::Unspecified.into(), fields::state),
    }
}

pub async fn fork(client: Client, request: pb::ForkRequest) -> Answer<pb::ForkResponse> {
    let pb::ForkRequest { sandbox_id, count, timeout_seconds, metadata, env } = request;
    let body = api::ForkOptions {
        count: count.map(|count| count as usize),
        timeout: timeout(timeout_seconds.or(Some(DEFAULT_FORK_TIMEOUT_SECONDS)))?,
        metadata: Some(sorted(metadata)),
        env_vars: Some(sorted(env)),
    };
    let mut children = Vec::new();
    for (index, child) in (0..).zip(client.call(api::ForkSandbox { id: id(sandbox_id)?, body }).await?) {
        let child = match child {
            api::ForkOutcome::Sandbox(sandbox) => Ok(started(&client, *sandbox).await),
            api::ForkOutcome::Error(api::ErrorBody { code, message }) => Err(status::of_http(code, &message)),
        };
        children.push(outcome(index, child));
    }
    Ok(pb::ForkResponse { children })
}

pub async fn create(client: Client, request: pb::CreateSnapshotRequest) -> Answer<pb::Snapshot> {
    let pb::CreateSnapshotRequest { sandbox_id, name, disk_only, wait_for, metadata } = request;
    let body = api::NewSnapshot {
        name: given(name),
        memory: Some(!disk_only),
        metadata: Some(sorted(metadata)),
        wait_for: Some(fields::wait_for(wait_for)?),
    };
    client.call(api::CreateSnapshot { id: id(sandbox_id)?, body }).await.map(snapshot)
}

pub async fn get(
    client: Client,
    pb::GetSnapshotRequest { snapshot_id }: pb::GetSnapshotRequest,
) -> Answer<pb::Snapshot> {
    client.call(api::GetSnapshot { id: required("snapshot_id", snapshot_id)? }).await.map(snapshot)
}

pub async fn list(client: Client, request: pb::ListSnapshotsRequest) -> Answer<pb::ListSnapshotsResponse> {
    let pb::ListSnapshotsRequest { sandbox_id, name, page_size, page_token, metadata } = request;
    let query = api::SnapshotQuery {
        sandbox_id: given(sandbox_id),
        name: given(name),
        metadata: fields::metadata_filter(metadata),
        limit: fields::limit(page_size),
        next_token: given(page_token),
    };
    let (snapshots, next_page_token) = fields::page(client.call(api::ListSnapshots { query }).await?, snapshot);
    Ok(pb::ListSnapshotsResponse { snapshots, next_page_token })
}

/// The operation that deletes would take a template too, so the snapshot is looked up first.
pub async fn delete(
    client: Client,
    pb::DeleteSnapshotRequest { snapshot_id }: pb::DeleteSnapshotRequest,
) -> Answer<()> {
    let found = client.call(api::GetSnapshot { id: required("snapshot_id", snapshot_id)? }).await?;
    client.call(api::DeleteTemplate { id: found.snapshot_id }).await
}

pub async fn rollback(client: Client, request: pb::RollbackRequest) -> Answer<pb::Sandbox> {
    let pb::RollbackRequest { sandbox_id, snapshot_id, timeout_seconds } = request;
    let body =
        api::RollbackOptions { snapshot_id: required("snapshot_id", snapshot_id)?, timeout: timeout(timeout_seconds)? };
    let sandbox = client.call(api::RollBack { id: id(sandbox_id)?, body }).await?;
    Ok(started(&client, sandbox).await)
}

pub async fn recover(client: Client, request: pb::RecoverRequest) -> Answer<pb::RecoverResponse> {
    let pb::RecoverRequest { sandbox_id, timeout_seconds } = request;
    let body = api::RecoverOptions { timeout: timeout(timeout_seconds)? };
    let api::Connected { mut sandbox, resumed: _ } =
        client.call(api::RecoverSandbox { id: id(sandbox_id)?, body }).await?;
    let Some(api::RecoveredFrom { snapshot_id, taken_at }) = sandbox.recovered_from.take() else {
        return Err(Status::internal("the sandbox was recovered, but the answer does not say from which state"));
    };
    Ok(pb::RecoverResponse {
        sandbox: Some(started(&client, sandbox).await),
        snapshot_id: snapshot_id.unwrap_or_default(),
        taken_at: Some(time(taken_at)),
    })
}

/// The lineage is streamed, because a whole one may be far larger than the 4 MiB that clients take in a message.
pub async fn lineage(client: Client, request: pb::GetLineageRequest) -> Answer<MessageStream<pb::LineageEntry>> {
    let pb::GetLineageRequest { id } = request;
    let entries = client.call(api::GetLineage { query: api::LineageQuery { id: given(id) } }).await?;
    Ok(from_items(entries, lineage_entry))
}
