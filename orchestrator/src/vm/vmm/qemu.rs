//! QEMU's `microvm`, through QMP.
//!
//! The daemon takes the memory itself, so a snapshot needs only the devices' state. `xen-save-devices-state` writes just that, as
//! a migration stream, and needs no Xen.

use std::io;
use std::time::Duration;

use aenv_proto::daemon::jail::{SAVED_STATE, STATE_FD};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::{DiskRate, failed};
use crate::model::Result;

const MAX_MESSAGE_BYTES: u64 = 64 << 10;

pub struct Qemu {
    socket: BufReader<UnixStream>,
    /// This goes by the times in QEMU's events, as far as this connection has received them.
    stopped_at: Option<Duration>,
    resumed_at: Option<Duration>,
}

impl Qemu {
    pub async fn over(socket: UnixStream) -> Result<Self> {
        let mut qemu = Self { socket: BufReader::new(socket), stopped_at: None, resumed_at: None };
        qemu.call("qmp_capabilities", json!({})).await?;
        Ok(qemu)
    }

    /// During a restore, QEMU answers at once and starts the guest when the state is loaded.
    pub async fn run(&mut self) -> Result<()> {
        self.call("cont", json!({})).await?;
        while self.resumed_at.is_none() {
            self.next_message().await.map_err(failed("starting the guest"))?;
        }
        Ok(())
    }

    pub async fn restore(&mut self) -> Result<()> {
        self.begin_loading().await?;
        self.run().await
    }

    pub async fn restore_stopped(&mut self) -> Result<()> {
        self.begin_loading().await?;
        while self.ask("query-status", json!({})).await?["status"] == "inmigrate" {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    async fn begin_loading(&mut self) -> Result<()> {
        self.call("migrate-incoming", json!({"uri": format!("fd:{STATE_FD}")})).await
    }

    pub async fn limit_disk(&mut self, name: &str, rate: DiskRate) -> Result<()> {
        let limits = json!({
            "id": name, "bps": rate.bytes, "iops": rate.requests, "bps_rd": 0, "bps_wr": 0, "iops_rd": 0, "iops_wr": 0,
        });
        self.call("block_set_io_throttle", limits).await
    }

    pub async fn stop(&mut self) -> Result<()> {
        self.call("stop", json!({})).await
    }

    pub async fn save(&mut self) -> Result<()> {
        self.call("xen-save-devices-state", json!({"filename": SAVED_STATE, "live": false})).await
    }

    pub async fn resume_vcpus(&mut self) -> Result<Option<Duration>> {
        self.resumed_at = None;
        self.call("cont", json!({})).await?;
        // The event comes before the answer, and only if the guest was stopped.
        let Some(resumed_at) = self.resumed_at else { return Ok(Some(Duration::ZERO)) };
        Ok(self.stopped_at.take().and_then(|stopped_at| resumed_at.checked_sub(stopped_at)))
    }

    async fn call(&mut self, command: &str, arguments: Value) -> Result<()> {
        self.ask(command, arguments).await.map(drop)
    }

    async fn ask(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let exchange = async {
            let request = json!({"execute": command, "arguments": arguments}).to_string();
            self.socket.write_all(request.as_bytes()).await?;
            loop {
                let message = self.next_message().await?;
                if let Some(error) = message.get("error") {
                    return Err(io::Error::other(error["desc"].to_string()));
                }
                if let Some(answer) = message.get("return") {
                    return Ok(answer.clone());
                }
            }
        };
        exchange.await.map_err(failed(command))
    }

    async fn next_message(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        if (&mut self.socket).take(MAX_MESSAGE_BYTES).read_until(b'\n', &mut line).await? == 0 {
            return Err(io::Error::other("QEMU exited"));
        }
        let message: Value = serde_json::from_slice(&line)?;
        let part = |name| message["timestamp"][name].as_u64().unwrap_or_default();
        let time = || Duration::from_secs(part("seconds")).checked_add(Duration::from_micros(part("microseconds")));
        match message["event"].as_str() {
            Some("RESUME") => self.resumed_at = time(),
            Some("STOP") => self.stopped_at = time(),
            _ => {}
        }
        Ok(message)
    }
}
