//! The calls about nodes and their store.

use aenv_api_types as api;
use aenv_proto::public as pb;
use aenv_proto::public::cluster_node::Status as NodeStatus;
use aenv_proto::public::fsck_response::{Area, Problem};
use aenv_proto::public::node::{BuiltInTemplate, Cache, Memory, MemoryPressure, Pool, Store};
use aenv_proto::public::node_load::SandboxLoad;
use tonic::Status;

use super::Answer;
use super::client::Client;
use super::fields::{given, seconds, time, unsorted};

fn choice(node: String) -> api::NodeChoice {
    api::NodeChoice { node: given(node) }
}

fn built_in_template(api::DefaultTemplate { name, status, detail }: api::DefaultTemplate) -> BuiltInTemplate {
    let status = match status {
        api::DefaultTemplateState::Ready => pb::BuildStatus::Ready,
        api::DefaultTemplateState::Building => pb::BuildStatus::Building,
        api::DefaultTemplateState::Error => pb::BuildStatus::Failed,
    };
    BuiltInTemplate { name, status: status.into(), detail: detail.unwrap_or_default() }
}

fn memory(status: api::MemoryStatus) -> Memory {
    let api::MemoryStatus { room, available_mb, promised_mb, held_sandboxes, reclaims } = status;
    let pressure = match room {
        api::MemoryRoom::Plenty => MemoryPressure::None,
        api::MemoryRoom::Short => MemoryPressure::High,
        api::MemoryRoom::Out => MemoryPressure::Critical,
    };
    Memory { pressure: pressure.into(), available_mb, promised_mb, held_sandboxes: held_sandboxes as u64, reclaims }
}

fn cluster_node(node: api::ClusterNode) -> pb::ClusterNode {
    let api::ClusterNode { name, id, address, state, fingerprint, last_seen, running, paused, max_sandboxes, spare_mb } =
        node;
    let status = match state {
        api::NodeState::Ready => NodeStatus::Ready,
        api::NodeState::Starting => NodeStatus::Starting,
        api::NodeState::Draining => NodeStatus::Draining,
        api::NodeState::Unleased => NodeStatus::Unleased,
        api::NodeState::Quiet => NodeStatus::Quiet,
        api::NodeState::Unreachable => NodeStatus::Unreachable,
        api::NodeState::Dead => NodeStatus::Dead,
    };
    pb::ClusterNode {
        name,
        id,
        address: address.unwrap_or_default(),
        status: status.into(),
        fingerprint: fingerprint.unwrap_or_default(),
        running,
        paused,
        max_sandboxes,
        spare_mb,
        last_seen: last_seen.map(time),
    }
}

fn problem(api::Problem { area, node, message, affects }: api::Problem) -> Problem {
    let area = match area {
        api::ProblemArea::Catalog => Area::Catalog,
        api::ProblemArea::Layers => Area::Layers,
        api::ProblemArea::Store => Area::Store,
        api::ProblemArea::Node => Area::Node,
    };
    Problem { area: area.into(), node: node.unwrap_or_default(), message, affects }
}

pub async fn get(client: Client, pb::NodeRequest { node }: pb::NodeRequest) -> Answer<pb::Node> {
    let api::Node {
        version,
        domain,
        team,
        keys_problem,
        draining,
        vmm,
        vmm_version,
        vmm_reason,
        emulated,
        disks,
        disks_reason,
        templates,
        pool: api::PoolStatus { size, sandboxes, prepared_vms },
        memory: memory_status,
        store: api::StoreStatus { location, pending_records, requests, fetched_bytes, uploaded_bytes },
        cache: api::CacheStatus { limit_bytes, used_bytes, hits, misses, wait_seconds },
    } = client.call(api::GetNode { query: choice(node) }).await?;
    Ok(pb::Node {
        version,
        domain,
        team: team.unwrap_or_default(),
        keys_problem: keys_problem.unwrap_or_default(),
        draining,
        vmm,
        vmm_version,
        vmm_reason,
        emulated,
        disks,
        disks_reason,
        templates: templates.into_iter().map(built_in_template).collect(),
        pool: Some(Pool { size: size as u64, sandboxes: sandboxes as u64, prepared_vms: prepared_vms as u64 }),
        memory: Some(memory(memory_status)),
        store: Some(Store {
            location,
            pending_records: pending_records as u64,
            requests,
            fetched_bytes,
            uploaded_bytes,
        }),
        cache: Some(Cache { limit_bytes, used_bytes, hits, misses, wait_seconds }),
    })
}

