//! Keeping the picture true: following each node, and asking the others about those that cannot be reached.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use aenv_cluster::directory::{Reach, Slot};
use aenv_cluster::members::Members;
use aenv_cluster::wire::{Census, Cleared, Entry, Peer, Reply, Update};
use aenv_cluster::{Channel, Key, Secret, lines};
use axum::body::Body;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::cluster::{Cluster, Picture, Way};
use crate::api::Answer;

const ROUND: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(250);
/// A node speaks every second.
const QUIET_AFTER: Duration = Duration::from_secs(3);
const SILENT_AFTER: Duration = Duration::from_secs(15);
const CHECK_LIMIT: Duration = Duration::from_millis(500);
const CENSUS_INTERVAL: Duration = Duration::from_secs(2);
const CENSUS_LIMIT: Duration = Duration::from_secs(5);

/// Runs for ever.
pub async fn keep_up(cluster: Arc<Cluster>, secret: Secret, members: Members, domain: String) {
    let (mut tasks, peers, mut counted) = (HashMap::new(), watch::Sender::new(Vec::new()), None::<Instant>);
    loop {
        let addresses = members.borrow().clone();
        // One that Kubernetes has dropped may still run, and is followed until it stops.
        let followed: HashSet<String> =
            cluster.read().channels.values().map(|channel| channel.address.clone()).collect();
        tasks.retain(|address, _| {
            followed.contains(address) || addresses.as_ref().is_some_and(|all| all.contains(address))
        });
        for address in addresses.iter().flatten() {
            tasks.entry(address.clone()).or_insert_with(|| {
                let link = Link {
                    cluster: cluster.clone(),
                    channel: Channel::new(address.clone(), &secret).into(),
                    slot: None,
                };
                AbortOnDropHandle::new(tokio::spawn(link.keep(peers.subscribe(), domain.clone())))
            });
        }
        tokio::time::sleep(ROUND).await;

        let mut now = {
            let picture = cluster.read();
            let peer = |(slot, channel): (&Slot, &Arc<Channel>)| Peer {
                id: picture.directory.node(*slot).status.id.clone(),
                address: channel.address.clone(),
            };
            Vec::from_iter(picture.channels.iter().map(peer))
        };
        now.sort_by(|a, b| a.id.cmp(&b.id));
        let has_all = addresses.is_some_and(|all| !all.is_empty() && all.len() == now.len());
        peers.send_if_modified(|known| std::mem::replace(known, now) != *known);
        let is_due = counted.is_none_or(|when| when.elapsed() > CENSUS_INTERVAL);
        let is_counted = is_due && matches!(timeout(CENSUS_LIMIT, take_census(&cluster)).await, Ok(Ok(())));
        counted = is_counted.then(Instant::now).or(counted);
        // While the store is down there is no census.
        cluster.is_complete.fetch_or(is_counted || has_all, Ordering::Relaxed);
    }
}

async fn take_census(cluster: &Cluster) -> Answer<()> {
    let witness = cluster.read().nearest(Key(rand::random()))?;
    let alive: HashSet<String> = witness.ask::<Census>("census", &()).await?.into_iter().collect();
    // A node of release 0.1 does not know this call.
    if let Ok(dead) = witness.ask("dead-nodes", &()).await {
        cluster.picture.write().dead = dead;
    }
    let unheard = {
        let directory = &mut cluster.picture.write().directory;
        let dead = directory.nodes().filter(|(_, node)| !node.is_reachable() && !alive.contains(&node.status.id));
        for (slot, id) in Vec::from_iter(dead.map(|(slot, node)| (slot, node.status.id.clone()))) {
            tracing::warn!("node {id} counts as dead");
            directory.forget(slot);
        }
        let heard: HashSet<&String> =
            directory.nodes().filter(|(_, node)| node.is_reachable()).map(|(_, node)| &node.status.id).collect();
        Vec::from_iter(alive.iter().filter(|id| !heard.contains(id)))
    };
    for id in unheard {
        // All gateways ask the same node, so that only one takes up the pauses.
        let heir = cluster.read().nearest(Key::of(&[id]))?;
        let relieved: HashSet<String> = heir.ask("relieve", id).await.unwrap_or_default();
        let (entries, added): (Vec<Entry>, Vec<Key>) = witness.ask("roll", id).await?;
        let directory = &mut cluster.picture.write().directory;
        let slot = match directory.slot_of(id).map(|slot| (slot, directory.node(slot).reach)) {
            Some((slot, Reach::Unreachable)) => slot,
            None | Some((_, Reach::Gone)) => directory.replace(id, Reach::Unreachable, []),
            Some(_) => continue,
        };
        directory.apply(slot, Update::Holds { added, removed: Vec::new() });
        // What this gateway has seen itself may be newer.
        let known: HashSet<String> = directory.node(slot).sandboxes().map(|entry| entry.id.clone()).collect();
        let unknown = entries.into_iter().filter(|entry| !known.contains(&entry.id));
        unknown.for_each(|entry| directory.apply(slot, Update::Sandbox(entry)));
        relieved.into_iter().for_each(|id| directory.apply(slot, Update::Gone(id)));
    }
    Ok(())
}

/// A sandbox that runs or has ended on one node may still be a pause to others. This has them look in the store.
fn check_copies(picture: &Picture, own: Slot, update: &Update) -> Vec<JoinHandle<()>> {
    let (Update::Gone(id) | Update::Sandbox(Entry { id, is_paused: false, .. })) = update else { return Vec::new() };
    let paused = picture.directory.copies(id).filter(|(slot, entry)| *slot != own && entry.is_paused);
    let check = |way: Way| {
        let id = id.clone();
        tokio::spawn(async move { _ = way.tell("check-pause", &id).await })
    };
    paused.flat_map(|(slot, _)| picture.way(slot)).map(check).collect()
}

