//! The daemon's sockets: who may connect, and the gRPC methods.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon::daemon_server::{Daemon, DaemonServer};
use aenv_proto::daemon::{self as wire, DIAL_SOCKET, Empty, GRPC_SOCKET, MAX_DRIVES};
use futures_util::{Stream, StreamExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tonic::{Request, Response, Status};

use crate::dial;
use crate::error::{Context, Error, Result, unless_absent};
use crate::machine::Machine;
use crate::names::{BlobId, VmId};
use crate::node::Node;
use crate::record::{DiskRecord, MAX_LAYERS, Spec, Start};
use crate::settings::Folders;
use crate::upkeep;

/// Serves until SIGTERM or SIGINT.
pub async fn run(node: Arc<Node>, listening: oneshot::Sender<()>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context(|| "catch SIGTERM")?;
    let listen = |name| listen(&node.site.folders, node.server_uid, name);
    let dials = listen(DIAL_SOCKET)?.for_each(|stream| {
        tokio::spawn(dial::answer(node.clone(), stream));
        std::future::ready(())
    });
    // A list of blobs is as long as the store is large.
    let service = DaemonServer::new(Service(node.clone())).max_decoding_message_size(usize::MAX);
    let grpc = tonic::transport::Server::builder()
        // The server keeps a call open for every machine.
        .max_concurrent_streams(u32::MAX >> 1)
        .serve_with_incoming(service, listen(GRPC_SOCKET)?.map(Ok::<_, Error>));
    tracing::info!("serving in {}", node.site.folders.run_dir.display());
    let _ = listening.send(());
    tokio::select! {
        outcome = grpc => outcome.map_err(std::io::Error::other).context(|| "serve gRPC"),
        () = dials => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}

/// The connections of the server's account and of root. The file's mode says the same, but anyone can loosen a mode.
pub fn listen(folders: &Folders, server_uid: u32, name: &str) -> Result<impl Stream<Item = UnixStream> + use<>> {
    let path = folders.run_dir.join(name);
    let action = || format!("listen on {}", path.display());
    unless_absent(fs::remove_file(&path)).context(action)?;
    let listener = UnixListener::bind(&path).context(action)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600)).context(action)?;
    chown(&path, Some(server_uid), None).context(action)?;
    Ok(futures_util::stream::unfold(listener, move |listener| async move {
        loop {
            match listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream))) {
                Ok((uid, stream)) if uid == 0 || uid == server_uid => return Some((stream, listener)),
                Ok((uid, _)) => tracing::warn!("refused a connection from uid {uid}"),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }))
}

struct Service(Arc<Node>);

pub type Answer<T> = std::result::Result<Response<T>, Status>;

/// Work that has begun is finished even if its caller goes away.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Answer<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    Ok(Response::new(outcome.map_err(|panic| Status::internal(panic.to_string()))??))
}

impl Service {
    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&Node) -> Result<T> + Send + 'static) -> Answer<T> {
        let node = self.0.clone();
        blocking(move || work(&node)).await
    }
}

fn id_in(request: &Request<wire::VmId>) -> Result<VmId> {
    VmId::parse(&request.get_ref().id)
}

fn require(holds: bool, what: &'static str, rule: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid { what, rule }) }
}

fn stack(layers: Vec<String>) -> Result<Vec<BlobId>> {
    require(layers.len() <= MAX_LAYERS, "a stack", "of at most 255 layers")?;
    BlobId::parse_all(layers)
}

fn disk_in(wire::Drive { size_mib, layers, read_only }: wire::Drive) -> Result<DiskRecord> {
    require((1..=1 << 20).contains(&size_mib), "a drive's size", "from 1 MiB to 1 TiB")?;
    Ok(DiskRecord { size_mib, read_only, layers: stack(layers)?, top: 0, ublk_device: None })
}

fn spec_in(request: wire::StartVmRequest, fingerprint: &str) -> Result<Spec> {
    require((1..=32).contains(&request.cpu_count), "the CPU count", "from 1 to 32")?;
    require((128..=1 << 20).contains(&request.memory_mib), "the memory size", "from 128 MiB to 1 TiB")?;
    require((16..=1 << 20).contains(&request.disk_mib), "the disk size", "from 16 MiB to 1 TiB")?;
    require(request.drives.len() <= MAX_DRIVES, "the number of drives", "at most 8")?;
    let start = match request.snapshot {
        None => Start::Boot { standby: request.standby },
        Some(snapshot) if snapshot.fingerprint != fingerprint => return Err(Error::ForeignSnapshot),
        Some(snapshot) => Start::Restore {
            memory_layers: stack(snapshot.memory_layers)?,
            device_state: snapshot.device_state.try_into()?,
            template: request.template,
            max_patch_bytes: request.max_patch_bytes,
        },
    };
    let root = wire::Drive { size_mib: request.disk_mib, layers: request.disk_layers, read_only: false };
    let disks = [root].into_iter().chain(request.drives).map(disk_in).collect::<Result<_>>()?;
    let wire::StartVmRequest { cpu_count, memory_mib, trace, .. } = request;
    let predecessor = request.predecessor.as_deref().map(VmId::parse).transpose()?;
    Ok(Spec { cpu_count, memory_mib, disks, start, trace, predecessor })
}

#[tonic::async_trait]
impl Daemon for Service {
    async fn describe(&self, _: Request<Empty>) -> Answer<wire::Host> {
        Ok(Response::new(self.0.platform.description.clone()))
    }

    async fn prepare_vm(&self, request: Request<wire::StartVmRequest>) -> Answer<Empty> {
        let id = VmId::parse(&request.get_ref().id)?;
        let spec = spec_in(request.into_inner(), &self.0.platform.description.fingerprint)?;
        self.blocking(move |node| node.prepare(&id, &spec).map(|()| Empty {})).await
    }

