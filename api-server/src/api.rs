//! What the gateway and the member still take from the untyped API.

use std::sync::Arc;

use aenv_api_types::{self as api, strict};
use aenv_orchestrator::{NewFork, Sandbox};
use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, header};
use serde_json::{Map, Value, json};

use crate::control::{self, Caller, Credential};
pub use crate::control::{Answer, OnlySandbox as Only};

pub const OPENAPI: &str = include_str!("../openapi.json");

#[async_trait::async_trait]
impl crate::local::Evacuate for crate::member::Member {
    async fn drain(self: Arc<Self>) -> api::Drained {
        let (moves, drained) = crate::member::Member::drain(self).await;
        let failed = drained.failed.into_iter().map(|(id, error)| (id, error.to_string())).collect();
        api::Drained { moved: moves.moved, paused: drained.paused, waiting: moves.waiting, failed }
    }
}

pub struct Fork;

impl Fork {
    pub fn read(parent: &str, headers: &HeaderMap, body: Map<String, Value>, image_key: &str) -> Answer<NewFork> {
        let request = api::ForkSandbox { id: parent.to_owned(), body: strict::parse(body.into())? };
        control::validate::new_fork(&Caller::new(Credential::None, headers.clone()), request, image_key)
    }
}

pub fn children(started: Vec<aenv_orchestrator::Result<Arc<Sandbox>>>, domain: &str) -> Json<Value> {
    Json(json!(control::views::fork_outcomes(started, domain)))
}

pub fn refuse_fields(body: &[u8]) -> Answer<()> {
    #[derive(serde::Deserialize)]
    struct NoFields {}
    Ok(strict::parse_body::<NoFields>(body).map(drop)?)
}

pub fn take_bearer_as_key(request: &mut Request) {
    let token =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    if request.uri().path() == "/metrics"
        && let Some(token) = token.and_then(|token| HeaderValue::from_bytes(token).ok())
    {
        request.headers_mut().entry(api::API_KEY_HEADER).or_insert(token);
    }
}

pub mod extract {
    pub use aenv_api_types::{IDEMPOTENCY_HEADER, Seconds as Timeout, untagged};

    use super::*;
    pub use crate::rest::request::read_body as whole;

    pub struct Operator;

    impl Operator {
        pub fn require(team: &aenv_orchestrator::Team) -> Answer<()> {
            Caller::new(Credential::Key(team.clone()), HeaderMap::new()).require(api::Access::Operator)
        }
    }

    pub fn object(bytes: &[u8]) -> Answer<Map<String, Value>> {
        Ok(strict::parse_object(bytes)?)
    }

    pub fn parse<T: serde::de::DeserializeOwned>(value: impl Into<Value>) -> Answer<T> {
        Ok(strict::parse(value.into())?)
    }

    pub fn unsupported(what: &str) -> control::ApiError {
        api::InvalidRequest::unsupported(what).into()
    }
}

pub mod paging {
    pub use aenv_api_types::SortTimes as Times;

    #[derive(serde::Deserialize)]
    pub struct Paging {
        limit: Option<usize>,
    }

    impl Paging {
        pub fn limit(&self) -> super::Answer<usize> {
            Ok(crate::control::paging::PageRequest::new(self.limit, &None)?.limit)
        }
    }
}

pub mod views {
    use super::*;
    pub use crate::control::views::snapshot_id as step_id;

    pub fn with(mut base: Value, more: Value) -> Value {
        if let (Some(base), Value::Object(more)) = (base.as_object_mut(), more) {
            base.extend(more);
        }
        base
    }

    pub fn time(time: jiff::Timestamp) -> String {
        api::Time(time).to_string()
    }

    pub fn snapshot(info: &aenv_orchestrator::CheckpointInfo) -> Value {
        json!(control::views::snapshot(info))
    }
}
