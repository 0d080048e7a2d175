//! The cluster as its operator sees it.

use aenv_cluster::directory::{Node, Reach};
use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use super::Gateway;
use super::call::Call;
use super::cluster::name_of;
use super::listings::ask_all;
use crate::api::Answer;
use crate::api::extract::Operator;
use crate::telemetry::CONTENT_TYPE;

const STATES: [&str; 6] = ["ready", "starting", "draining", "unleased", "quiet", "unreachable"];
/// The figures of a node that do not add up.
const NO_SUMS: [&str; 1] = ["waitSeconds"];

fn state(node: &Node) -> &'static str {
    match node.reach {
        Reach::Quiet => "quiet",
        Reach::Followed if node.status.is_draining => "draining",
        Reach::Followed if node.status.lacks_lease => "unleased",
        Reach::Followed if node.status.is_ready => "ready",
        Reach::Followed => "starting",
        Reach::Unreachable | Reach::Gone => "unreachable",
    }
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
        Operator::require(&call.team)?;
        let picture = self.cluster.read();
        let mut nodes = Vec::from_iter(picture.directory.nodes());
        nodes.sort_by_key(|(_, node)| name_of(node));
        let view = |(slot, node): (_, &Node)| {
            json!({
                "name": name_of(node),
                "id": node.status.id,
                "address": picture.channels.get(&slot).map(|channel| &channel.address),
                "state": state(node),
                "fingerprint": node.status.fingerprint,
                "running": node.usage.running[0],
                "paused": node.usage.paused,
                "maxSandboxes": node.status.seats,
                "spareMB": node.status.spare_mib,
            })
        };
        Ok(Json(Value::from_iter(nodes.into_iter().map(view))).into_response())
    }

    /// Each node is scraped for its own.
    pub fn metrics(&self, call: &Call) -> Answer<Response> {
        Operator::require(&call.team)?;
        let (mut all, nodes) = (Registry::with_prefix("aenv"), Family::<[(&str, &str); 1], Gauge>::default());
        for name in STATES {
            let count = self.cluster.read().directory.nodes().filter(|(_, node)| state(node) == name).count();
            nodes.get_or_create(&[("state", name)]).set(count as i64);
        }
        all.register("gateway_nodes", "The nodes that are alive, as this gateway finds them", nodes);
        Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], self.meters.with_requests(all)).into_response())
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
