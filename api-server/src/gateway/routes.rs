//! Which node, or nodes, a call of the control API goes to.

use std::collections::BTreeSet;
use std::time::Duration;

use aenv_cluster::Key;
use aenv_cluster::wire::RENAMED_HEADER;
use aenv_orchestrator::template_id;
use axum::extract::Request;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Value, json};

use super::Gateway;
use super::call::{Call, Reply, refuse_query, with_parameter};
use super::cluster::{NodeClient, unavailable};
use crate::api::extract::{Operator, untagged, whole};
use crate::api::{Answer, OPENAPI, refuse_fields, take_bearer_as_key};
use crate::error::ApiError;
use crate::listener::Encrypted;

/// By then no node goes by what it has looked up before.
const NAMES_FORGOTTEN_AFTER: Duration = Duration::from_secs(65);

impl Gateway {
    pub async fn control(&self, mut request: Request) -> Answer<Response> {
        let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let parts = Vec::from_iter(request.uri().path().split('/').skip(1).map(decode));
        let parts = Vec::from_iter(parts.iter().map(String::as_str));
        if matches!(parts[..], ["health" | "ready" | "openapi.json" | "ca.pem"]) {
            refuse_query(request.uri())?;
            refuse_fields(&whole(std::mem::take(request.body_mut())).await?)?;
        }
        match parts[..] {
            ["health"] => return Ok(StatusCode::NO_CONTENT.into_response()),
            ["ready"] => return self.ready().map(IntoResponse::into_response),
            ["openapi.json"] => return Ok(([(header::CONTENT_TYPE, "application/json")], OPENAPI).into_response()),
            ["ca.pem"] => {
                let own = || ApiError::new(StatusCode::NOT_FOUND, "this gateway has a certificate of its own");
                return Ok(self.site.authority.clone().ok_or_else(own)?.into_response());
            }
            ["volumecontent", id, ..] => {
                return self.pass_on(self.cluster.lasting_home(Key::volume(id)).await?, request).await;
            }
            ["uploads", _] if request.uri().query().is_some() => {
                let way = self.named_node(request.uri())?;
                *request.uri_mut() = with_parameter(request.uri(), "node", None)?;
                return self.pass_on(way, request).await;
            }
            ["uploads", _] => {
                return Err(ApiError::new(StatusCode::FORBIDDEN, "this link is not whole; ask for it again"));
            }
            _ => take_bearer_as_key(&mut request),
        }
        let is_encrypted = request.extensions().get::<Encrypted>().is_some()
            || request.headers().get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
        let ago = self.cluster.renamed.lock().elapsed();
        if ago < NAMES_FORGOTTEN_AFTER {
            request.headers_mut().insert(RENAMED_HEADER, (ago.as_millis() as u64).into());
        }
        let call = Call::read(self.site.keys.team_of(request.headers())?, request).await?;
        let (version, parts) = match parts.split_first() {
            Some((version @ (&"v2" | &"v3"), rest)) => (*version, rest),
            _ => ("", &parts[..]),
        };
        let (team, is_read, is_post) = (call.team.as_str(), call.method == Method::GET, call.method == Method::POST);
        if is_read {
            // The gateway answers some of these itself.
            refuse_fields(&call.body)?;
        }
        let reply = match *parts {
            ["sandboxes"] if is_post => self.create(&call).await?,
            ["sandboxes"] if is_read => return self.list_sandboxes(&call, !version.is_empty()).await,
            ["sandboxes", "failed"] if is_read => return self.list_failed(&call).await,
            ["sandboxes", "metrics"] if is_read => return self.metrics_of_several(&call).await,
            ["sandboxes", id, "connect" | "resume"] if is_post => self.resume(&call, id).await?,
            ["sandboxes", id, "rollback"] if is_post => self.roll_back(&call, id).await?,
            ["sandboxes", id, "recover"] if is_post => self.recover(&call, id).await?,
            ["sandboxes", id, "fork"] if is_post => return self.fork(&call, id).await,
            ["sandboxes", id, "snapshots"] if is_post => self.take_snapshot(&call, id).await?,
            ["sandboxes", id] if is_read => {
                let reply = self.to_sandbox(&call, id).await?.checked()?;
                let mut view = reply.json()?;
                self.name_node(&call, id, &mut view);
                reply.with_body(&view)
            }
            ["sandboxes", id, ..] => self.to_sandbox(&call, id).await?,
            ["snapshots"] if is_read => return self.list_everywhere(&call, "snapshotID").await,
            ["templates"] if is_read => return self.list_everywhere(&call, "templateID").await,
            ["templates"] if is_post => self.request_build(&call).await?,
            ["templates", name] if call.method == Method::DELETE && name != "tags" => {
                self.delete_snapshot_or_template(&call, name).await?
            }
            ["templates", name, "files", _] => {
                let way = self.keeper_of(team, name).await?;
                with_own_link(way.send(&call).await, &way, is_encrypted)?
            }
            ["templates", "aliases", name] | ["templates" | "snapshots", name, ..] => {
                self.keeper_of(team, name).await?.send(&call).await
            }
            ["volumes", id] => self.cluster.lasting_home(Key::volume(id)).await?.send(&call).await,
            ["volumes" | "secrets", ..] => self.cluster.lasting_home(Key::home(team)).await?.send(&call).await,
            ["lineage"] if is_read => return self.lineage(&call).await,
            ["nodes"] if is_read => return self.nodes(&call),
            ["metrics"] if is_read => return self.metrics(&call),
            ["node"] | ["node", "load"] if is_read && call.uri.query().is_none() => {
                return self.sum_of_nodes(&call).await;
            }
            ["node", "fsck"] if is_post && call.uri.query().is_none() => return self.check_all(&call).await,
            ["node"] | ["node", "load" | "drain" | "fsck"] => {
                Operator::require(&call.team)?;
                self.named_node(&call.uri)?.send(&call.with_parameter("node", None)?).await
            }
            _ => self.cluster.home(Key(rand::random())).await?.send(&call).await,
        };
        Ok(reply.into_response())
    }

