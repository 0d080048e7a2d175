//! The stream of lifecycle events.

use std::collections::HashSet;
use std::future::ready;
use std::sync::Arc;

use aenv_cluster::wire;
use aenv_orchestrator::{EventKind, Team};
use aenv_proto::public::event::Kind;
use aenv_proto::public::{Event, WatchEventsRequest};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use tonic::Status;

use super::MessageStream;
use super::fields::exact_time;

/// `None` for a gap.
pub type Relayed = Option<Arc<wire::Event>>;

pub fn relayed(event: &aenv_orchestrator::Event) -> wire::Event {
    let kind = match event.kind {
        EventKind::Created => Kind::Created,
        EventKind::Paused => Kind::Paused,
        EventKind::Resumed => Kind::Resumed,
        EventKind::Snapshotted => Kind::Snapshotted,
        EventKind::Forked => Kind::Forked,
        EventKind::RolledBack => Kind::RolledBack,
        EventKind::Killed => Kind::Killed,
        EventKind::TimedOut => Kind::TimedOut,
        EventKind::Failed => Kind::Failed,
        EventKind::Moved => Kind::Moved,
        EventKind::Held => Kind::Held,
        EventKind::Released => Kind::Released,
        EventKind::OutOfMemory => Kind::OutOfMemory,
    };
    wire::Event {
        kind: kind.into(),
        time: event.time,
        team: event.sandbox.team.to_string(),
        sandbox: event.sandbox.id.to_string(),
        template: event.sandbox.template.clone(),
        metadata: event.sandbox.metadata.clone(),
        detail: event.detail.clone(),
    }
}

fn view(wire::Event { kind, time, sandbox, template, metadata, detail, .. }: wire::Event) -> Event {
    let (time, metadata) = (Some(exact_time(time)), metadata.into_iter().collect());
    Event { kind, time, sandbox_id: sandbox, template_id: template, metadata, detail }
}

pub fn of_node(receiver: Receiver<Arc<aenv_orchestrator::Event>>) -> MessageStream<wire::Event> {
    without_gaps(receiver).map_ok(|event| relayed(&event)).boxed()
}

pub fn of_cluster(receiver: Receiver<Relayed>) -> MessageStream<wire::Event> {
    let gap = || Status::data_loss("a node was out of reach, so events may be missing; watch again, and then list");
    let events = without_gaps(receiver).and_then(move |event| ready(event.map(Arc::unwrap_or_clone).ok_or_else(gap)));
    // A node that drops its copy of a moved sandbox changes nothing for the cluster's clients.
    events.try_filter(|event| ready(event.kind != i32::from(Kind::Moved))).boxed()
}

/// Ends only with an error.
fn without_gaps<T: Clone + Send + 'static>(receiver: Receiver<T>) -> MessageStream<T> {
    let events = stream::try_unfold(receiver, |mut receiver| async move {
        match receiver.recv().await {
            Ok(event) => Ok(Some((event, receiver))),
            Err(RecvError::Lagged(count)) => Err(Status::data_loss(format!(
                "{count} events were lost because they came faster than they were read; watch again, and then list"
            ))),
            Err(RecvError::Closed) => Err(Status::unavailable("the node is stopping")),
        }
    });
    events.boxed()
}

pub fn watch(all: MessageStream<wire::Event>, team: Team, filter: WatchEventsRequest) -> MessageStream<Event> {
    let (ids, pairs) = (HashSet::<String>::from_iter(filter.sandbox_ids), filter.metadata);
    let wanted = all.try_filter(move |event| {
        let has_pairs = pairs.iter().all(|(key, value)| event.metadata.get(key) == Some(value));
        let is_seen = team.is_operator() || team.as_str() == event.team;
        ready(is_seen && has_pairs && (ids.is_empty() || ids.contains(&event.sandbox)))
    });
    let first =
        Event { kind: Kind::Watching.into(), time: Some(exact_time(jiff::Timestamp::now())), ..Event::default() };
    stream::once(ready(Ok(first))).chain(wanted.map_ok(view)).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reader_that_falls_behind_gets_an_error_and_nothing_more() {
        let (sender, receiver) = tokio::sync::broadcast::channel(2);
        let mut messages = without_gaps(receiver);
        sender.send(0).unwrap();
        assert_eq!(messages.next().await.unwrap().unwrap(), 0);
        for number in 1..=3 {
            sender.send(number).unwrap();
        }
        assert_eq!(messages.next().await.unwrap().unwrap_err().code(), tonic::Code::DataLoss);
        assert!(messages.next().await.is_none());
    }
}
