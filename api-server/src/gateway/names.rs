//! Snapshots and templates, whose names and quotas hold over all nodes.

use std::collections::HashSet;
use std::time::Duration;

use aenv_cluster::Key;
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::wire::{ListSnapshotIdsRequest, SnapshotId, TeamName, TeamResource};
use aenv_orchestrator::Error;
use aenv_service::tasks::run_to_completion;
use axum::http::{Method, StatusCode};
use futures_util::future::{join_all, try_join_all};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::Gateway;
use super::call::{Call, Reply};
use super::cluster::NodeClient;
use super::quotas::{Reservation, owner_of};
use crate::api::Answer;
use crate::api::extract::untagged;

/// A node that hangs must not hold up the deletion of a snapshot.
const FORGET_LIMIT: Duration = Duration::from_secs(5);

fn base_of(name: &str) -> &str {
    name.split(':').next().unwrap_or_default()
}

impl Gateway {
    /// Whoever gives a name or takes it away does so alone.
    async fn turn_for_name(&self, team: &str, name: &str) -> Answer<Reservation> {
        self.cluster.turn(Key::of(&["name", team, base_of(name)])).await
    }

    /// Returns the node's reply, which is a refusal if no snapshot has that name or id.
    pub async fn find_snapshot(&self, call: &Call, name: &str) -> Answer<Reply> {
        let lookup = call.to(Method::GET, &format!("/snapshots/{}", utf8_percent_encode(name, NON_ALPHANUMERIC)))?;
        Ok(self.keeper_of(call.team.as_str(), name).await?.send(&lookup.with_body(json!({}))).await)
    }

    pub async fn take_snapshot(&self, call: &Call, id: &str) -> Answer<Reply> {
        let (mut body, entry) = (call.object()?, self.cluster.locate(id).await?.1);
        let Some(team) = entry.as_ref().map(owner_of).filter(|team| call.team.sees(team)) else {
            return self.to_sandbox(call, id).await;
        };
        let mut turn = None;
        if let Some(name) = body.get("name").and_then(Value::as_str).map(str::to_owned) {
            turn = Some(self.turn_for_name(team.as_str(), &name).await?);
            let named = TeamResource { team: team.to_string(), id: base_of(&name).to_owned() };
            if self.keeper_of(team.as_str(), &named.id).await?.rpc().template_exists(named).await.into_reply()?.exists {
                return Err(Error::NameTaken(name).into());
            }
            // The name may have been another snapshot's, so all nodes must be able to find what it means now.
            body.insert("waitFor".to_owned(), json!("store"));
        }
        let mut ticket = None;
        if let Some(most) = self.site.keys.quota(&team).snapshots {
            let ticket = ticket.insert(self.cluster.ticket(Key::of(&["snapshots", team.as_str()]), [1; 3]).await?);
            // One that is ahead may be counted twice, or may fail.
            while let [ahead, ..] = ticket.ahead().await?
                && self.count_snapshots(call, team.as_str()).await? + ahead >= most
            {
                if ahead == 0 {
                    return Err(Error::OverQuota { team, what: "snapshots", most }.into());
                }
            }
        }
        let reply = self.to_sandbox(&call.with_body(body), id).await;
        drop((turn, ticket));
        reply
    }

    /// Counts the snapshots in the store, and those on each node that are not there yet.
    async fn count_snapshots(&self, call: &Call, team: &str) -> Answer<u64> {
        let list = async |(position, node): (usize, NodeClient)| {
            let request = ListSnapshotIdsRequest {
                team: team.to_owned(),
                with_store: position == 0,
                except_idempotency_key: call.idempotency_key().map(str::to_owned),
            };
            node.rpc().list_snapshot_ids(request).await.into_reply()
        };
        let lists = try_join_all(self.reachable().await?.into_iter().enumerate().map(list)).await?;
        Ok(HashSet::<String>::from_iter(lists.into_iter().flat_map(|list| list.names)).len() as u64)
    }

    async fn template_names(&self, team: &str) -> Answer<HashSet<String>> {
        let list = async |node: NodeClient| {
            node.rpc().list_template_names(TeamName { team: team.to_owned() }).await.into_reply()
        };
        let lists = try_join_all(self.reachable().await?.into_iter().map(list)).await?;
        Ok(lists.into_iter().flat_map(|list| list.names).collect())
    }

    pub async fn request_build(&self, call: &Call) -> Answer<Reply> {
        let (team, body) = (call.team.as_str(), Value::from(call.object()?));
        let name = body["name"].as_str().or(body["alias"].as_str()).unwrap_or_default();
        let _turn = self.turn_for_name(team, name).await?;
        let (keeper, named) =
            (self.keeper_of(team, name).await?, TeamResource { team: team.to_owned(), id: base_of(name).to_owned() });
        if keeper.rpc().snapshot_exists(named.clone()).await.into_reply()?.exists {
            return Err(Error::NameTaken(name.to_owned()).into());
        }
        let Some(most) = self.site.keys.quota(&call.team).templates else { return Ok(keeper.send(call).await) };
        let _counted = self.cluster.turn(Key::of(&["templates", team])).await?;
        let names = self.template_names(team).await?;
        if names.len() as u64 >= most && !names.contains(&named.id) {
            return Err(Error::OverQuota { team: call.team.clone(), what: "templates", most }.into());
        }
        Ok(keeper.send(call).await)
    }

    /// E2B's route for templates deletes snapshots too.
    pub async fn delete_snapshot_or_template(&self, call: &Call, given: &str) -> Answer<Reply> {
        let (team, found) = (call.team.as_str(), self.find_snapshot(call, given).await?);
        if found.status == StatusCode::NOT_FOUND {
            return Ok(self.keeper_of(team, given).await?.send(call).await);
        }
        let snapshot: Value = found.checked()?.json()?;
        let id = untagged(snapshot["snapshotID"].as_str().unwrap_or_default());
        let _turn = match snapshot["names"][0].as_str() {
            Some(name) => Some(self.turn_for_name(snapshot["team"].as_str().unwrap_or_default(), name).await?),
            None => None,
        };
        let query = call.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let (keeper, deletion) =
            (self.keeper_of(team, id).await?, call.to(Method::DELETE, &format!("/templates/{id}{query}"))?);
        let (mut others, id) = (self.reachable().await?, id.to_owned());
        others.retain(|way| way.slot != keeper.slot && snapshot["durability"] == "store");
        let delete = run_to_completion(async move {
            let reply = keeper.send(&deletion).await;
            if reply.status.is_success() {
                // A node that misses this looks in the store when a gateway reaches it again.
                let forget = async |node: NodeClient| node.rpc().forget_snapshot(SnapshotId { id: id.clone() }).await;
                let _ = tokio::time::timeout(FORGET_LIMIT, join_all(others.into_iter().map(forget))).await;
            }
            reply
        });
        Ok(delete.await)
    }
}