    /// One that has just moved on is asked for again.
    pub async fn to_sandbox(&self, call: &Call, id: &str) -> Answer<Reply> {
        let (mut way, mut asked) = (self.cluster.locate(id).await?.0, Vec::new());
        loop {
            let reply = way.send(call).await;
            asked.push(way.slot);
            if reply.status != StatusCode::NOT_FOUND {
                return Ok(reply);
            }
            match self.cluster.locate(id).await? {
                (next, Some(_)) if !asked.contains(&next.slot) => way = next,
                // The node that had taken it may have been given up meanwhile, and only a later answer says so.
                (next, None) if way.sandbox.is_some() => way = next,
                _ => return Ok(reply),
            }
        }
    }

    /// The node that took a snapshot, or that builds a template. The store tells any other as much as is finished.
    pub async fn keeper_of(&self, team: &str, name: &str) -> Answer<NodeClient> {
        let base = name.split(':').next().unwrap_or_default();
        let is_an_id = base.len() == template_id("").len() && base.bytes().all(|byte| byte.is_ascii_hexdigit());
        let builds = Key::builds(team, &if is_an_id { base.to_owned() } else { template_id(base) });
        self.cluster
            .look(|view| {
                let mut keepers =
                    [Key::snapshot(untagged(name)), builds].into_iter().flat_map(|key| view.directory.holder(key));
                keepers.find_map(|slot| view.way(slot).ok()).map_or_else(|| view.nearest(builds), Ok)
            })
            .await
    }

    fn named_node(&self, uri: &axum::http::Uri) -> Answer<NodeClient> {
        #[derive(serde::Deserialize)]
        struct Choice {
            node: String,
        }
        refuse_query(&with_parameter(uri, "node", None)?)?;
        let missing = |_| ApiError::bad_request("this is a gateway; name one of its nodes with ?node=, or --node");
        let name = axum::extract::Query::<Choice>::try_from_uri(uri).map_err(missing)?.0.node;
        let view = self.cluster.read();
        let named = view.directory.nodes().filter(|(_, node)| [&node.status.name, &node.status.id].contains(&&name));
        let unknown =
            || ApiError::new(StatusCode::NOT_FOUND, format!("there is no node {name:?}; `aenv node ls` shows them"));
        view.way(named.max_by_key(|(_, node)| node.reachability).ok_or_else(unknown)?.0)
    }

    fn ready(&self) -> Answer<StatusCode> {
        let is_complete = self.cluster.is_complete.load(std::sync::atomic::Ordering::Relaxed);
        is_complete.then_some(StatusCode::NO_CONTENT).ok_or_else(|| unavailable("it has not heard from the nodes yet"))
    }
}

/// The paths of the control API, with their placeholders.
pub fn paths() -> Vec<String> {
    let described: Value = serde_json::from_str(OPENAPI).expect("the description is JSON");
    let of_nodes = described["paths"].as_object().into_iter().flat_map(|paths| paths.keys().map(String::as_str));
    let all = BTreeSet::from_iter(of_nodes.chain(["/nodes", "/sandboxes/{id}/recover"]));
    all.into_iter().filter(|path| !path.starts_with("/console")).map(str::to_owned).collect()
}

/// The node sees TLS whatever the client speaks, and the upload must find that node again.
fn with_own_link(reply: Reply, way: &NodeClient, is_encrypted: bool) -> Answer<Reply> {
    let reply = reply.checked()?;
    let mut body: Value = reply.json()?;
    let rest = body["url"].as_str().and_then(|url| url.strip_prefix("https")).unwrap_or_default();
    let (scheme, node) = (if is_encrypted { "https" } else { "http" }, utf8_percent_encode(&way.id, NON_ALPHANUMERIC));
    body["url"] = json!(format!("{scheme}{rest}?node={node}"));
    Ok(reply.with_body(&body))
}
