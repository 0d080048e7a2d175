//! From an image to a snapshot: convert its layers in a builder guest, boot the result once, and capture it.
//!
//! Both results are cached under a key that covers all that they depend on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::guest::Prepare;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::image::Image;
use crate::agent::Agent;
use crate::catalog::{Catalog, Table};
use crate::error::Result;
use crate::machine::{Machine, Site, Start, random_id};
use crate::manifest::Shape;
use crate::storage::{Durability, Found, Kept};

/// Raise this when the builder's results change, and cached conversions are made again.
const CONVERSION: u32 = 1;
/// Enough for the default images on a CPU that is emulated twice over.
const GUEST_LIMIT: Duration = Duration::from_secs(3600);
const BUILDER_MEMORY_MIB: u32 = 512;

pub struct Builder {
    site: Site,
    catalog: Catalog,
    builds: HashMap<String, Arc<Kept>>,
    used_keys: HashSet<String>,
}

fn key(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

impl Builder {
    /// Loads the cache, less the entries whose data has gone from the store.
    pub async fn open(site: Site, catalog: Catalog, found: &Found) -> Result<Self> {
        let rows: Vec<(String, String)> = catalog.all(Table::Builds).await?;
        let sound = |manifest| found.get(&manifest).filter(|kept| kept.durability() != Durability::Lost).cloned();
        let builds: HashMap<_, _> =
            rows.into_iter().filter_map(|(key, manifest)| Some((key, sound(manifest)?))).collect();
        builds.values().for_each(|kept| kept.mark_as_template());
        Ok(Self { site, catalog, builds, used_keys: HashSet::new() })
    }

    /// The snapshot of `image`, if it needs no guest to be started.
    pub fn cached(&mut self, image: &Image, shape: Shape) -> Option<Arc<Kept>> {
        let chain = self.chain(image, shape);
        let key = self.snapshot_key(&chain, image, shape);
        self.builds.get(&key).cloned()
    }

    pub async fn build(&mut self, image: &Image, shape: Shape, progress: impl Fn(String)) -> Result<Arc<Kept>> {
        let chain = self.chain(image, shape);
        let disk = self.convert(image, &chain, shape, &progress).await?;
        let machine = self.machine();
        progress("booting".to_owned());
        let capture = async |mut agent: Agent| {
            progress("warming up".to_owned());
            agent.set_clock().await?;
            agent.prepare(&image.prepare).await?;
            // Closed first, or the snapshot would hold a connection to a host that is no longer there.
            drop(agent);
            progress("taking the snapshot".to_owned());
            tokio::time::sleep(Duration::from_millis(500)).await;
            Ok(machine.capture(shape, &image.prepare, true, &mut false).await?.kept)
        };
        let snapshot = machine.boot(shape, &disk, false, GUEST_LIMIT, capture).await?;
        machine.destroy().await;
        snapshot.mark_as_template();
        self.site.storage.store(&snapshot).await?;

        // A snapshot that does not restore fails here, not in a create. And the first create finds its memory cached.
        progress("trying the snapshot".to_owned());
        let trial = self.machine();
        trial.start(&snapshot, Start::SHARED, async |mut agent: Agent, _| agent.set_clock().await).await?;
        trial.destroy().await;

        let key = self.snapshot_key(&chain, image, shape);
        self.remember(key, snapshot.clone()).await?;
        Ok(snapshot)
    }

    /// Lets go of all that none of the images seen needs.
    pub async fn collect_garbage(&mut self) -> Result<()> {
        for (key, _) in self.catalog.all::<String, Vec<_>>(Table::Builds).await? {
            if !self.used_keys.contains(&key) {
                self.catalog.delete(Table::Builds, &key).await?;
                self.builds.remove(&key);
            }
        }
        Ok(())
    }

    fn machine(&self) -> Machine {
        Machine::new(&self.site, random_id(), CancellationToken::new())
    }

    async fn remember(&mut self, key: String, kept: Arc<Kept>) -> Result<()> {
        kept.mark_as_template();
        self.site.storage.record(&kept).await?;
        self.catalog.put(Table::Builds, &key, &kept.key).await?;
        self.site.storage.store(&kept).await?;
        self.builds.insert(key, kept);
        Ok(())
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
        let host = &self.site.host;
        let key = key(
            &serde_json::json!([host.fingerprint, host.guest_fingerprint, chain, shape, image.prepare]).to_string()
        );
        self.used_keys.insert(key.clone());
        key
    }

    async fn convert(
        &mut self,
        image: &Image,
        chain: &[String],
        shape: Shape,
        progress: &impl Fn(String),
    ) -> Result<Vec<String>> {
        let cached = chain.iter().enumerate().rev().find_map(|(step, key)| Some((step + 1, self.builds.get(key)?)));
        let (done, below) = cached.map(|(done, kept)| (done, kept.manifest().disk_layers.clone())).unwrap_or_default();
        if done == chain.len() {
            return Ok(below);
        }
        let (machine, shape) = (self.machine(), Shape { cpu_count: 1, memory_mib: BUILDER_MEMORY_MIB, ..shape });
        progress("starting a builder".to_owned());
        let convert = async |mut agent: Agent| {
            let mut stack = Vec::new();
            for (step, key) in chain.iter().enumerate().skip(done) {
                if step == 0 {
                    agent.format().await?;
                } else {
                    progress(format!("converting layer {step} of {}", image.layers.len()));
                    agent.apply_layer(image.layers[step - 1].tar().await?).await?;
                }
                let converted = machine.capture_disk(shape, &Prepare::default()).await?.kept;
                stack = converted.manifest().disk_layers.clone();
                self.remember(key.clone(), converted).await?;
            }
            Ok(stack)
        };
        let stack = machine.boot(shape, &below, true, GUEST_LIMIT, convert).await?;
        machine.destroy().await;
        Ok(stack)
    }
}
