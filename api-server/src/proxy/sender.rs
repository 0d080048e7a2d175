//! What the proxy tells whom. A sandbox's id is in every link to its ports, so knowing it proves nothing.

use aenv_api_types::API_KEY_HEADER;
use aenv_orchestrator::{Disconnect, Node, Team};
use axum::http::{HeaderMap, HeaderValue};
use subtle::ConstantTimeEq;

use crate::auth::Keys;
use crate::control::ApiError;

/// These are the words of E2B's proxy. SDKs take "was not found" for a sandbox that does not run, and all else for one that does.
const NOT_FOUND: &str = "The sandbox was not found";

/// The credentials that the sender of a request has shown.
pub struct Sender {
    team: Option<Team>,
    token: Option<HeaderValue>,
}

impl Sender {
    pub fn of(headers: &HeaderMap, keys: &Keys) -> Self {
        let team = headers.contains_key(API_KEY_HEADER).then(|| keys.team_of(headers).ok()).flatten();
        Self { team, token: headers.get("x-access-token").filter(|token| !token.is_empty()).cloned() }
    }

    /// Whether it may learn why a sandbox of that team and with that token has failed, which can quote its console.
    pub fn is_trusted(&self, team: &Team, token: &str) -> bool {
        self.team.as_ref().is_some_and(|own| own.sees(team))
            || self.token.as_ref().is_some_and(|own| own.as_bytes().ct_eq(token.as_bytes()).into())
    }

    /// The message for a sandbox that this node does not have, and that may have been lost with another node.
    pub async fn not_found_anywhere(&self, node: &Node, id: &str) -> String {
        let may_be_trusted = self.team.is_some() || self.token.is_some();
        if may_be_trusted
            && node.sandboxes.failure(id).is_none()
            && let Some(loss) = node.cluster.loss_of(id).await
        {
            return describe(&Disconnect::Failed(loss.cause), self.is_trusted(&loss.team, &loss.access_token));
        }
        self.not_found(node, id)
    }

    /// The message for a sandbox that this node does not have.
    pub fn not_found(&self, node: &Node, id: &str) -> String {
        match node.sandboxes.failure(id) {
            Some(failure) => describe(
                &Disconnect::Failed(failure.cause.clone()),
                self.is_trusted(&failure.team, &failure.access_token),
            ),
            None => NOT_FOUND.to_owned(),
        }
    }
}

/// The cause may name the team and its quota, so only a trusted sender gets it.
pub fn failed_resume(cause: ApiError, is_trusted: bool) -> ApiError {
    let message = "the sandbox is paused and could not be resumed; a request with its X-Access-Token gets the cause";
    if is_trusted { cause } else { ApiError::new(cause.status, message) }
}

pub fn describe(reason: &Disconnect, is_trusted: bool) -> String {
    if matches!(reason, Disconnect::Failed(_)) && !is_trusted { NOT_FOUND.to_owned() } else { reason.to_string() }
}
