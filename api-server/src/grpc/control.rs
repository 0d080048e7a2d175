//! The calls that are requests to the HTTP API.

use std::collections::HashMap;
use std::future::ready;
use std::sync::Arc;

use aenv_proto::public::create_request::Source;
use aenv_proto::public::*;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tonic::Status;

use super::rest::{Rest, encode, required, with_query};
use super::views::{self, field, items};
use super::{Answer, Feed, from_task, status};

/// The HTTP API gives a fork 15 s, which suits only SDKs that always send their own.
const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
const MAX_BATCH: usize = 1024;
const CREATES_AT_ONCE: usize = 32;

fn path(sandbox_id: &str, action: &str) -> Answer<String> {
    Ok(format!("/sandboxes/{}{action}", encode(required("sandbox_id", sandbox_id)?)))
}

fn wait_for(durability: i32) -> Answer<&'static str> {
    match Durability::try_from(durability) {
        Ok(Durability::Unspecified | Durability::Captured) => Ok("captured"),
        Ok(Durability::Disk) => Ok("disk"),
        Ok(Durability::Store) => Ok("store"),
        _ => Err(Status::invalid_argument("wait_for must be DURABILITY_CAPTURED, DURABILITY_DISK or DURABILITY_STORE")),
    }
}

fn limit(page_size: u32) -> String {
    if page_size == 0 { String::new() } else { page_size.to_string() }
}

/// As the SDKs send it.
fn metadata_filter(metadata: &HashMap<String, String>) -> String {
    let twice = |text: &str| encode(&encode(text));
    Vec::from_iter(metadata.iter().map(|(key, value)| twice(key) + "=" + &twice(value))).join("&")
}

/// Fills in the short answer to a start. The start has succeeded even if the sandbox has ended since.
async fn described(rest: &Rest, access: &Value) -> Sandbox {
    get(rest, &field::<String>(access, "sandboxID")).await.unwrap_or_else(|_| views::sandbox(access))
}

pub async fn create(rest: &Rest, request: &CreateRequest) -> Answer<Sandbox> {
    let login =
        |login: &RegistryLogin| json!({"type": "registry", "username": login.username, "password": login.password});
    let mut body = json!({
        "imageRegistry": request.image_registry.as_ref().map(login),
        "cpuCount": request.cpu_count,
        "memoryMB": request.memory_mb,
        "diskSizeMB": request.disk_size_mb,
        "metadata": request.metadata,
        "envVars": request.env,
        "timeout": request.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
        "autoPause": request.auto_pause,
        "autoResume": {"enabled": request.auto_resume},
        "allow_internet_access": request.allow_internet_access,
    });
    match &request.source {
        Some(Source::Template(template)) => body["templateID"] = json!(template),
        Some(Source::Image(image)) => body["image"] = json!(image),
        None => return Err(Status::invalid_argument("template or image is missing")),
    }
    for (name, list) in [("allowOut", &request.allow_out), ("denyOut", &request.deny_out)] {
        if !list.is_empty() {
            body["network"][name] = json!(list);
        }
    }
    Ok(described(rest, &rest.post("/v2/sandboxes", body).await?).await)
}

pub fn batch_create(rest: Rest, batch: BatchCreateRequest) -> Answer<Feed<Outcome>> {
    let copies = batch.copies.unwrap_or(1) as usize;
    let total = batch.requests.len().saturating_mul(copies);
    if !(1..=MAX_BATCH).contains(&total) {
        return Err(Status::invalid_argument(format!("requests times copies must be from 1 to {MAX_BATCH}")));
    }
    let requests = Arc::new(batch.requests);
    // There is room for every result, so that a slow reader holds up no create.
    Ok(from_task(total, async move |results| {
        let make = |number: usize| {
            let index = number / copies;
            let (rest, requests, results) =
                (rest.for_member(index, number % copies), requests.clone(), results.clone());
            async move {
                if !results.is_closed() {
                    let _ = results.try_send(views::outcome(index as u32, create(&rest, &requests[index]).await));
                }
            }
        };
        stream::iter(0..total).map(make).buffer_unordered(CREATES_AT_ONCE).for_each(ready).await;
        Ok(())
    }))
}

pub async fn get(rest: &Rest, sandbox_id: &str) -> Answer<Sandbox> {
    Ok(views::sandbox(&rest.get(&path(sandbox_id, "")?).await?))
}

