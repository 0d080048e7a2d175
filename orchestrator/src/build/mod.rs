//! From an image and some steps to a snapshot that sandboxes start from.
//!
//! Each result on the way is cached on the shelf, under a key that covers all that it depends on: a chain of converted
//! layers, the disk after a step, a guest on standby, a snapshot. So each is made once, by whichever node needs it first.

mod accounts;
mod convert;
mod expand;
mod guest;
mod journal;
mod making;
mod queue;
mod snapshot;
mod steps;
mod suppliers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use sha2::{Digest, Sha256};

pub use self::convert::{INTERPRETER_LABEL, Mounted, settings_of};
pub use self::guest::Bench;
pub use self::journal::{Journal, Level, LogEntry, Phase, Progress};
pub use self::queue::Queue;
pub use self::snapshot::{Plan, Startup};
pub use self::steps::{Action, BuildStep, CopyStep, Uploads};
pub use self::suppliers::Source;
use crate::error::{Error, Result};
use crate::flights::Locks;
use crate::machine::Site;
use crate::manifest::Shape;
use crate::shelf::{Item, Put, Shelf};
use crate::storage::{Durability, Kept};

pub const CACHE: &str = "cache";
/// With a sandbox's own 64 and some to spare, this stays below the 255 of a stack.
const MAX_LAYERS: usize = 170;
/// Most entries only change by being deleted, and their data is pinned here until this node has noticed that.
const CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// The collector goes by when an entry was written, so one that is in use is written again.
const TOUCH_INTERVAL: SignedDuration = SignedDuration::from_hours(24);

/// Layers that hold a file system, as the disk of a manifest.
#[derive(Clone)]
pub struct Disk {
    pub kept: Arc<Kept>,
    /// About how much of it is used.
    pub data_bytes: u64,
}

impl Disk {
    pub fn layers(&self) -> Vec<String> {
        self.kept.manifest().disk_layers.clone()
    }

    /// It can grow, but not shrink.
    pub fn size_mib(&self) -> u32 {
        self.kept.manifest().shape.disk_mib
    }

    /// The size that was asked for, or else its own if that is more than `default`.
    pub fn size_for(&self, wanted: Option<u32>, default: u32) -> Result<u32> {
        match wanted {
            Some(wanted) if wanted < self.size_mib() => Err(Error::DiskTooSmall(self.size_mib())),
            _ => Ok(wanted.unwrap_or(default.max(self.size_mib()))),
        }
    }
}

pub struct Builder {
    pub site: Site,
    /// The node's default.
    pub shape: Shape,
    /// For downloads, which have no name in it.
    pub scratch: PathBuf,
    pub builds: Queue,
    /// For the snapshots that creates wait for.
    pub creates: Queue,
    shelf: Arc<Shelf>,
    /// Held while the entry with that key is looked for and made.
    making: Locks,
}

fn key(kind: &str, inputs: impl Serialize) -> String {
    let text = serde_json::to_vec(&inputs).expect("inputs are plain data with string keys");
    format!("{CACHE}/{kind}/{}", hex::encode(Sha256::digest(text)))
}

impl Builder {
    pub fn new(site: Site, shelf: Arc<Shelf>, shape: Shape, scratch: PathBuf) -> Self {
        let (builds, creates) = (Queue::for_this_host(), Queue::for_this_host());
        Self { site, shape, scratch, builds, creates, shelf, making: Locks::default() }
    }

    /// What the store cannot say now counts as missing.
    async fn cached(&self, key: &str) -> Result<Option<Disk>> {
        self.cached_within(key, CHECK_INTERVAL).await
    }

    /// For an entry that a forced build on another node may have replaced.
    async fn cached_within(&self, key: &str, max_age: Duration) -> Result<Option<Disk>> {
        let is_old = |written| Timestamp::now().duration_since(written) > TOUCH_INTERVAL;
        // Writing an old copy again must not undo such a replacement.
        let will_touch = self.shelf.local::<u64>(key)?.is_some_and(|item| is_old(item.written));
        let item = match self.shelf.get(key, if will_touch { Duration::ZERO } else { max_age }).await {
            Err(Error::Store(error)) if error.is_transient() => None,
            item => item?,
        };
        let Some(Item { value: data_bytes, kept: Some(kept), written }) = item else { return Ok(None) };
        if kept.durability() == Durability::Lost {
            return Ok(None);
        }
        if is_old(written) {
            self.shelf.put(key, &data_bytes, Put { kept: Some(kept.clone()), ..Put::default() }).await?;
        }
        Ok(Some(Disk { kept, data_bytes }))
    }

    async fn remember(&self, key: &str, kept: Arc<Kept>, data_bytes: u64) -> Result<Disk> {
        kept.mark_as_template();
        self.shelf.put(key, &data_bytes, Put { kept: Some(kept.clone()), ..Put::default() }).await?;
        Ok(Disk { kept, data_bytes })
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
