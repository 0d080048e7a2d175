//! The folders and keys of the store's records that several services know of. They are part of the store's format.

use super::ids::SandboxId;
use super::team::Team;

/// The pauses of sandboxes.
pub const SANDBOXES: &str = "sandboxes";
/// This folder names, for each pause, the node that may resume it.
pub const CLAIMS: &str = "claims";
pub const SNAPSHOTS: &str = "snapshots";
/// This folder holds, for each name of a snapshot, that snapshot's id.
pub const NAMES: &str = "names";
pub const TEMPLATES: &str = "templates";

pub fn pause_key(sandbox: &SandboxId, pause: &str) -> String {
    format!("{SANDBOXES}/{sandbox}/{pause}")
}

/// The key of the claim on a pause, or the folder of the claims on a sandbox's pauses.
pub fn claim_key(pause_key: &str) -> String {
    pause_key.replacen(SANDBOXES, CLAIMS, 1)
}

pub fn snapshot_key(id: &str) -> String {
    format!("{SNAPSHOTS}/{id}")
}

/// A name's `/` becomes `+`, which no name has, because no key may be the folder of another.
pub fn name_key(team: &Team, name: &str) -> String {
    format!("{NAMES}/{}", team.scope(name).replace('/', "+"))
}
