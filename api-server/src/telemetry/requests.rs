//! Gives each call of the control API an id and a span, and counts it.

use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use tracing::field::Empty;
use tracing::{Instrument, Span};

use super::{Meters, labels, traces};

const ID_HEADER: &str = "x-request-id";
const LONGEST_ID: usize = 128;
const METHODS: [Method; 6] = [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];

/// One call of the control API that is under way, over REST or gRPC.
pub struct Observation {
    /// The call's work runs in this span.
    pub span: Span,
    request_id: HeaderValue,
    route: String,
    began: Instant,
}

impl Observation {
    /// Puts the call's id into `headers`, from which a gateway passes it on to the nodes.
    pub fn begin(route: String, headers: &mut HeaderMap) -> Self {
        let is_plain = |id: &&str| {
            (1..=LONGEST_ID).contains(&id.len())
                && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
        };
        let given = headers.get(ID_HEADER).and_then(|id| id.to_str().ok()).filter(is_plain);
        let request_id = given.map_or_else(|| hex::encode(rand::random::<[u8; 8]>()), str::to_owned);
        let (span, began) = (tracing::info_span!("request", request_id, route, status = Empty), Instant::now());
        traces::join(&span, headers);
        let request_id = HeaderValue::try_from(request_id).expect("it is plain");
        headers.insert(ID_HEADER, request_id.clone());
        Self { span, request_id, route, began }
    }

    /// Counts the call, and returns its id.
    pub fn finish(self, meters: &Meters, status: StatusCode) -> HeaderValue {
        let Self { span, request_id, route, began } = self;
        tracing::debug!(parent: span.record("status", status.as_u16()), "answered in {:.1?}", began.elapsed());
        meters.requests.get_or_create(&labels([("route", &route)])).observe(began.elapsed().as_secs_f64());
        meters.answers.get_or_create(&labels([("route", &route), ("status", status.as_str())])).inc();
        request_id
    }
}

/// A path may hold a token, so only its route is told.
pub async fn observe(State(meters): State<Meters>, mut request: Request, next: Next) -> Response {
    let route = match request.extensions().get::<MatchedPath>().filter(|_| METHODS.contains(request.method())) {
        Some(path) => format!("{} {}", request.method(), path.as_str()),
        None => "other".to_owned(),
    };
    let observation = Observation::begin(route, request.headers_mut());
    let mut response = next.run(request).instrument(observation.span.clone()).await;
    let request_id = observation.finish(&meters, response.status());
    response.headers_mut().insert(ID_HEADER, request_id);
    response
}
