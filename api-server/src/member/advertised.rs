//! The keys that a node advertises. Each stands for something, other than a sandbox, that gateways should route calls to.

use std::collections::HashSet;

use aenv_cluster::Key;
use aenv_orchestrator::{Durability, Node, StoreStatus, Team};
use aenv_proto::daemon::CHUNK_BYTES;
use hashlink::LruCache;

const MAX_ORIGINS: usize = 1024;
/// How many recent snapshots and failures are advertised. An older snapshot is advertised only until it is in the store.
const MAX_RECENT: usize = 1024;

pub struct Advertised {
    /// What sandboxes have started from, each with the value of `fetched_bytes` at its last start.
    origins: LruCache<Key, u64>,
    snapshots: Vec<String>,
    failures: LruCache<Key, ()>,
    /// The idempotency keys of the creates that are under way. A key is here once for each request with it.
    requests: Vec<Key>,
    /// The bytes that the cache has fetched for reads.
    fetched_bytes: u64,
    pub has_changed: bool,
}

impl Advertised {
    pub fn of(node: &Node) -> Self {
        let (mut checkpoints, mut failed) =
            (node.snapshots.checkpoints(&Team::Operator), node.sandboxes.failed(&Team::Operator));
        checkpoints.sort_by_key(|info| info.checkpoint.created_at);
        failed.sort_by_key(|failure| failure.failed_at);
        let snapshots = checkpoints.into_iter().map(|info| info.checkpoint.id.to_string()).collect();
        let (origins, failures) = (LruCache::new(MAX_ORIGINS), LruCache::new(MAX_RECENT));
        let mut advertised =
            Self { origins, snapshots, failures, requests: Vec::new(), fetched_bytes: 0, has_changed: true };
        failed.iter().for_each(|failure| advertised.add_failure(&failure.id));
        advertised
    }

    pub fn add_origin(&mut self, origin: Key) {
        self.has_changed |= self.origins.insert(origin, self.fetched_bytes).is_none();
    }

    pub fn begin_request(&mut self, key: Key) {
        self.requests.push(key);
        self.has_changed = true;
    }

    pub fn end_request(&mut self, key: Key) {
        self.requests.iter().position(|own| *own == key).map(|index| self.requests.swap_remove(index));
        self.has_changed = true;
    }

    pub fn add_snapshot(&mut self, snapshot: &str) {
        self.snapshots.push(snapshot.to_owned());
        self.has_changed = true;
    }

    pub fn add_failure(&mut self, sandbox: &str) {
        self.failures.insert(Key::failure(sandbox), ());
        self.has_changed = true;
    }

    /// An origin counts as cached until as much has been fetched as the cache holds.
    pub fn expire_origins(&mut self, cache: &StoreStatus) {
        self.fetched_bytes = cache.cache_misses * CHUNK_BYTES;
        while self
            .origins
            .iter()
            .next()
            .is_some_and(|(_, then)| self.fetched_bytes.saturating_sub(*then) > cache.cache_limit_bytes)
        {
            self.origins.remove_lru();
        }
    }

    pub fn keys(&mut self, node: &Node) -> HashSet<Key> {
        let mut left = self.snapshots.len();
        self.snapshots.retain(|id| {
            left -= 1;
            node.snapshots
                .get_local(&Team::Operator, id)
                .is_ok_and(|info| left < MAX_RECENT || info.durability != Some(Durability::Store))
        });
        self.has_changed = false;
        let mut keys = HashSet::from_iter(self.origins.iter().map(|(key, _)| *key));
        keys.extend(self.failures.iter().map(|(key, ())| *key));
        keys.extend(&self.requests);
        keys.extend(self.snapshots.iter().map(|id| Key::snapshot(id)));
        keys.extend(node.templates.recent_builds().iter().map(|(team, id)| Key::builds(team.as_str(), id)));
        keys.extend(node.secrets.owners().iter().map(|team| Key::home(team.as_str())));
        keys.extend(
            node.volumes.server.all().iter().flat_map(|volume| [Key::home(&volume.owner), Key::volume(&volume.id)]),
        );
        keys
    }
}
