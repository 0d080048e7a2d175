//! `aenv-server gateway`: the same API in front of many nodes. A gateway stores nothing, and learns all from the nodes.
//!
//! [`watch`] keeps a [`view`] of the cluster, in which [`cluster`] finds the node for a request. [`plane`] implements the
//! control API with the other modules, and the same REST and gRPC code as on a node serves it. Requests for guests do not
//! go through that API: [`traffic`] forwards them unread.

mod client;
mod cluster;
mod files;
mod forks;
mod lineage;
mod listings;
mod names;
mod overview;
mod pages;
mod plane;
mod quotas;
mod reservation;
mod scheduler;
mod starts;
mod traffic;
mod view;
mod watch;

use std::sync::Arc;

use aenv_cluster::Secret;
use aenv_cluster::members::Members;
use aenv_cluster::wire::{CALL_HEADER, NAMES_CHANGED_HEADER, ORIGIN_HEADER, REQUEST_HEADER, SANDBOX_HEADER};
use aenv_service::tasks::spawn_essential;
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;

use self::cluster::Cluster;
use self::files::Files;
use self::forks::Forks;
use self::lineage::Lineage;
use self::listings::Listings;
use self::names::Names;
use self::overview::Overview;
use self::plane::ClusterPlane;
use self::quotas::Quotas;
use self::scheduler::Scheduler;
use self::starts::Starts;
use self::traffic::Traffic;
use crate::control::error::RETRY_HEADER;
use crate::grpc;
use crate::rest;
use crate::server_info::ServerInfo;
use crate::telemetry::Meters;
use crate::transport::listener::{Handler, call, is_grpc};

/// Sorts the requests that arrive on the gateway's port.
pub struct Gateway {
    traffic: Traffic,
    rest: Router,
    grpc: Router,
}

impl Gateway {
    pub fn start(
        secret: Secret,
        members: Members,
        ServerInfo { keys, domain, authority }: ServerInfo,
        meters: Meters,
        image_metadata_key: String,
    ) -> Arc<dyn Handler> {
        let (cluster, image_metadata_key) = (Arc::new(Cluster::new()), Arc::<str>::from(image_metadata_key));
        spawn_essential("watch the nodes", watch::run(cluster.clone(), secret, members, domain.clone()));
        let scheduler = Scheduler(cluster.clone());
        let quotas = Quotas { cluster: cluster.clone(), keys: keys.clone() };
        let names = Names { cluster: cluster.clone(), quotas: quotas.clone() };
        let listings = Listings { cluster: cluster.clone(), names: names.clone() };
        let plane = Arc::new(ClusterPlane {
            cluster: cluster.clone(),
            starts: Starts {
                cluster: cluster.clone(),
                scheduler: scheduler.clone(),
                quotas: quotas.clone(),
                image_metadata_key: image_metadata_key.clone(),
            },
            forks: Forks {
                cluster: cluster.clone(),
                scheduler: scheduler.clone(),
                quotas: quotas.clone(),
                image_metadata_key,
            },
            lineage: Lineage { cluster: cluster.clone(), names: names.clone(), listings: listings.clone() },
            names,
            listings,
            files: Files(cluster.clone()),
            overview: Overview { cluster: cluster.clone(), meters: meters.clone() },
            authority,
        });
        let rest = rest::router(plane.clone(), keys.clone(), meters.clone());
        let grpc = grpc::router(grpc::Backend::Gateway(cluster.events.clone()), keys.clone(), meters, plane);
        Arc::new(Self { traffic: Traffic { cluster, scheduler, quotas, keys, domain }, rest, grpc })
    }

    async fn answer_rest(&self, request: Request) -> Response {
        let is_read = request.method().is_safe();
        let mut response = call(&self.rest, request).await;
        if is_read {
            // A read can be repeated even when its outcome is unknown.
            response.headers_mut().remove(RETRY_HEADER);
        }
        response
    }
}

impl Handler for Gateway {
    fn answer(&self, request: Request<Incoming>) -> BoxFuture<'_, Response> {
        let mut request = request.map(Body::new);
        // Nodes trust these headers, so no client may set them.
        for name in [CALL_HEADER, ORIGIN_HEADER, REQUEST_HEADER, NAMES_CHANGED_HEADER, SANDBOX_HEADER] {
            request.headers_mut().remove(name);
        }
        match self.traffic.target_of(&request) {
            Some(target) => self.traffic.forward_http(target, request).boxed(),
            None if !is_grpc(request.headers()) => self.answer_rest(request).boxed(),
            None if traffic::is_for_a_guest(request.uri().path()) => self.traffic.forward_grpc(request).boxed(),
            None => call(&self.grpc, request).boxed(),
        }
    }
}
