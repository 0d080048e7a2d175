//! The cluster as its operator sees it.

use aenv_cluster::directory::{Node, Reachability};
use aenv_cluster::wire::{DeadNode, timestamp};
use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use super::Gateway;
use super::call::{Call, refuse_query};
use super::cluster::{ClusterView, name_of};
use super::listings::ask_all;
use crate::api::extract::Operator;
use crate::api::{Answer, views};
use crate::telemetry::CONTENT_TYPE;

const STATES: [&str; 6] = ["ready", "starting", "draining", "unleased", "quiet", "unreachable"];
const DEAD: &str = "dead";
/// The figures of a node that do not add up.
const NO_SUMS: [&str; 1] = ["waitSeconds"];

fn state(node: &Node) -> &'static str {
    match node.reachability {
        Reachability::Quiet => "quiet",
        Reachability::Connected if node.status.is_draining => "draining",
        Reachability::Connected if node.status.lacks_lease => "unleased",
        Reachability::Connected if node.status.is_ready => "ready",
        Reachability::Connected => "starting",
        Reachability::Unreachable | Reachability::Dead => "unreachable",
    }
}

/// But for those that have come back since the last census.
fn dead(view: &ClusterView) -> impl Iterator<Item = &DeadNode> {
    view.dead.iter().filter(|dead| view.directory.nodes().all(|(_, node)| node.status.id != dead.id))
}

/// Numbers add up, the running sandboxes are joined, and the rest stays the first node's.
fn add(sum: &mut Value, more: Value) {
    let (Some(sum), Value::Object(more)) = (sum.as_object_mut(), more) else { return };
    for (name, more) in more.into_iter().filter(|(name, _)| !NO_SUMS.contains(&name.as_str())) {
        match (sum.get_mut(&name), more) {
            (Some(Value::Number(sum)), Value::Number(more)) => {
                *sum = (sum.as_u64().unwrap_or(0) + more.as_u64().unwrap_or(0)).into()
            }
            (Some(Value::Bool(all)), Value::Bool(also)) if name == "draining" => *all &= also,
            (Some(Value::Array(all)), Value::Array(more)) if name == "running" => all.extend(more),
            (Some(sum), more) => add(sum, more),
            (None, _) => {}
        }
    }
}

impl Gateway {
    pub fn nodes(&self, call: &Call) -> Answer<Response> {
        refuse_query(&call.uri)?;
        Operator::require(&call.team)?;
        let view = self.cluster.read();
        let describe = |(slot, node): (_, &Node)| {
            json!({
                "name": name_of(node),
                "id": node.status.id,
                "address": view.channels.get(&slot).map(|channel| &channel.address),
                "state": state(node),
                "fingerprint": node.status.fingerprint,
                "running": node.usage.running[0],
                "paused": node.usage.paused,
                "maxSandboxes": node.status.max_sandboxes,
                "spareMB": node.status.available_mib,
            })
        };
        let of_dead = |DeadNode { id, name, last_seen_unix_nanos }: &DeadNode| {
            json!({
                "name": name,
                "id": id,
                "address": null,
                "state": DEAD,
                "lastSeen": views::time(timestamp(*last_seen_unix_nanos)),
                "running": 0,
                "paused": 0,
                "maxSandboxes": 0,
                "spareMB": 0,
            })
        };
        let mut nodes = Vec::from_iter(view.directory.nodes().map(describe).chain(dead(&view).map(of_dead)));
        nodes.sort_by(|a, b| a["name"].as_str().cmp(&b["name"].as_str()));
        Ok(Json(nodes).into_response())
    }

    /// Each node is scraped for its own.
    pub fn metrics(&self, call: &Call) -> Answer<Response> {
        refuse_query(&call.uri)?;
        Operator::require(&call.team)?;
        let (mut all, nodes) = (Registry::with_prefix("aenv"), Family::<[(&str, &str); 1], Gauge>::default());
        for name in STATES {
            let count = self.cluster.read().directory.nodes().filter(|(_, node)| state(node) == name).count();
            nodes.get_or_create(&[("state", name)]).set(count as i64);
        }
        nodes.get_or_create(&[("state", DEAD)]).set(dead(&self.cluster.read()).count() as i64);
        all.register("gateway_nodes", "The nodes, as this gateway finds them", nodes);
        Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], self.meters.with_requests(all)).into_response())
    }

    /// Each node checks itself and the store, whose bytes only the first reads. One that cannot is a problem too.
    pub async fn check_all(&self, call: &Call) -> Answer<Response> {
        Operator::require(&call.team)?;
        let (ways, quick) = (self.reachable().await?, call.with_body(json!({})));
        let replies =
            join_all(ways.iter().enumerate().map(|(index, way)| way.send(if index == 0 { call } else { &quick })));
        let (mut sum, mut problems) = (json!({"localBlobs": 0}), Vec::new());
        let unchecked = |name: &str, cause: &str| json!({"area": "node", "node": name, "message": format!("it was not checked: {cause}"), "affects": []});
        for (index, (way, reply)) in ways.iter().zip(replies.await).enumerate() {
            if index > 0 && !reply.status.is_success() {
                problems.push(unchecked(&way.name, &reply.error().message));
                continue;
            }
            let mut checked: Value = reply.checked()?.json()?;
            for mut problem in checked["problems"].as_array_mut().map(std::mem::take).unwrap_or_default() {
                if problem["area"] != "store" {
                    problem["node"] = way.name.as_str().into();
                }
                if !problems.contains(&problem) {
                    problems.push(problem);
                }
            }
            match index {
                0 => sum = checked,
                _ => add(&mut sum, json!({"localBlobs": checked["localBlobs"]})),
            }
        }
        let view = self.cluster.read();
        let missing = view.directory.nodes().filter(|(_, node)| !node.is_reachable());
        problems.extend(missing.map(|(_, node)| unchecked(name_of(node), "it cannot be reached")));
        sum["problems"] = problems.into();
        Ok(Json(sum).into_response())
    }

    /// Of those that answer.
    pub async fn sum_of_nodes(&self, call: &Call) -> Answer<Response> {
        let mut replies = ask_all(&self.reachable().await?, call).await;
        replies.sort_by_key(|reply| !reply.status.is_success());
        let mut sum: Value = replies.remove(0).checked()?.json()?;
        for reply in replies.iter().filter(|reply| reply.status.is_success()) {
            add(&mut sum, reply.json()?);
        }
        Ok(Json(sum).into_response())
    }
}
