//! A node's side of a cluster: the port on which gateways and other nodes reach it.

mod calls;
mod drain;
mod feed;
mod holdings;
mod inventory;
mod tickets;
mod visits;

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::wire::{
    INTERNAL_HEADER, ORIGIN_HEADER, POSITIONS_HEADER, RENAMED_HEADER, SANDBOX_HEADER, UNFIT_HEADER,
};
use aenv_cluster::{Key, Peers, Secret};
use aenv_orchestrator::Node;
use axum::Router;
use axum::body::Body;
use axum::http::{HeaderValue, Method, Request, StatusCode};
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;

use self::feed::Feed;
pub use self::feed::entry;
use self::holdings::Recent;
use self::tickets::Queues;
pub use self::visits::{Visit, Visits};
use crate::api::Only;
use crate::api::paging::Times;
use crate::arguments::Arguments;
use crate::error::Unfit;
use crate::front::Front;
use crate::listener::{Handler, call};

pub struct Member {
    node: Arc<Node>,
    name: String,
    domain: String,
    peers: Arc<Peers>,
    feed: Feed,
    queues: Queues,
    recent: Mutex<Recent>,
    visits: Visits,
    /// It has a clone for each start that is under way.
    starts: Arc<()>,
}

struct Port {
    member: Arc<Member>,
    front: Arc<Front>,
    calls: Router,
}

impl Member {
    pub fn new(node: &Arc<Node>, secret: &Secret, domain: &str, arguments: &Arguments) -> Arc<Self> {
        let peers = Arc::new(Peers::new(node.id(), secret.clone()));
        node.store().share(peers.clone(), (arguments.peer_cache_mb as usize) << 20);
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let (name, (feed, orders)) = (arguments.node_name.clone().unwrap_or_else(host), Feed::new());
        node.set_name(&name);
        let ((queues, visits, starts), recent) = (Default::default(), Recent::of(node).into());
        let member = Arc::new(Self {
            node: node.clone(),
            name,
            domain: domain.to_owned(),
            peers,
            feed,
            queues,
            recent,
            visits,
            starts,
        });
        tokio::spawn(feed::publish(member.clone(), orders));
        tokio::spawn(member.clone().keep_resuming());
        member
    }

    pub fn port(self: Arc<Self>, front: Arc<Front>) -> Arc<dyn Handler> {
        Arc::new(Port { calls: calls::router(self.clone()), member: self, front })
    }
}

fn number(request: &Request<Body>, header: &str) -> Option<u64> {
    request.headers().get(header)?.to_str().ok()?.parse().ok()
}

impl Port {
    /// A call that a gateway has passed on. By its answer, all gateways know what it has changed.
    async fn control(&self, request: Request<Body>) -> Response {
        let renamed =
            number(&request, RENAMED_HEADER).and_then(|ago| Instant::now().checked_sub(Duration::from_millis(ago)));
        renamed.inspect(|time| self.member.node.doubt_names(*time));
        let (origin, path) = (number(&request, ORIGIN_HEADER).map(Key), request.uri().path());
        let is_reading = request.method() == Method::GET;
        let (reads_a_sandbox, changes_holdings) =
            (is_reading && path.starts_with("/sandboxes/"), !is_reading && !path.contains("/sandboxes"));
        let start = origin.map(|_| self.member.starts.clone());
        let mut response = call(&self.front.api, request).await;
        drop(start);
        if let Some(origin) = origin.filter(|_| response.status().is_success()) {
            self.member.recent.lock().has_started(origin);
        }
        // A sandbox that is missing may be another node's now.
        if !reads_a_sandbox || response.status() == StatusCode::NOT_FOUND {
            self.member.feed.settle(changes_holdings).await;
        }
        if let Some(Times(times)) = response.extensions_mut().remove() {
            let text = Vec::from_iter(times.iter().map(i128::to_string)).join(" ");
            response.headers_mut().insert(POSITIONS_HEADER, HeaderValue::try_from(text).expect("it has only numbers"));
        }
        if let Some(Unfit) = response.extensions_mut().remove() {
            response.headers_mut().insert(UNFIT_HEADER, HeaderValue::from_static("1"));
        }
        response
    }

    fn route(&self, request: Request<Incoming>) -> BoxFuture<'_, Response> {
        if request.headers().contains_key(INTERNAL_HEADER) {
            return call(&self.calls, request.map(Body::new)).boxed();
        }
        self.front.route(request, |request| self.control(request).boxed())
    }
}

impl Handler for Port {
    fn answer(&self, mut request: Request<Incoming>) -> BoxFuture<'_, Response> {
        let id = request.headers_mut().remove(SANDBOX_HEADER).and_then(|id| id.to_str().map(str::to_owned).ok());
        let Some(id) = id else { return self.route(request) };
        request.extensions_mut().insert(Only(id.clone()));
        async move {
            let visit = self.member.visits.begin(id).await;
            // The body owns this closure, and so the visit.
            let hold = move |error| {
                let _ = &visit;
                error
            };
            self.route(request).await.map(|body| Body::new(body.map_err(hold)))
        }
        .boxed()
    }
}