pub async fn load(client: Client, pb::NodeRequest { node }: pb::NodeRequest) -> Answer<pb::NodeLoad> {
    let api::NodeLoad { cpu_count, memory_mb, paused, running } =
        client.call(api::GetNodeLoad { query: choice(node) }).await?;
    let sandbox = |api::SandboxLoad { sandbox_id, alias, memory_mb, cpu_seconds, private_bytes, held }| SandboxLoad {
        sandbox_id,
        alias,
        memory_mb,
        cpu_seconds,
        private_bytes,
        held,
    };
    let running = running.into_iter().map(sandbox).collect();
    Ok(pb::NodeLoad { cpu_count: cpu_count as u64, memory_mb, paused: paused as u64, running })
}

pub async fn list(client: Client, pb::ListNodesRequest {}: pb::ListNodesRequest) -> Answer<pb::ListNodesResponse> {
    Ok(pb::ListNodesResponse { nodes: client.call(api::ListNodes {}).await?.into_iter().map(cluster_node).collect() })
}

pub async fn check_ready(client: Client, pb::CheckReadyRequest {}: pb::CheckReadyRequest) -> Answer<()> {
    client.call(api::CheckReadiness {}).await
}

pub async fn drain(client: Client, pb::DrainRequest { node, wait_for }: pb::DrainRequest) -> Answer<pb::DrainResponse> {
    let wait_for = match pb::Durability::try_from(wait_for) {
        Ok(pb::Durability::Disk) => api::DrainUntil::Disk,
        Ok(pb::Durability::Unspecified | pb::Durability::Store) => api::DrainUntil::Store,
        Ok(pb::Durability::Captured | pb::Durability::Lost) | Err(_) => {
            return Err(Status::invalid_argument("wait_for must be DURABILITY_DISK or DURABILITY_STORE"));
        }
    };
    let body = api::DrainOptions { wait_for: Some(wait_for) };
    let api::Drained { moved, paused, waiting, failed } =
        client.call(api::DrainNode { query: choice(node), body }).await?;
    Ok(pb::DrainResponse { moved, paused, waiting: unsorted(waiting), failed: unsorted(failed) })
}

pub async fn reopen(client: Client, pb::NodeRequest { node }: pb::NodeRequest) -> Answer<()> {
    client.call(api::ReopenNode { query: choice(node) }).await
}

pub async fn fsck(client: Client, pb::FsckRequest { node, read_store }: pb::FsckRequest) -> Answer<pb::FsckResponse> {
    let body = api::CheckOptions { read_store: Some(read_store) };
    let api::CheckReport { local_blobs, store_records, store_blobs, problems } =
        client.call(api::CheckNode { query: choice(node), body }).await?;
    Ok(pb::FsckResponse {
        local_blobs: local_blobs as u64,
        store_records: store_records as u64,
        store_blobs: store_blobs as u64,
        problems: problems.into_iter().map(problem).collect(),
    })
}

pub async fn collect_garbage(client: Client, request: pb::CollectGarbageRequest) -> Answer<pb::CollectGarbageResponse> {
    let pb::CollectGarbageRequest { dry_run, min_age_seconds, keep_cache_seconds } = request;
    let body = api::CollectOptions {
        dry_run: Some(dry_run),
        min_age_seconds: seconds("min_age_seconds", min_age_seconds)?,
        keep_cache_seconds: seconds("keep_cache_seconds", keep_cache_seconds)?,
    };
    let api::Collected { dry_run, cache_entries, blobs, pieces, bytes, kept_bytes } =
        client.call(api::CollectGarbage { body }).await?;
    Ok(pb::CollectGarbageResponse { dry_run, cache_entries: cache_entries as u64, blobs, pieces, bytes, kept_bytes })
}
