//! From an image to a snapshot: convert its layers in a builder guest, boot the result once, and capture it.
//!
//! Both results are cached under a key that covers all that they depend on.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use aenv_proto::daemon::{Digests, Host};
use sha2::{Digest, Sha256};

use super::image::Image;
use crate::agent::Agent;
use crate::catalog::{Catalog, Table};
use crate::daemon::Daemon;
use crate::error::Result;
use crate::machine::Machine;
use crate::snapshot::{Shape, Snapshot};

/// Raise this when the builder's results change, and cached conversions are made again.
const CONVERSION: u32 = 1;
/// Enough for the default images on a CPU that is emulated twice over.
const GUEST_LIMIT: Duration = Duration::from_secs(3600);
const BUILDER_MEMORY_MIB: u32 = 512;

type Stack = Vec<String>;

pub struct Builder {
    daemon: Daemon,
    host: Host,
    catalog: Catalog,
    conversions: HashMap<String, Stack>,
    snapshots: HashMap<String, Snapshot>,
    used_keys: HashSet<String>,
}

fn key(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

impl Builder {
    /// Loads the caches, less the entries whose data has gone from the store.
    pub async fn open(daemon: Daemon, host: Host, catalog: Catalog) -> Result<Self> {
        let (conversions, snapshots) = (catalog.all(Table::Conversions).await?, catalog.all(Table::Snapshots).await?);
        let mut builder = Self { daemon, host, catalog, conversions, snapshots, used_keys: HashSet::new() };
        let missing = builder.retain().await?;
        builder.conversions.retain(|_, stack| !stack.iter().any(|layer| missing.contains(layer)));
        builder.snapshots.retain(|_, snapshot| !snapshot.digests().any(|digest| missing.contains(digest)));
        Ok(builder)
    }

    /// The snapshot of `image`, if it needs no guest to be started.
    pub fn cached(&mut self, image: &Image, shape: Shape) -> Option<Snapshot> {
        let chain = self.chain(image, shape);
        let key = self.snapshot_key(&chain, image, shape);
        self.snapshots.get(&key).cloned()
    }

    pub async fn build(&mut self, image: &Image, shape: Shape, progress: impl Fn(String)) -> Result<Snapshot> {
        let chain = self.chain(image, shape);
        let disk = &self.convert(image, &chain, shape, &progress).await?;
        let machine = &Machine::new(&self.daemon, &self.host);
        progress("booting".to_owned());
        let progress = &progress;
        let capture = |driver, mut agent: Agent| async move {
            progress("warming up".to_owned());
            agent.set_clock().await?;
            agent.prepare(&image.prepare).await?;
            // Closed first, or the snapshot would hold a connection to a host that is no longer there.
            drop(agent);
            progress("taking the snapshot".to_owned());
            tokio::time::sleep(Duration::from_millis(500)).await;
            machine.capture(driver, shape, disk).await
        };
        let snapshot = machine.boot(shape, disk, false, GUEST_LIMIT, capture).await?;

        // A snapshot that does not restore fails here, not in a create. And the first create finds its memory cached.
        progress("trying the snapshot".to_owned());
        let trial = Machine::new(&self.daemon, &self.host);
        trial.restore(&snapshot, |mut agent| async move { agent.set_clock().await }).await?;
        trial.destroy().await;

        let key = self.snapshot_key(&chain, image, shape);
        self.catalog.put(Table::Snapshots, &key, &snapshot).await?;
        self.snapshots.insert(key, snapshot.clone());
        Ok(snapshot)
    }

    /// Forgets and deletes all that none of the images seen needs.
    pub async fn collect_garbage(mut self) -> Result<()> {
        for table in [Table::Conversions, Table::Snapshots] {
            for (key, _) in self.catalog.all::<serde::de::IgnoredAny, Vec<_>>(table).await? {
                if !self.used_keys.contains(&key) {
                    self.catalog.delete(table, &key).await?;
                    self.conversions.remove(&key);
                    self.snapshots.remove(&key);
                }
            }
        }
        self.retain().await.map(drop)
    }

    async fn retain(&self) -> Result<Vec<String>> {
        let wanted = self.conversions.values().flatten().chain(self.snapshots.values().flat_map(Snapshot::digests));
        Ok(self.daemon.rpc().retain(Digests { hex: wanted.cloned().collect() }).await?.into_inner().hex)
    }

    /// A key for the empty file system, then one for each layer with all those below it.
    fn chain(&mut self, image: &Image, shape: Shape) -> Vec<String> {
        let mut chain = vec![key(&format!("ext4 {CONVERSION} {}", shape.disk_mib))];
        for layer in &image.layers {
            chain.push(key(&format!("{} {}", chain[chain.len() - 1], layer.sha256)));
        }
        self.used_keys.extend(chain.iter().cloned());
        chain
    }

    fn snapshot_key(&mut self, chain: &[String], image: &Image, shape: Shape) -> String {
        let key = key(&serde_json::json!([self.host.fingerprint, chain, shape, image.prepare]).to_string());
        self.used_keys.insert(key.clone());
        key
    }

    async fn convert(
        &mut self,
        image: &Image,
        chain: &[String],
        shape: Shape,
        progress: &impl Fn(String),
    ) -> Result<Stack> {
        let cached = chain.iter().rev().find_map(|key| self.conversions.get(key)).cloned().unwrap_or_default();
        if cached.len() == chain.len() {
            return Ok(cached);
        }
        let machine = &Machine::new(&self.daemon, &self.host);
        let (catalog, conversions, mut stack) = (&self.catalog, &mut self.conversions, cached.clone());
        progress("starting a builder".to_owned());
        let convert = |_, mut agent: Agent| async move {
            for (step, key) in chain.iter().enumerate().skip(stack.len()) {
                if step == 0 {
                    agent.format().await?;
                } else {
                    progress(format!("converting layer {step} of {}", image.layers.len()));
                    agent.apply_layer(image.layers[step - 1].tar().await?).await?;
                }
                stack.push(machine.seal_disk().await?);
                catalog.put(Table::Conversions, key, &stack).await?;
                conversions.insert(key.clone(), stack.clone());
            }
            Ok(stack)
        };
        let shape = Shape { cpu_count: 1, memory_mib: BUILDER_MEMORY_MIB, ..shape };
        machine.boot(shape, &cached, true, GUEST_LIMIT, convert).await
    }
}