/// Tells a node that is about to move a sandbox when all that this gateway has routed there has arrived.
async fn clear(cluster: Arc<Cluster>, way: Way, sandbox: String) {
    // Once the picture can be read it has the move, and no further request is routed there.
    drop(cluster.read());
    cluster.routed.over(&sandbox).await;
    way.tell("cleared", &Cleared { sandbox, gateway: cluster.id }).await;
}

struct Link {
    cluster: Arc<Cluster>,
    channel: Arc<Channel>,
    slot: Option<Slot>,
}

impl Link {
    async fn keep(mut self, peers: watch::Receiver<Vec<Peer>>, domain: String) {
        let mut told = String::new();
        loop {
            let Err(cause) = self.follow(peers.clone(), &domain).await;
            if self.slot.is_some() || cause.to_string() != told {
                told = cause.to_string();
                tracing::warn!("cannot follow the node at {}: {told}", self.channel.address);
            }
            self.lose();
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn follow(
        &mut self,
        mut peers: watch::Receiver<Vec<Peer>>,
        domain: &str,
    ) -> Result<std::convert::Infallible, Box<dyn std::error::Error + Send + Sync>> {
        let (replies, mut outbox) = mpsc::unbounded_channel::<Reply>();
        let body =
            lines::body(stream::poll_fn(move |context| outbox.poll_recv(context)).map(|reply| lines::encode(&reply)));
        let answer = timeout(SILENT_AFTER, self.channel.call("follow", body)).await??;
        let (mut updates, mut first) = (lines::decode::<Update>(Body::new(answer.into_body())), Vec::new());
        while !matches!(first.last(), Some(Update::Complete)) {
            first.push(timeout(SILENT_AFTER, updates.next()).await?.ok_or("it has hung up")??);
        }
        let Update::Status(status) = first[0].clone() else { return Err("it did not say who it is".into()) };
        if status.domain != domain {
            return Err(
                format!("its domain is {}, and this gateway's {domain}; give all the same", status.domain).into()
            );
        }
        let slot = {
            let mut picture = self.cluster.picture.write();
            let known = picture.directory.slot_of(&status.id).and_then(|slot| picture.channels.get(&slot));
            if let Some(other) = known {
                return Err(format!(
                    "it has the id of the node at {}; give each a state folder of its own",
                    other.address
                )
                .into());
            }
            let slot = picture.directory.replace(&status.id, Reach::Followed, first);
            picture.channels.insert(slot, self.channel.clone());
            *self.slot.insert(slot)
        };
        tracing::info!("following node {} at {}", status.name, self.channel.address);
        peers.mark_changed();
        let (mut heard, mut checks) = (Instant::now(), Vec::new());
        loop {
            let update = tokio::select! {
                update = timeout(QUIET_AFTER, updates.next()) => update,
                Ok(()) = peers.changed() => {
                    replies.send(Reply::Peers(peers.borrow_and_update().clone()))?;
                    continue;
                }
            };
            let Ok(update) = update else {
                self.cluster.picture.write().directory.set_reach(slot, Reach::Quiet);
                if heard.elapsed() > SILENT_AFTER {
                    return Err("it has gone silent".into());
                }
                continue;
            };
            heard = Instant::now();
            match update.ok_or("it has hung up")?? {
                Update::Mark(mark) => {
                    let _ = timeout(CHECK_LIMIT, join_all(checks.drain(..))).await;
                    replies.send(Reply::Seen(mark))?;
                }
                Update::Event(event) => _ = self.cluster.events.send(Some(event.into())),
                Update::Renamed => *self.cluster.renamed.lock() = Instant::now().into(),
                Update::Move(wanted) => {
                    let (cluster, replies) = (self.cluster.clone(), replies.clone());
                    tokio::spawn(async move {
                        let failure = cluster.take_off(slot, &wanted).await.err().map(|error| error.message);
                        replies.send(Reply::Moved { id: wanted.id, failure })
                    });
                }
                update => {
                    let mut picture = self.cluster.picture.write();
                    checks.retain(|check: &JoinHandle<()>| !check.is_finished());
                    checks.extend(check_copies(&picture, slot, &update));
                    if let Update::Gone(id) | Update::Sandbox(Entry { id, .. }) = &update
                        && picture.directory.copies(id).any(|(other, entry)| other != slot || entry.is_moving)
                    {
                        let _ = self.cluster.handovers.send(id.clone());
                    }
                    if let Update::Sandbox(Entry { id, is_moving: true, .. }) = &update
                        && let Ok(way) = picture.way(slot)
                    {
                        tokio::spawn(clear(self.cluster.clone(), way, id.clone()));
                    }
                    picture.directory.set_reach(slot, Reach::Followed);
                    picture.directory.apply(slot, update);
                }
            }
        }
    }

    fn lose(&mut self) {
        let Some(slot) = self.slot.take() else { return };
        let mut picture = self.cluster.picture.write();
        picture.channels.remove(&slot);
        picture.directory.set_reach(slot, Reach::Unreachable);
        let moving = picture.directory.node(slot).sandboxes().filter(|entry| entry.is_moving);
        for entry in Vec::from_iter(moving.cloned()) {
            picture.directory.apply(slot, Update::Sandbox(Entry { is_moving: false, ..entry }));
        }
        // Nothing happens on one that has been drained.
        if !picture.directory.node(slot).status.is_draining {
            let _ = self.cluster.events.send(None);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.lose();
    }
}
