//! What the node stores: manifests and their blobs, the lineage of checkpoints, and the records that nodes share.
//!
//! Nothing here knows of VMs or leases.

mod lineage;
mod manifests;
mod records;
mod remote;

pub use self::lineage::CheckpointInfo;
pub(crate) use self::lineage::{Lineage, Origin};
pub use self::manifests::{Durability, LoadedManifests, ManifestEntry, ManifestRef, Storage};
pub use self::records::{
    PublishGuard, PublishState, PutOptions, SharedRecord, SharedRecords, UPLOAD_DELAY, parse, stored_blobs,
};
pub use self::remote::{DaemonBlob, ImageName, RegistrySettings, RemoteBlob, RemoteBlobs, RemoteStorage, plan_bundles};
