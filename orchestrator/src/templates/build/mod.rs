//! From an image and some steps to a snapshot that sandboxes start from.
//!
//! Each result on the way is cached in the shared records, under a key that covers all that it depends on: a chain of converted
//! layers, the disk after a step, a guest on standby, a snapshot. So each is made once, by whichever node needs it first.

mod accounts;
mod action;
mod build_log;
mod convert;
mod expand;
mod making;
mod mounts;
mod queue;
mod snapshot;
mod startup;
mod steps;
mod suppliers;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use sha2::{Digest, Sha256};

pub use self::action::{Action, CopyStep, Origin, RunStep, shortened};
pub use self::build_log::{BuildLog, Level, LogEntry, Phase, Progress};
pub use self::convert::{INTERPRETER_LABEL, Mounted, settings_of};
pub use self::expand::literal;
pub use self::mounts::{Mount, MountKind};
pub use self::queue::Queue;
pub use self::snapshot::Plan;
pub use self::startup::{OfCreate, Startup};
pub use self::steps::{BuildStep, Heading, Stage};
pub use self::suppliers::Source;
pub use self::worker::BuildWorker;
use crate::concurrency::KeyedLocks;
use crate::model::{Error, Result, TemplateError, VmSize};
use crate::storage::{Durability, ManifestRef, PutOptions, SharedRecord, SharedRecords};
use crate::vm::VmContext;

pub const CACHE: &str = "cache";
/// A sandbox adds up to 64 layers of its own, and the sum must stay below the 255 that a stack can have.
const MAX_LAYERS: usize = 170;
/// Most entries only change by being deleted, and their data is pinned here until this node has noticed that.
const CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// The collector goes by when an entry was written, so one that is in use is written again.
const TOUCH_INTERVAL: SignedDuration = SignedDuration::from_hours(24);

/// Layers that hold a file system, as the disk of a manifest.
#[derive(Clone)]
pub struct Disk {
    pub manifest_ref: ManifestRef,
    /// About how much of it is used.
    pub data_bytes: u64,
}

impl Disk {
    pub fn layers(&self) -> Vec<String> {
        self.manifest_ref.manifest().disk_layers.clone()
    }

    /// It can grow, but not shrink.
    pub fn size_mib(&self) -> u32 {
        self.manifest_ref.manifest().size.disk_mib
    }

    /// The size that was asked for, or else its own if that is more than `default`.
    pub fn size_for(&self, wanted: Option<u32>, default: u32) -> Result<u32> {
        match wanted {
            Some(wanted) if wanted < self.size_mib() => Err(TemplateError::DiskTooSmall(self.size_mib()).into()),
            _ => Ok(wanted.unwrap_or(default.max(self.size_mib()))),
        }
    }
}

pub struct Builder {
    pub context: VmContext,
    /// The node's default.
    pub size: VmSize,
    /// The folder for downloads, which are unnamed files in it.
    pub scratch: PathBuf,
    pub builds: Queue,
    /// The queue for the snapshots that creates are waiting for.
    pub creates: Queue,
    pub records: Arc<SharedRecords>,
    /// Held while the entry with that key is looked for and made.
    making: KeyedLocks,
}

fn key(kind: &str, inputs: impl Serialize) -> String {
    let text = serde_json::to_vec(&inputs).expect("inputs are plain data with string keys");
    format!("{CACHE}/{kind}/{}", hex::encode(Sha256::digest(text)))
}

impl Builder {
    pub fn new(context: VmContext, records: Arc<SharedRecords>, size: VmSize, scratch: PathBuf) -> Self {
        let (builds, creates) = (Queue::for_this_host(), Queue::for_this_host());
        Self { context, size, scratch, builds, creates, records, making: KeyedLocks::default() }
    }

    /// What the store cannot say now counts as missing.
    async fn cached(&self, key: &str) -> Result<Option<Disk>> {
        self.cached_within(key, CHECK_INTERVAL).await
    }

    /// Reads a cache entry that is at most `max_age` old, because a forced build on another node may have replaced it.
    async fn cached_within(&self, key: &str, max_age: Duration) -> Result<Option<Disk>> {
        let is_old = |written| Timestamp::now().duration_since(written) > TOUCH_INTERVAL;
        // Writing an old copy again must not undo such a replacement.
        let will_touch = self.records.local::<u64>(key)?.is_some_and(|item| is_old(item.written));
        let item = match self.records.get(key, if will_touch { Duration::ZERO } else { max_age }).await {
            Err(Error::Store(error)) if error.is_transient() => None,
            item => item?,
        };
        let Some(SharedRecord { value: data_bytes, manifest_ref: Some(manifest_ref), written }) = item else {
            return Ok(None);
        };
        if manifest_ref.durability() == Durability::Lost {
            return Ok(None);
        }
        if is_old(written) {
            self.records
                .put(key, &data_bytes, PutOptions { manifest_ref: Some(manifest_ref.clone()), ..PutOptions::default() })
                .await?;
        }
        Ok(Some(Disk { manifest_ref, data_bytes }))
    }

    async fn remember(&self, key: &str, manifest_ref: ManifestRef, data_bytes: u64) -> Result<Disk> {
        self.context.storage.mark_as_template(&manifest_ref);
        self.records
            .put(key, &data_bytes, PutOptions { manifest_ref: Some(manifest_ref.clone()), ..PutOptions::default() })
            .await?;
        Ok(Disk { manifest_ref, data_bytes })
    }
}

fn require_depth(layers: usize) -> Result<()> {
    if layers > MAX_LAYERS {
        return Err(Error::Invalid {
            what: "a template",
            rule: "of at most 170 layers and steps; join some RUN steps",
        });
    }
    Ok(())
}
