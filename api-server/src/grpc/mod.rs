//! The public gRPC API, with reflection and health.
//!
//! Most calls are operations of the control plane, which REST calls too, so both APIs check and behave alike. Their
//! conversions name every field of both sides, so a field that one side gains does not compile until it is handled
//! here. Commands and files go to the guest's agent.

mod builds;
mod client;
mod commands;
mod events;
mod fields;
mod files;
mod guest;
mod monitoring;
mod network;
mod nodes;
#[cfg(test)]
mod parity;
mod reports;
mod sandboxes;
mod secrets;
mod service;
mod snapshots;
pub mod status;
mod strict;
mod templates;
mod uploads;
mod volumes;

use std::future::ready;
use std::sync::Arc;

use aenv_proto::public::{
    DESCRIPTORS, nodes_server, sandboxes_server, secrets_server, templates_server, volumes_server,
};
use aenv_service::tasks::{catch_panic, spawn_background};
use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tonic::Status;
use tonic::service::Routes;
use tonic_health::ServingStatus;

use self::client::Client;
pub use self::events::{Relayed, relayed};
pub use self::service::Backend;
use crate::auth::Keys;
use crate::control::ControlPlane;
use crate::telemetry::Meters;

type Answer<T> = Result<T, Status>;
type MessageStream<T> = BoxStream<'static, Answer<T>>;

const SERVICE_NAMES: [&str; 5] = [
    sandboxes_server::SERVICE_NAME,
    templates_server::SERVICE_NAME,
    volumes_server::SERVICE_NAME,
    secrets_server::SERVICE_NAME,
    nodes_server::SERVICE_NAME,
];

pub fn router(backend: Backend, keys: Arc<Keys>, meters: Meters, plane: Arc<dyn ControlPlane>) -> Router {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let authenticated = services(backend)
        .add_service(reflection().build_v1().expect("the descriptors were compiled with this program"))
        .add_service(reflection().build_v1alpha().expect("the descriptors were compiled with this program"))
        .into_axum_router()
        .layer(middleware::from_fn_with_state((keys, meters, plane), authenticate));
    let (reporter, health) = tonic_health::server::health_reporter();
    spawn_background("report gRPC's health", async move {
        for name in SERVICE_NAMES {
            reporter.set_service_status(name, ServingStatus::Serving).await;
        }
    });
    Routes::from(authenticated).add_service(health).into_axum_router()
}

/// Each request to these services must have a [`Client`] among its extensions.
fn services(backend: Backend) -> Routes {
    Routes::new(sandboxes_server::SandboxesServer::new(backend.clone()))
        .add_service(templates_server::TemplatesServer::new(backend.clone()))
        .add_service(volumes_server::VolumesServer::new(backend.clone()))
        .add_service(secrets_server::SecretsServer::new(backend.clone()))
        .add_service(nodes_server::NodesServer::new(backend))
}

/// Checks the API key, and gives the call a [`Client`] that acts for the key's team.
async fn authenticate(
    State((keys, meters, plane)): State<(Arc<Keys>, Meters, Arc<dyn ControlPlane>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let client = match keys.team_of(request.headers()) {
        Ok(team) => Client::new(plane, meters, team, request.headers()),
        Err(error) => return status::of_http(error.status.as_u16(), &error.message).into_http(),
    };
    request.extensions_mut().insert(client);
    let uri = request.uri().clone();
    next.run(request.map(|body| strict::checked(uri.path(), body))).await
}

/// Streams one message for each item.
fn from_items<T: Send + 'static, M: Send + 'static>(items: Vec<T>, message: fn(T) -> M) -> MessageStream<M> {
    stream::iter(items).map(message).map(Ok).boxed()
}

/// Streams what a task sends, followed by its failure if it fails or panics. The task goes on when the caller leaves.
fn from_task<T, F>(capacity: usize, work: impl FnOnce(mpsc::Sender<T>) -> F) -> MessageStream<T>
where
    T: Send + 'static,
    F: Future<Output = Answer<()>> + Send + 'static,
{
    let ((sender, mut receiver), (finished, outcome)) = (mpsc::channel(capacity), oneshot::channel());
    spawn_background("serve a gRPC stream", catch_panic(work(sender)).map(|outcome| finished.send(outcome)));
    let failure = outcome.into_stream().filter_map(|outcome| {
        ready(match outcome {
            Ok(Ok(outcome)) => outcome.err().map(Err),
            Ok(Err(panic)) => Some(Err(Status::internal(format!("the call has panicked: {panic}")))),
            Err(_) => Some(Err(Status::aborted("the server is stopping"))),
        })
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(failure).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_panics_is_no_clean_end() {
        let messages = from_task(1, async |sender| {
            sender.send(1).await.unwrap();
            panic!("on purpose")
        });
        let codes: Vec<_> = messages.map(|item| item.map_err(|status| status.code())).collect().await;
        assert_eq!(codes, [Ok(1), Err(tonic::Code::Internal)]);
    }
}
