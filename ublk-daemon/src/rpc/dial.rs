//! Hands the server descriptors that lead into a VM, or to a blob. `aenv_proto::daemon` describes the exchange.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use aenv_proto::daemon::jail::API_SOCKET;
use aenv_proto::daemon::{DIAL_BLOB, DIAL_EGRESS, DIAL_GUEST, DIAL_VMM};
use aenv_service::tasks;
use rustix::fs::FileType;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::error::{Context, Error, Result};
use crate::ids::VmId;
use crate::isolation::jail::VMM_START_LIMIT;
use crate::vm::Vm;
use crate::vm::VmManager;

const MAX_REQUEST_BYTES: u64 = 64;

pub async fn answer(manager: Arc<VmManager>, mut caller: UnixStream) {
    // An error here means that the caller has gone, so it is ignored.
    let _ = match open(&manager, &mut caller).await {
        Ok(descriptor) => send(&caller, &descriptor),
        Err(error) => caller.write_all(error.to_string().as_bytes()).await,
    };
}

async fn open(manager: &VmManager, caller: &mut UnixStream) -> Result<OwnedFd> {
    let mut request = Vec::new();
    caller.take(MAX_REQUEST_BYTES).read_to_end(&mut request).await.context(|| "read the request")?;
    let vm = |id| manager.vm(&VmId::parse(&String::from_utf8_lossy(id))?);
    match request.split_first() {
        Some((&DIAL_GUEST, id)) => vm(id)?.slot.socket(),
        Some((&DIAL_EGRESS, id)) => {
            // Opening the tun device waits for a lock that all network namespaces share.
            let vm = vm(id)?;
            tasks::run_blocking(move || vm.slot.open_tun()).await
        }
        Some((&DIAL_VMM, id)) => connect_to_vmm(&*vm(id)?).await,
        Some((&DIAL_BLOB, id)) => {
            Ok(manager.context.store.open_file(&String::from_utf8_lossy(id).into_owned().try_into()?)?.into())
        }
        _ => Err(Error::Invalid { what: "a request", rule: "`g`, `o` or `v` and a VM's id, or `b` and a blob's" }),
    }
}

/// Waits for a VMM that has only just been started.
async fn connect_to_vmm(vm: &Vm) -> Result<OwnedFd> {
    let started = Instant::now();
    loop {
        let attempt = async {
            let (_pinned, path) = vm.jail.pin(API_SOCKET, FileType::Socket)?;
            Ok::<_, io::Error>(UnixStream::connect(path).await?.into_std()?.into())
        };
        match attempt.await {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
                    && started.elapsed() < VMM_START_LIMIT => {}
            outcome => return outcome.context(|| format!("reach the VMM of VM {}", vm.id)),
        }
        tokio::select! {
            () = vm.ended() => return Err(Error::VmmExited(vm.id.clone())),
            () = tokio::time::sleep(started.elapsed() / 16) => {}
        }
    }
}

/// The first byte on a fresh connection always fits, so this never has to wait.
fn send(caller: &UnixStream, descriptor: &OwnedFd) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    let descriptors = [descriptor.as_fd()];
    attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(caller, &[IoSlice::new(&[0])], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}
