//! Stock Firecracker, through its REST API.

use aenv_proto::daemon::jail::{DISK, INITRD, KERNEL, MEMORY, SAVED_PAGES, SAVED_STATE, STATE, TAP};
use aenv_proto::guest::{BUILDER_FLAG, GUEST_MAC};
use hyper::Method;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use super::failed;
use crate::error::Result;
use crate::http::{self, Connection};
use crate::manifest::Shape;

pub struct Firecracker(Connection);

impl Firecracker {
    pub async fn over(socket: UnixStream) -> Result<Self> {
        Connection::over(socket).await.map(Self).map_err(failed("connecting"))
    }

    pub async fn boot(&mut self, boot_args: &str, shape: Shape, builder: bool) -> Result<()> {
        let boot_args = format!("{boot_args} {}", if builder { BUILDER_FLAG } else { "" });
        for (path, body) in [
            (
                "/machine-config",
                json!({"vcpu_count": shape.cpu_count, "mem_size_mib": shape.memory_mib, "track_dirty_pages": true}),
            ),
            ("/boot-source", json!({"kernel_image_path": KERNEL, "initrd_path": INITRD, "boot_args": boot_args})),
            // The agent mounts the root itself. By default the guest would be told that there is nothing to flush.
            (
                "/drives/disk",
                json!({"drive_id": "disk", "path_on_host": DISK, "is_root_device": false, "cache_type": "Writeback"}),
            ),
            ("/network-interfaces/net", json!({"iface_id": "net", "host_dev_name": TAP, "guest_mac": GUEST_MAC})),
            // A balloon cannot be added to a snapshot later.
            ("/balloon", json!({"amount_mib": 0, "deflate_on_oom": true})),
            ("/actions", json!({"action_type": "InstanceStart"})),
        ] {
            self.call(Method::PUT, path, body).await?;
        }
        Ok(())
    }

    pub async fn load(&mut self, resume: bool) -> Result<()> {
        let memory = json!({"backend_type": "File", "backend_path": MEMORY});
        let load =
            json!({"snapshot_path": STATE, "mem_backend": memory, "track_dirty_pages": true, "resume_vm": resume});
        self.call(Method::PUT, "/snapshot/load", load).await
    }

    pub async fn set_state(&mut self, state: &str) -> Result<()> {
        self.call(Method::PATCH, "/vm", json!({"state": state})).await
    }

    /// Firecracker forgets which pages are dirty once it has written them, and remembers if it could not. It adds them
    /// to the file that is there, so those of a capture that failed later on are still in it.
    pub async fn save(&mut self) -> Result<()> {
        let create = json!({"snapshot_type": "Diff", "snapshot_path": SAVED_STATE, "mem_file_path": SAVED_PAGES});
        self.call(Method::PUT, "/snapshot/create", create).await
    }

    async fn call(&mut self, method: Method, path: &str, body: Value) -> Result<()> {
        self.0.call(method, path, http::json(&body)).await.map_err(failed(path))
    }
}
