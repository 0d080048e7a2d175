//! What callers ask of sandboxes.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_proto::guest::VolumeMount;
use serde::{Deserialize, Serialize};

use crate::model::{Ingress, Lifecycle, OnTimeout, RequestKey, Team};
use crate::storage::ImageName;
use crate::templates::NewDrive;

#[derive(Clone)]
pub struct NewSandbox {
    pub team: Team,
    /// The name of a template, or the id or name of a snapshot.
    pub template: String,
    pub timeout: Duration,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub cpu_count: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// An image to start from, instead of the template.
    pub image: Option<ImageName>,
    /// Whether that image's entry point runs.
    pub entrypoint: bool,
    /// Whether the entry point of the image or the template runs with this create's variables and policy.
    pub rerun_entrypoint: bool,
    pub drives: Vec<NewDrive>,
    pub lifecycle: Lifecycle,
    pub policy: Policy,
    pub ingress: Ingress,
    pub volumes: Vec<VolumeMount>,
    pub request_key: Option<RequestKey>,
}

impl NewSandbox {
    /// Returns a request of that team which asks for nothing else yet.
    pub fn of(team: Team) -> Self {
        Self {
            team,
            template: String::new(),
            timeout: Duration::ZERO,
            metadata: BTreeMap::new(),
            env: BTreeMap::new(),
            cpu_count: None,
            memory_mib: None,
            disk_mib: None,
            image: None,
            entrypoint: true,
            rerun_entrypoint: false,
            drives: Vec::new(),
            lifecycle: Lifecycle::default(),
            policy: Policy::default(),
            ingress: Ingress::default(),
            volumes: Vec::new(),
            request_key: None,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NewFork {
    pub count: usize,
    pub timeout: Duration,
    /// Added to the parent's, as are the variables.
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub request_key: Option<RequestKey>,
}

impl NewFork {
    pub fn new(count: usize, timeout: Duration) -> Self {
        Self { count, timeout, ..Self::default() }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Pause {
    /// If this is false, only the disk is kept, and a resume boots the guest.
    pub memory: bool,
    /// Refuse if the guest's agent does not answer.
    pub require_healthy_guest: bool,
    /// A drain in a cluster sets this, so that the sandbox resumes as soon as a node has room.
    pub is_eviction: bool,
    /// Return only when it would survive a power cut.
    pub wait_for_disk: bool,
    /// Return only when other nodes can use it.
    pub wait_for_store: bool,
}

impl Default for Pause {
    fn default() -> Self {
        Self {
            memory: true,
            require_healthy_guest: false,
            is_eviction: false,
            wait_for_disk: false,
            wait_for_store: false,
        }
    }
}

#[derive(Debug, Clone)]
pub struct NewSnapshot {
    pub name: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub request_key: Option<RequestKey>,
    /// If this is false, only the disk is kept, and a start from the snapshot boots the guest.
    pub memory: bool,
    /// Return only when it would survive a power cut.
    pub wait_for_disk: bool,
    /// Return only when other nodes can use it.
    pub wait_for_store: bool,
}

impl Default for NewSnapshot {
    fn default() -> Self {
        let (name, metadata, request_key) = Default::default();
        Self { name, metadata, request_key, memory: true, wait_for_disk: false, wait_for_store: false }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Resume {
    /// The least that it gets. If it had more left when it was paused, it keeps that.
    pub timeout: Duration,
    /// It gets the timeout whatever it had left.
    pub may_shorten: bool,
    /// If this is false, the guest boots from its disk.
    pub memory: bool,
    /// Replaces what the sandbox had.
    pub on_timeout: Option<OnTimeout>,
}

impl Resume {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, may_shorten: false, memory: true, on_timeout: None }
    }
}