pub async fn list(rest: &Rest, request: ListRequest) -> Answer<ListResponse> {
    let state = match State::try_from(request.state) {
        Ok(State::Unspecified) => "",
        Ok(State::Running) => "running",
        Ok(State::Paused) => "paused",
        Err(error) => return Err(Status::invalid_argument(format!("state: {error}"))),
    };
    let after = request.started_after.map(|time| jiff::Timestamp::new(time.seconds, time.nanos)).transpose();
    let after = after.map_err(|error| Status::invalid_argument(format!("started_after: {error}")))?;
    let parameters: [(&str, &str); 7] = [
        ("metadata", &metadata_filter(&request.metadata)),
        ("state", state),
        ("template", &request.template),
        ("startedAfter", &after.map(|time| time.to_string()).unwrap_or_default()),
        ("order", if request.oldest_first { "asc" } else { "desc" }),
        ("limit", &limit(request.page_size)),
        ("nextToken", &request.page_token),
    ];
    let (page, next_page_token) = rest.page(&with_query("/v2/sandboxes", &parameters)).await?;
    Ok(ListResponse { sandboxes: items(&page).map(views::sandbox).collect(), next_page_token })
}

pub async fn kill(rest: &Rest, sandbox_id: &str) -> Answer<()> {
    rest.delete(&path(sandbox_id, "")?).await
}

pub async fn set_timeout(rest: &Rest, request: SetTimeoutRequest) -> Answer<()> {
    let timeout = request.timeout_seconds.ok_or_else(|| Status::invalid_argument("timeout_seconds is missing"))?;
    rest.post(&path(&request.sandbox_id, "/timeout")?, json!({"timeout": timeout})).await.map(drop)
}

pub async fn pause(rest: &Rest, request: PauseRequest) -> Answer<()> {
    let body = json!({"memory": !request.disk_only, "waitFor": wait_for(request.wait_for)?});
    rest.post(&path(&request.sandbox_id, "/pause")?, body).await.map(drop)
}

pub async fn resume(rest: &Rest, request: ResumeRequest) -> Answer<Sandbox> {
    let body = json!({"timeout": request.timeout_seconds});
    Ok(described(rest, &rest.post(&path(&request.sandbox_id, "/resume")?, body).await?).await)
}

pub async fn fork(rest: &Rest, request: ForkRequest) -> Answer<ForkResponse> {
    let body = json!({
        "count": request.count,
        "timeout": request.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
        "metadata": request.metadata,
        "envVars": request.env,
    });
    let entries: Vec<Value> = items(&rest.post(&path(&request.sandbox_id, "/fork")?, body).await?).cloned().collect();
    let mut children = Vec::new();
    for (index, entry) in (0..).zip(entries) {
        let child = match entry.get("error") {
            Some(error) => Err(status::of_http(field(error, "code"), &field::<String>(error, "message"))),
            None => Ok(described(rest, &entry["sandbox"]).await),
        };
        children.push(views::outcome(index, child));
    }
    Ok(ForkResponse { children })
}

pub async fn create_snapshot(rest: &Rest, request: CreateSnapshotRequest) -> Answer<Snapshot> {
    let name = Some(&request.name).filter(|name| !name.is_empty());
    let wait_for = wait_for(request.wait_for)?;
    let body = json!({"name": name, "memory": !request.disk_only, "metadata": request.metadata, "waitFor": wait_for});
    Ok(views::snapshot(&rest.post(&path(&request.sandbox_id, "/snapshots")?, body).await?))
}

pub async fn list_snapshots(rest: &Rest, request: ListSnapshotsRequest) -> Answer<ListSnapshotsResponse> {
    let parameters: [(&str, &str); 5] = [
        ("metadata", &metadata_filter(&request.metadata)),
        ("sandboxID", &request.sandbox_id),
        ("name", &request.name),
        ("limit", &limit(request.page_size)),
        ("nextToken", &request.page_token),
    ];
    let (page, next_page_token) = rest.page(&with_query("/snapshots", &parameters)).await?;
    Ok(ListSnapshotsResponse { snapshots: items(&page).map(views::snapshot).collect(), next_page_token })
}

/// The route that deletes would take a template too, so the snapshot is looked up first.
pub async fn delete_snapshot(rest: &Rest, snapshot_id: &str) -> Answer<()> {
    let found = rest.get(&format!("/snapshots/{}", encode(required("snapshot_id", snapshot_id)?))).await?;
    rest.delete(&format!("/templates/{}", encode(&field::<String>(&found, "snapshotID")))).await
}

pub async fn rollback(rest: &Rest, request: RollbackRequest) -> Answer<Sandbox> {
    let body =
        json!({"snapshotID": required("snapshot_id", &request.snapshot_id)?, "timeout": request.timeout_seconds});
    Ok(described(rest, &rest.post(&path(&request.sandbox_id, "/rollback")?, body).await?).await)
}
