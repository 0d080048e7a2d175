//! The public gRPC API, with reflection and health.
//!
//! Control calls go through the HTTP API's router, in process, so that both APIs check and behave alike. Commands and
//! files go to the guest's agent.

mod commands;
mod control;
mod events;
mod files;
mod guest;
mod reports;
mod rest;
mod service;
pub mod status;
mod strict;
mod views;

use std::future::ready;
use std::sync::Arc;

use aenv_proto::public::DESCRIPTORS;
use aenv_proto::public::sandboxes_server::SandboxesServer;
use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tonic::Status;
use tonic::service::Routes;

pub use self::events::{Relayed, relayed};
use self::rest::Rest;
pub use self::service::Backend;
use self::service::Service;
use crate::key::Keys;

type Answer<T> = Result<T, Status>;
type Feed<T> = BoxStream<'static, Answer<T>>;

pub fn router(backend: Backend, keys: Arc<Keys>, api: Router) -> Router {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let keyed = Routes::new(SandboxesServer::new(Service(backend)))
        .add_service(reflection().build_v1().expect("the descriptors were compiled with this program"))
        .add_service(reflection().build_v1alpha().expect("the descriptors were compiled with this program"))
        .into_axum_router()
        .layer(middleware::from_fn_with_state((keys, api), admit));
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(async move { reporter.set_serving::<SandboxesServer<Service>>().await });
    Routes::from(keyed).add_service(health).into_axum_router()
}

/// Checks the key, and leaves the call its team and a [`Rest`] that has the key.
async fn admit(State((keys, api)): State<(Arc<Keys>, Router)>, mut request: Request, next: Next) -> Response {
    let team = match keys.team_of(request.headers()) {
        Ok(team) => team,
        Err(error) => return status::of_http(error.status.as_u16(), &error.message).into_http(),
    };
    let rest = Rest::new(api, request.headers());
    request.extensions_mut().insert(rest);
    request.extensions_mut().insert(team);
    let uri = request.uri().clone();
    next.run(request.map(|body| strict::checked(uri.path(), body))).await
}

/// What a task sends, followed by its failure if it fails or panics. The task goes on when the caller leaves.
fn from_task<T, F>(capacity: usize, work: impl FnOnce(mpsc::Sender<T>) -> F) -> Feed<T>
where
    T: Send + 'static,
    F: Future<Output = Answer<()>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(capacity);
    let failure = tokio::spawn(work(sender))
        .map(|outcome| outcome.unwrap_or_else(|error| Err(Status::internal(error.to_string()))))
        .into_stream()
        .filter_map(|outcome| ready(outcome.err().map(Err)));
    stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(failure).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_panics_is_no_clean_end() {
        let feed = from_task(1, async |sender| {
            sender.send(1).await.unwrap();
            panic!("on purpose")
        });
        let codes: Vec<_> = feed.map(|item| item.map_err(|status| status.code())).collect().await;
        assert_eq!(codes, [Ok(1), Err(tonic::Code::Internal)]);
    }
}
