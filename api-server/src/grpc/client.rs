//! Calls the control plane on behalf of one gRPC caller.

use std::sync::Arc;

use aenv_api_types::{IDEMPOTENCY_HEADER, RawRequest, Spec};
use aenv_orchestrator::Team;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use sha2::{Digest, Sha256};
use tonic::Status;
use tracing::Instrument;

use super::{Answer, status};
use crate::control::{self, CALL_HEADERS, Callable, Caller, ControlPlane, Credential, MAX_BODY_BYTES, validate};
use crate::telemetry::{Meters, Observation};

#[derive(Clone)]
pub struct Client {
    plane: Arc<dyn ControlPlane>,
    meters: Meters,
    team: Team,
    caller: Caller,
}

impl Client {
    /// `team` owns the key in `metadata`.
    pub fn new(plane: Arc<dyn ControlPlane>, meters: Meters, team: Team, metadata: &HeaderMap) -> Self {
        // The control plane builds upload links from the host. They are used in this process, so any host will do.
        let mut headers = HeaderMap::from_iter([(header::HOST, HeaderValue::from_static("localhost"))]);
        for name in CALL_HEADERS.into_iter().chain([IDEMPOTENCY_HEADER]) {
            if let Some(value) = metadata.get(name) {
                headers.insert(name, value.clone());
            }
        }
        Self { plane, meters, caller: Caller::new(Credential::Key(team.clone()), headers), team }
    }

    pub fn team(&self) -> &Team {
        &self.team
    }

    /// Returns the client for one sandbox of a batch, which needs an idempotency key of its own.
    pub fn for_batch_member(&self, request: usize, copy: usize) -> Self {
        let mut headers = self.caller.headers.clone();
        // A key that is not valid stays as it is, so that each create refuses it.
        if let Some(key) = headers.get_mut(IDEMPOTENCY_HEADER).filter(|key| validate::is_valid_key(key.as_bytes())) {
            // The hash leaves room for the suffix.
            let own = format!("{}-{request}-{copy}", hex::encode(Sha256::digest(&*key)));
            *key = own.try_into().expect("it is plain ASCII");
        }
        Self::new(self.plane.clone(), self.meters.clone(), self.team.clone(), &headers)
    }

    pub async fn call<O: Callable>(&self, operation: O) -> Answer<O::Response> {
        let RawRequest { path_values, query, body } = operation.encode();
        if path_values.iter().map(String::len).sum::<usize>() + query.len() + body.len() > MAX_BODY_BYTES {
            return Err(Status::invalid_argument("the request is larger than the limit of 1 MiB as JSON"));
        }
        self.observed(O::SPEC, |plane, caller| async move { control::call(&*plane, &caller, operation).await }).await
    }

    /// Runs `work`, which is counted and traced under the REST route of its operation.
    ///
    /// Only the operations that stream files use this directly, and they check the caller's access themselves.
    pub async fn observed<T, F>(&self, spec: &Spec, work: impl FnOnce(Arc<dyn ControlPlane>, Caller) -> F) -> Answer<T>
    where
        F: Future<Output = control::Answer<T>>,
    {
        let mut caller = self.caller.clone();
        let observation = Observation::begin(format!("{} {}", spec.method, spec.path), &mut caller.headers);
        let outcome = work(self.plane.clone(), caller).instrument(observation.span.clone()).await;
        let code: StatusCode = outcome.as_ref().map_or_else(|error| error.status, |_| spec.status);
        observation.finish(&self.meters, code);
        outcome.map_err(|error| status::of_http(error.status.as_u16(), &error.message))
    }
}
