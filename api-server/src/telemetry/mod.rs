//! Metrics and traces. Both come from the spans of requests, of operations and of their stages.

mod readings;
mod requests;
mod timing;
mod traces;

use std::sync::Arc;

use aenv_orchestrator::{EventKind, Node};
use aenv_service::tasks::spawn_essential;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tokio::sync::broadcast::error::RecvError;

pub use self::requests::{Observation, observe};
pub use self::traces::Traces;

const BUCKETS: [f64; 17] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 180.0, 600.0];
/// The events and their labels. Each is shown from the start, so that a rate sees its first event.
const EVENTS: [(EventKind, &str); 13] = [
    (EventKind::Created, "created"),
    (EventKind::Paused, "paused"),
    (EventKind::Resumed, "resumed"),
    (EventKind::Snapshotted, "snapshotted"),
    (EventKind::Forked, "forked"),
    (EventKind::RolledBack, "rolled_back"),
    (EventKind::Killed, "killed"),
    (EventKind::TimedOut, "timed_out"),
    (EventKind::Failed, "failed"),
    (EventKind::Moved, "moved"),
    (EventKind::Held, "held"),
    (EventKind::Released, "released"),
    (EventKind::OutOfMemory, "out_of_memory"),
];

/// No value is a client's own text, so their number is bounded. The encoder would not escape it either.
type Labels = Vec<(&'static str, String)>;
type Times = Family<Labels, Histogram>;

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_owned())).into()
}

/// What is counted as it happens. The rest is read from the node at each scrape.
#[derive(Clone)]
pub struct Meters {
    operations: Times,
    stages: Times,
    requests: Times,
    answers: Family<Labels, Counter>,
    events: Family<Labels, Counter>,
}

impl Meters {
    pub fn new() -> Self {
        let [operations, stages, requests] = [(); 3].map(|()| Times::new_with_constructor(|| Histogram::new(BUCKETS)));
        Self { operations, stages, requests, answers: Family::default(), events: Family::default() }
    }

    pub fn follow(&self, node: &Node) {
        let counters = EVENTS.map(|(kind, name)| (kind, self.events.get_or_create(&labels([("event", name)])).clone()));
        let mut events = node.sandboxes.events();
        spawn_essential("count sandbox events", async move {
            loop {
                match events.recv().await {
                    Ok(event) => {
                        _ = counters.iter().find(|(kind, _)| *kind == event.kind).map(|(_, count)| count.inc())
                    }
                    Err(RecvError::Lagged(count)) => tracing::warn!("the metrics have missed {count} events"),
                    Err(RecvError::Closed) => break,
                }
            }
        });
    }

    pub async fn scrape(&self, node: &Arc<Node>) -> String {
        let (Self { operations, stages, events, .. }, mut all) = (self.clone(), Registry::with_prefix("aenv"));
        all.register("operation_seconds", "Operations on sandboxes, failed ones too", operations);
        all.register("stage_seconds", "The stages of those", stages);
        all.register("sandbox_events", "What has happened to sandboxes", events);
        readings::add(&mut all, node).await;
        self.with_requests(all)
    }

    pub fn with_requests(&self, mut all: Registry) -> String {
        all.register("request_seconds", "Calls of the control API, until their answers begin", self.requests.clone());
        all.register("requests", "Calls of the control API", self.answers.clone());
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &all).expect("writing to a string succeeds");
        text
    }
}
