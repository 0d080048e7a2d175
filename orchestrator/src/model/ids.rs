//! The ids of sandboxes, VMs, checkpoints and nodes. Each kind has a type, so that one cannot be stored as another.
//!
//! Records hold them as plain strings. A function that looks up an id which a client has sent takes a `&str`.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use rand::seq::IndexedRandom;
use serde::{Deserialize, Serialize};

const ID_LENGTH: usize = 20;

macro_rules! define_ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(String);

        impl $name {
            pub fn new(id: impl Into<String>) -> Self {
                Self(id.into())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}

define_ids! {
    /// A sandbox keeps its id through pauses, rollbacks and moves.
    SandboxId,
    /// A sandbox has a new VM after each resume, rollback and reclaim. The daemon knows only these ids.
    VmId,
    /// The id of a snapshot, or of the capture behind a fork.
    CheckpointId,
    /// A node's id in the store, which lasts as long as its catalog.
    NodeId,
}

impl SandboxId {
    /// A sandbox takes the id of its first VM, which may have waited in the warm pool.
    pub fn of_first_vm(vm: &VmId) -> Self {
        Self::new(vm.as_str())
    }
}

impl VmId {
    pub fn random() -> Self {
        Self(random_id())
    }
}

impl CheckpointId {
    pub fn random() -> Self {
        Self(random_id())
    }
}

/// The id alone opens a sandbox's ports, so it has 103 bits.
pub fn random_id() -> String {
    let alphabet = b"abcdefghijklmnopqrstuvwxyz0123456789";
    (0..ID_LENGTH).filter_map(|_| alphabet.choose(&mut rand::rng())).copied().map(char::from).collect()
}

pub fn is_random_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}
