//! QEMU's `microvm`, through QMP.
//!
//! The daemon takes the memory itself, so a snapshot needs only the devices' state. `xen-save-devices-state` writes just that, as
//! a migration stream, and needs no Xen.

use std::io;

use aenv_proto::daemon::jail::{SAVED_STATE, STATE_FD};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::failed;
use crate::error::Result;

const MAX_MESSAGE_BYTES: u64 = 64 << 10;

pub struct Qemu {
    socket: BufReader<UnixStream>,
    running: bool,
}

impl Qemu {
    pub async fn over(socket: UnixStream) -> Result<Self> {
        let mut qemu = Self { socket: BufReader::new(socket), running: false };
        qemu.call("qmp_capabilities", json!({})).await?;
        Ok(qemu)
    }

    /// During a restore, QEMU answers at once and starts the guest when the state is loaded.
    pub async fn run(&mut self) -> Result<()> {
        self.call("cont", json!({})).await?;
        while !self.running {
            self.next_message().await.map_err(failed("starting the guest"))?;
        }
        Ok(())
    }

    pub async fn restore(&mut self) -> Result<()> {
        self.call("migrate-incoming", json!({"uri": format!("fd:{STATE_FD}")})).await?;
        self.run().await
    }

    pub async fn stop(&mut self) -> Result<()> {
        self.call("stop", json!({})).await
    }

    pub async fn save(&mut self) -> Result<()> {
        self.call("xen-save-devices-state", json!({"filename": SAVED_STATE, "live": false})).await
    }

    /// Tells whether it was stopped, as only then does an event come before the answer.
    pub async fn go_on(&mut self) -> Result<bool> {
        self.running = false;
        self.call("cont", json!({})).await.map(|()| self.running)
    }

    async fn call(&mut self, command: &str, arguments: Value) -> Result<()> {
        let exchange = async {
            let request = json!({"execute": command, "arguments": arguments}).to_string();
            self.socket.write_all(request.as_bytes()).await?;
            loop {
                let message = self.next_message().await?;
                if let Some(error) = message.get("error") {
                    return Err(io::Error::other(error["desc"].to_string()));
                }
                if message.get("return").is_some() {
                    return Ok(());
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
        match message["event"].as_str() {
            Some("RESUME") => self.running = true,
            Some("STOP") => self.running = false,
            _ => {}
        }
        Ok(message)
    }
}