    async fn start_vm(&self, request: Request<wire::StartVmRequest>) -> Answer<wire::Started> {
        let id = VmId::parse(&request.get_ref().id)?;
        let spec = spec_in(request.into_inner(), &self.0.platform.description.fingerprint)?;
        self.blocking(move |node| {
            if spec.trace {
                // A staged top has other chunks than it will have in the end.
                upkeep::store(node, &spec.blobs())?;
            }
            let machine = node.start(&id, &spec)?;
            Ok(wire::Started { needs_patch: machine.needs_patch(), tap: machine.slot.tap().to_owned() })
        })
        .await
    }

    async fn patch_memory(&self, request: Request<wire::VmId>) -> Answer<Empty> {
        let machine = self.0.machine(&id_in(&request)?)?;
        self.blocking(move |node| machine.patch_memory(node.platform.vmm).map(|()| Empty {})).await
    }

    async fn take_slot(&self, request: Request<wire::VmId>) -> Answer<Empty> {
        let machine = self.0.machine(&id_in(&request)?)?;
        blocking(move || machine.slot.take().map(|()| Empty {})).await
    }

    async fn wait_vm(&self, request: Request<wire::VmId>) -> Answer<wire::Console> {
        let machine = self.0.machine(&id_in(&request)?)?;
        machine.ended().await;
        Ok(Response::new(machine.last_words()))
    }

    async fn destroy_vm(&self, request: Request<wire::VmId>) -> Answer<wire::Console> {
        let id = id_in(&request)?;
        self.blocking(move |node| node.destroy(&id)).await
    }

    async fn list_vms(&self, _: Request<Empty>) -> Answer<wire::VmList> {
        Ok(Response::new(wire::VmList { ids: self.0.ids() }))
    }

    async fn measure_vms(&self, _: Request<Empty>) -> Answer<wire::Loads> {
        let load = |machine: &Arc<Machine>| Some((machine.id.to_string(), machine.owner.cgroup.load()?));
        self.blocking(move |node| Ok(wire::Loads { machines: node.machines().iter().filter_map(load).collect() })).await
    }

    async fn prepare_capture(&self, request: Request<wire::VmId>) -> Answer<Empty> {
        let machine = self.0.machine(&id_in(&request)?)?;
        self.blocking(move |node| machine.prepare_capture(&node.site).map(|()| Empty {})).await
    }

    async fn capture(&self, request: Request<wire::CaptureRequest>) -> Answer<wire::Captured> {
        let wire::CaptureRequest { id, memory } = request.into_inner();
        let machine = self.0.machine(&VmId::parse(&id)?)?;
        self.blocking(move |node| machine.capture(&node.site, &node.platform, memory)).await
    }

    async fn collect_state(&self, request: Request<wire::VmId>) -> Answer<wire::Blob> {
        let machine = self.0.machine(&id_in(&request)?)?;
        self.blocking(move |node| machine.collect_state(&node.site)).await
    }

    async fn store_blobs(&self, request: Request<wire::Blobs>) -> Answer<Empty> {
        let blobs = BlobId::parse_all(request.into_inner().ids)?;
        self.blocking(move |node| upkeep::store(node, &blobs).map(|()| Empty {})).await
    }

    async fn evict_blobs(&self, request: Request<wire::Blobs>) -> Answer<Empty> {
        let blobs = BlobId::parse_all(request.into_inner().ids)?;
        self.blocking(move |node| upkeep::evict(node, &blobs).map(|()| Empty {})).await
    }

    async fn merge_layers(&self, request: Request<wire::Blobs>) -> Answer<wire::Blob> {
        let layers = BlobId::parse_all(request.into_inner().ids)?;
        self.blocking(move |node| upkeep::merge(node, &layers)).await
    }

    async fn list_blobs(&self, _: Request<Empty>) -> Answer<wire::Inventory> {
        self.blocking(|node| Ok(upkeep::inventory(node))).await
    }

    async fn delete_blobs(&self, request: Request<wire::Blobs>) -> Answer<Empty> {
        let blobs = BlobId::parse_all(request.into_inner().ids)?;
        self.blocking(move |node| upkeep::delete(node, blobs).map(|()| Empty {})).await
    }

    async fn mark_remote(&self, request: Request<wire::SizedBlobs>) -> Answer<Empty> {
        let sized = |blob: wire::Blob| Ok((blob.id.try_into()?, blob.bytes));
        let blobs = request.into_inner().blobs.into_iter().map(sized).collect::<Result<Vec<_>>>()?;
        self.blocking(move |node| node.site.store.mark_remote(&blobs).map(|()| Empty {})).await
    }

    async fn read_blob(&self, request: Request<wire::BlobRange>) -> Answer<wire::BlobData> {
        let wire::BlobRange { id, offset, length } = request.into_inner();
        self.blocking(move |node| node.site.store.read_range(&id.try_into()?, offset, length)).await
    }

    async fn measure_stack(&self, request: Request<wire::Blobs>) -> Answer<wire::Size> {
        let layers = stack(request.into_inner().ids)?;
        self.blocking(move |node| Ok(wire::Size { bytes: node.site.store.stack(&layers)?.size() })).await
    }

    async fn get_trace(&self, request: Request<wire::VmId>) -> Answer<wire::Chunks> {
        let trace = self.0.machine(&id_in(&request)?)?.trace.clone();
        let untraced = Error::Invalid { what: "a machine whose trace is asked for", rule: "one started with `trace`" };
        Ok(Response::new(trace.ok_or(untraced)?.chunks()))
    }
}
