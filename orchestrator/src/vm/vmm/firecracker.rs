//! Stock Firecracker, through its REST API.

use aenv_proto::daemon::jail::{self, INITRD, KERNEL, MEMORY, SAVED_PAGES, SAVED_STATE, STATE, TAP};
use aenv_proto::guest::{GUEST_MAC, STANDBY_FLAG};
use hyper::Method;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use super::super::http::{self, Connection};
use super::{DiskRate, failed};
use crate::model::{Manifest, Result, VmError};

/// What Firecracker says when a vCPU has not answered in 30 seconds. It then takes the late answer for that to its next
/// request, and so on for ever.
const VCPU_TIMEOUT: &str = "Failed to message the vCPUs";
const NO_SPACE: &str = "No space left on device";
const SAVE: &str = "/snapshot/create";

pub struct Firecracker(Connection);

impl Firecracker {
    pub async fn over(socket: UnixStream) -> Result<Self> {
        Connection::over(socket).await.map(Self).map_err(failed("connecting"))
    }

    pub async fn boot(&mut self, boot_args: &str, manifest: &Manifest, standby: bool) -> Result<()> {
        let (size, boot_args) = (manifest.size, format!("{boot_args} {}", if standby { STANDBY_FLAG } else { "" }));
        // The guest finds them in this order.
        for (number, read_only) in
            [false].into_iter().chain(manifest.drives.iter().map(|drive| drive.read_only)).enumerate()
        {
            let name = jail::disk(number);
            // The agent mounts the root itself. By default the guest would be told that there is nothing to flush.
            let drive = json!({
                "drive_id": name, "path_on_host": name,
                "is_root_device": false, "is_read_only": read_only, "cache_type": "Writeback",
            });
            self.call(Method::PUT, &format!("/drives/{name}"), drive).await?;
        }
        for (path, body) in [
            (
                "/machine-config",
                json!({"vcpu_count": size.cpu_count, "mem_size_mib": size.memory_mib, "track_dirty_pages": true}),
            ),
            ("/boot-source", json!({"kernel_image_path": KERNEL, "initrd_path": INITRD, "boot_args": boot_args})),
            ("/network-interfaces/net", json!({"iface_id": "net", "host_dev_name": TAP, "guest_mac": GUEST_MAC})),
            // A balloon cannot be added to a snapshot later.
            ("/balloon", json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true})),
            ("/actions", json!({"action_type": "InstanceStart"})),
        ] {
            self.call(Method::PUT, path, body).await?;
        }
        Ok(())
    }

    pub async fn load(&mut self, tap: &str, resume: bool) -> Result<()> {
        let load = json!({
            "snapshot_path": STATE, "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
            "network_overrides": [{"iface_id": "net", "host_dev_name": tap}],
            "track_dirty_pages": true, "resume_vm": resume,
        });
        self.call(Method::PUT, "/snapshot/load", load).await
    }

    pub async fn load_stopped(&mut self, tap: &str) -> Result<()> {
        self.load(tap, false).await?;
        // Firecracker's devices would answer a packet until it is told to pause.
        self.set_state("Paused").await
    }

    pub async fn limit_disk(&mut self, name: &str, rate: DiskRate) -> Result<()> {
        let bucket = |size| json!({"size": size, "refill_time": 1000});
        let limiter = json!({"bandwidth": bucket(rate.bytes), "ops": bucket(rate.requests)});
        self.call(Method::PATCH, &format!("/drives/{name}"), json!({"drive_id": name, "rate_limiter": limiter})).await
    }

    pub async fn set_state(&mut self, state: &str) -> Result<()> {
        self.call(Method::PATCH, "/vm", json!({"state": state})).await
    }

    /// Firecracker forgets which pages are dirty once it has written them, and remembers if it could not. It adds them
    /// to the file that is there, so those of a capture that failed later on are still in it.
    pub async fn save(&mut self) -> Result<()> {
        let create = json!({"snapshot_type": "Diff", "snapshot_path": SAVED_STATE, "mem_file_path": SAVED_PAGES});
        self.call(Method::PUT, SAVE, create).await
    }

    async fn call(&mut self, method: Method, path: &str, body: Value) -> Result<()> {
        self.0.call(method, path, http::json(&body)).await.map_err(|error| match error.to_string() {
            text if text.contains(VCPU_TIMEOUT) => VmError::StuckVcpu.into(),
            text if text.contains(NO_SPACE) && path == SAVE => VmError::NoSpaceForPages.into(),
            _ => failed(path)(error),
        })
    }
}
