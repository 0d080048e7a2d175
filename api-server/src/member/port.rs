//! The cluster port. It serves the cluster's own gRPC service, and the clients' requests that gateways forward.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_api_types::SortTimes;
use aenv_cluster::wire::{
    CALL_HEADER, NAMES_CHANGED_HEADER, ORIGIN_HEADER, REQUEST_HEADER, SANDBOX_HEADER, SORT_TIMES_HEADER, UNFIT_HEADER,
};
use aenv_cluster::{Key, version};
use aenv_service::tasks::run_to_completion;
use axum::Router;
use axum::body::Body;
use axum::http::{HeaderValue, Method, Request, StatusCode};
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::{Member, service};
use crate::control::error::Unfit;
use crate::control::{Forwarded, OnlySandbox};
use crate::dispatch::Dispatcher;
use crate::transport::listener::{Handler, call};

struct Port {
    member: Arc<Member>,
    dispatcher: Arc<Dispatcher>,
    service: Router,
}

impl Member {
    pub fn port(self: Arc<Self>, dispatcher: Arc<Dispatcher>) -> Arc<dyn Handler> {
        Arc::new(Port { service: service::router(self.clone()), member: self, dispatcher })
    }
}

fn number(request: &Request<Body>, header: &str) -> Option<u64> {
    request.headers().get(header)?.to_str().ok()?.parse().ok()
}

impl Port {
    /// Answers a call that a gateway has forwarded. By the time of the answer, all gateways know what it has changed.
    async fn control(&self, mut request: Request<Body>) -> Response {
        request.extensions_mut().insert(Forwarded);
        let renamed = number(&request, NAMES_CHANGED_HEADER)
            .and_then(|ago| Instant::now().checked_sub(Duration::from_millis(ago)));
        renamed.inspect(|time| self.member.node.cluster.expire_names(*time));
        let (origin, path) = (number(&request, ORIGIN_HEADER).map(Key), request.uri().path());
        let is_reading = request.method() == Method::GET;
        let reads_a_sandbox = is_reading && path.starts_with("/sandboxes/");
        let may_change_keys = !is_reading && !path.trim_start_matches("/v2").starts_with("/sandboxes");
        let start = origin.map(|_| self.member.begin_starts(1));
        let mut response = match number(&request, REQUEST_HEADER) {
            Some(key) => self.create_with_key(Key(key), request).await,
            None => call(&self.dispatcher.api, request).await,
        };
        drop(start);
        if let Some(origin) = origin.filter(|_| response.status().is_success()) {
            self.member.advertised.lock().add_origin(origin);
        }
        // A sandbox that is missing may be another node's now.
        if may_change_keys {
            self.member.publisher.sync_with_keys().await;
        } else if !reads_a_sandbox || response.status() == StatusCode::NOT_FOUND {
            self.member.publisher.sync().await;
        }
        if let Some(SortTimes(times)) = response.extensions_mut().remove() {
            let text = Vec::from_iter(times.iter().map(i128::to_string)).join(" ");
            response.headers_mut().insert(SORT_TIMES_HEADER, HeaderValue::try_from(text).expect("it has only numbers"));
        }
        if let Some(Unfit) = response.extensions_mut().remove() {
            response.headers_mut().insert(UNFIT_HEADER, HeaderValue::from_static("1"));
        }
        response
    }

    /// Such a create goes on if its gateway dies. The node advertises the key meanwhile, so that a repeat through another
    /// gateway comes here too, and does not make a second sandbox elsewhere.
    async fn create_with_key(&self, key: Key, request: Request<Body>) -> Response {
        let (member, dispatcher) = (self.member.clone(), self.dispatcher.clone());
        run_to_completion(async move {
            member.advertised.lock().begin_request(key);
            let (_, response) = tokio::join!(member.publisher.sync(), call(&dispatcher.api, request));
            member.advertised.lock().end_request(key);
            response
        })
        .await
    }

    async fn cluster_call(&self, request: Request<Incoming>) -> Response {
        let mut response = call(&self.service, request.map(Body::new)).await;
        version::stamp(response.headers_mut());
        response
    }

    fn route(&self, request: Request<Incoming>) -> BoxFuture<'_, Response> {
        self.dispatcher.route(request, |request| self.control(request).boxed())
    }
}

impl Handler for Port {
    fn answer(&self, mut request: Request<Incoming>) -> BoxFuture<'_, Response> {
        if let Err(mismatch) = version::check_request(request.headers_mut()) {
            return std::future::ready(mismatch.refusal(request.uri().path())).boxed();
        }
        if request.headers().contains_key(CALL_HEADER) {
            return self.cluster_call(request).boxed();
        }
        let id = request.headers_mut().remove(SANDBOX_HEADER).and_then(|id| id.to_str().map(str::to_owned).ok());
        let Some(id) = id else { return self.route(request) };
        request.extensions_mut().insert(OnlySandbox(id.clone()));
        async move {
            let guard = self.member.in_flight.begin(id).await;
            // The body owns this closure, so the request is in flight until its response has been sent.
            let keep_guard = move |error| {
                let _ = &guard;
                error
            };
            self.route(request).await.map(|body| Body::new(body.map_err(keep_guard)))
        }
        .boxed()
    }
}
