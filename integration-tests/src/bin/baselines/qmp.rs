//! As much of QEMU's control protocol as the baselines need.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use anyhow::{Result, ensure};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub struct Qmp(BufReader<UnixStream>);

fn request(command: &str, arguments: Value) -> Vec<u8> {
    json!({"execute": command, "arguments": arguments, "id": command}).to_string().into_bytes()
}

impl Qmp {
    /// Returns once the guest runs.
    pub async fn start(mut socket: UnixStream) -> Result<Self> {
        socket.write_all(&["qmp_capabilities", "cont"].map(|command| request(command, json!({}))).concat()).await?;
        let mut qmp = Self(BufReader::new(socket));
        qmp.until(|message| message["event"] == "RESUME").await?;
        Ok(qmp)
    }

    pub async fn call(&mut self, command: &str, arguments: Value) -> Result<()> {
        self.0.write_all(&request(command, arguments)).await?;
        self.until(|message| message["id"] == command).await
    }

    /// Hands QEMU an open file, which it then knows as `name`.
    pub async fn give(&mut self, name: &str, file: BorrowedFd<'_>) -> Result<()> {
        let (files, mut space) = ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&files));
        let request = request("getfd", json!({"fdname": name}));
        let sent = sendmsg(self.0.get_ref(), &[IoSlice::new(&request)], &mut attached, SendFlags::empty())?;
        self.0.write_all(&request[sent..]).await?;
        self.until(|message| message["id"] == "getfd").await
    }

    /// Returns once it has completed. The `events` capability must be on.
    pub async fn migrate(&mut self, uri: &str) -> Result<()> {
        self.0.write_all(&request("migrate", json!({"uri": uri}))).await?;
        self.until(|message| message["event"] == "MIGRATION" && message["data"]["status"] == "completed").await
    }

    async fn until(&mut self, awaited: impl Fn(&Value) -> bool) -> Result<()> {
        loop {
            let mut line = String::new();
            ensure!(self.0.read_line(&mut line).await? > 0, "QEMU exited");
            let message: Value = serde_json::from_str(&line)?;
            ensure!(message.get("error").is_none() && message["data"]["status"] != "failed", "QEMU says {message}");
            if awaited(&message) {
                return Ok(());
            }
        }
    }
}
