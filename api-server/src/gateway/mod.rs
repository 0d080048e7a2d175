//! `aenv-server gateway`: the same API in front of many nodes. All that it knows comes from them.

mod call;
mod cluster;
mod forks;
mod lineage;
mod listings;
mod names;
mod overview;
mod quotas;
mod routes;
mod starts;
mod streams;
mod watch;

use std::sync::{Arc, Weak};

use aenv_cluster::Secret;
use aenv_cluster::members::Members;
use aenv_cluster::wire::{CALL_HEADER, ORIGIN_HEADER, RENAMED_HEADER, SANDBOX_HEADER};
use aenv_service::tasks::{run_to_completion, spawn_essential};
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;

use self::cluster::Cluster;
use crate::api::extract::IDEMPOTENCY_HEADER;
use crate::listener::{Handler, call, is_grpc};
use crate::telemetry::{Meters, observe};
use crate::{Site, console, grpc};

pub struct Gateway {
    cluster: Arc<Cluster>,
    site: Site,
    meters: Meters,
    image_metadata_key: String,
    api: Router,
    grpc: Router,
}

impl Gateway {
    pub fn start(
        secret: Secret,
        members: Members,
        site: Site,
        meters: Meters,
        image_metadata_key: String,
    ) -> Arc<dyn Handler> {
        let gateway = Arc::new_cyclic(|own: &Weak<Self>| {
            let (cluster, own) = (Arc::new(Cluster::new()), own.clone());
            let answer = async move |request: Request| {
                let gateway = own.upgrade().expect("it lasts for as long as the process");
                let is_read = request.method().is_safe();
                let has_key = request.headers().contains_key(IDEMPOTENCY_HEADER);
                let work = Box::pin(async move { gateway.control(request).await.into_response() });
                // A call with a key keeps its turn to its end, so that a repeat after a hang-up finds what it made.
                let mut response = match has_key {
                    true => run_to_completion(work).await,
                    false => work.await,
                };
                if is_read {
                    // Whatever became of it, it can be repeated.
                    response.headers_mut().remove(crate::error::RETRY_HEADER);
                }
                response
            };
            // These routes all lead to one function, and only give requests their labels in metrics and traces.
            let routes = routes::paths().iter().fold(Router::new(), |all, path| all.route(path, any(answer.clone())));
            let api =
                routes.merge(console::router()).fallback(answer).layer(from_fn_with_state(meters.clone(), observe));
            let grpc = grpc::router(grpc::Backend::Gateway(cluster.events.clone()), site.keys.clone(), api.clone());
            Self { cluster, site, meters, image_metadata_key, api, grpc }
        });
        spawn_essential(
            "watch the nodes",
            watch::run(gateway.cluster.clone(), secret, members, gateway.site.domain.clone()),
        );
        gateway
    }
}

impl Handler for Gateway {
    fn answer(&self, request: Request<Incoming>) -> BoxFuture<'_, Response> {
        let mut request = request.map(Body::new);
        for name in [CALL_HEADER, ORIGIN_HEADER, RENAMED_HEADER, SANDBOX_HEADER] {
            request.headers_mut().remove(name);
        }
        match self.guest_of(&request) {
            Some(target) => self.to_guest(target, request).boxed(),
            None if !is_grpc(request.headers()) => call(&self.api, request).boxed(),
            None if streams::is_for_a_guest(request.uri().path()) => self.to_agent(request).boxed(),
            None => call(&self.grpc, request).boxed(),
        }
    }
}
