//! The client of `uvm-ublk-daemon`. It connects on demand, so the daemon may restart at any time.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon::daemon_client::DaemonClient;
use aenv_proto::daemon::supply_client::SupplyClient;
use aenv_proto::daemon::{self as wire, Console, DIAL_SOCKET, GRPC_SOCKET, SUPPLY_SOCKET};
use aenv_service::tasks::spawn_background;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use crate::model::{DaemonError, Error, Result, VmId};

pub const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// Lets a whole answer to `ReadBlob` through at once.
const WINDOW_BYTES: u32 = 8 << 20;

#[derive(Clone)]
pub struct Daemon {
    client: Arc<DaemonClient<Channel>>,
    supply: Arc<SupplyClient<Channel>>,
    dial_socket: Arc<PathBuf>,
}

pub fn vm_id(id: &VmId) -> wire::VmId {
    wire::VmId { id: id.to_string() }
}

impl Daemon {
    pub fn at(run_dir: &Path) -> Result<Self> {
        let channel = |socket| -> Result<Channel> {
            let endpoint = Endpoint::from_shared(format!("unix:{}", run_dir.join(socket).display()))
                .map_err(|error| DaemonError::Unreachable(error.to_string()))?;
            Ok(endpoint
                .initial_stream_window_size(WINDOW_BYTES)
                .initial_connection_window_size(WINDOW_BYTES)
                .connect_lazy())
        };
        Ok(Self {
            // An inventory is as long as the store is large.
            client: DaemonClient::new(channel(GRPC_SOCKET)?).max_decoding_message_size(usize::MAX).into(),
            supply: SupplyClient::new(channel(SUPPLY_SOCKET)?).max_decoding_message_size(usize::MAX).into(),
            dial_socket: run_dir.join(DIAL_SOCKET).into(),
        })
    }

    pub fn supply(&self) -> SupplyClient<Channel> {
        SupplyClient::clone(&self.supply)
    }

    pub fn rpc(&self) -> DaemonClient<Channel> {
        DaemonClient::clone(&self.client)
    }

    /// Resolves when a VM has ended, however often the daemon restarts meanwhile. `None` if it knows no such one.
    pub async fn wait(&self, id: &VmId) -> Option<Console> {
        loop {
            match self.rpc().wait_vm(vm_id(id)).await {
                Ok(console) => return Some(console.into_inner()),
                Err(status) if status.code() == tonic::Code::NotFound => return None,
                Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// Frees a VM. If that fails now, it is tried in the background until it works.
    pub async fn destroy(&self, id: &VmId) -> Console {
        match self.rpc().destroy_vm(vm_id(id)).await {
            Ok(console) => console.into_inner(),
            Err(status) => {
                tracing::warn!("VM {id} will be destroyed later: {}", Error::from(status));
                let (mut client, id) = (self.rpc(), vm_id(id));
                spawn_background("destroying a VM", async move {
                    while client.destroy_vm(id.clone()).await.is_err() {
                        tokio::time::sleep(RETRY_INTERVAL).await;
                    }
                });
                Console::default()
            }
        }
    }

    /// A descriptor that leads into a VM, or to a blob. `kind` is one of the `DIAL_` bytes.
    pub async fn dial(&self, kind: u8, id: &str) -> Result<OwnedFd> {
        let exchange = async {
            let mut socket = UnixStream::connect(&*self.dial_socket).await?;
            socket.write_all(&[&[kind], id.as_bytes()].concat()).await?;
            socket.shutdown().await?;
            socket.async_io(Interest::READABLE, || receive(&socket)).await
        };
        exchange.await.map_err(|error| DaemonError::Unreachable(error.to_string()))?
    }
}

fn receive(socket: &UnixStream) -> io::Result<Result<OwnedFd>> {
    let mut text = [0; 512];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let message =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut text)], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    let descriptor = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    match (descriptor, &text[..message.bytes]) {
        (Some(descriptor), _) => Ok(Ok(descriptor)),
        (None, []) => Err(io::ErrorKind::UnexpectedEof.into()),
        // The kernel drops the descriptor when this process has no room for it.
        (None, [0]) => Err(rustix::io::Errno::MFILE.into()),
        (None, reason) => Ok(Err(DaemonError::Failed(String::from_utf8_lossy(reason).into_owned()).into())),
    }
}
