//! The gRPC service `Daemon`, which validates each request and passes it to the VMs or the store.

use std::sync::Arc;

use aenv_proto::daemon::daemon_server::Daemon;
use aenv_proto::daemon::{self as wire, Empty, MAX_DRIVES};
use tonic::{Request, Response};

use super::status::{RpcResult, blocking};
use crate::error::{Error, Result};
use crate::ids::{BlobId, VmId};
use crate::vm::record::{DiskRecord, MAX_LAYERS, Spec, Start};
use crate::vm::{Vm, VmManager, capture_space, maintenance};

pub struct Service(pub Arc<VmManager>);

impl Service {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&VmManager) -> Result<T> + Send + 'static,
    ) -> RpcResult<T> {
        let manager = self.0.clone();
        blocking(move || work(&manager)).await
    }
}

fn id_in(request: &Request<wire::VmId>) -> Result<VmId> {
    Ok(VmId::parse(&request.get_ref().id)?)
}

fn require(holds: bool, what: &'static str, rule: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid { what, rule }) }
}

fn stack(layers: Vec<String>) -> Result<Vec<BlobId>> {
    require(layers.len() <= MAX_LAYERS, "a stack", "of at most 255 layers")?;
    Ok(BlobId::parse_all(layers)?)
}

fn disk_in(wire::Drive { size_mib, layers, read_only }: wire::Drive) -> Result<DiskRecord> {
    require((1..=1 << 20).contains(&size_mib), "a drive's size", "from 1 MiB to 1 TiB")?;
    Ok(DiskRecord { size_mib, read_only, layers: stack(layers)?, top: 0, ublk_device: None })
}

fn spec_in(request: wire::StartVmRequest, host: &wire::Host) -> Result<Spec> {
    require((1..=32).contains(&request.cpu_count), "the CPU count", "from 1 to 32")?;
    require((128..=1 << 20).contains(&request.memory_mib), "the memory size", "from 128 MiB to 1 TiB")?;
    require((16..=1 << 20).contains(&request.disk_mib), "the disk size", "from 16 MiB to 1 TiB")?;
    require(request.drives.len() <= MAX_DRIVES, "the number of drives", "at most 8")?;
    let start = match request.snapshot {
        None => Start::Boot { standby: request.standby },
        Some(snapshot) if !host.can_restore(&snapshot.fingerprint) => return Err(Error::ForeignSnapshot),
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
    async fn describe(&self, _: Request<Empty>) -> RpcResult<wire::Host> {
        Ok(Response::new(self.0.platform.description.clone()))
    }

    async fn prepare_vm(&self, request: Request<wire::StartVmRequest>) -> RpcResult<Empty> {
        let id = VmId::parse(&request.get_ref().id)?;
        let spec = spec_in(request.into_inner(), &self.0.platform.description)?;
        self.blocking(move |manager| manager.prepare(&id, &spec).map(|()| Empty {})).await
    }

    async fn start_vm(&self, request: Request<wire::StartVmRequest>) -> RpcResult<wire::Started> {
        let id = VmId::parse(&request.get_ref().id)?;
        let spec = spec_in(request.into_inner(), &self.0.platform.description)?;
        self.blocking(move |manager| {
            if spec.trace {
                // A staged top layer changes its layout when it is stored, and the trace must name the final chunks.
                maintenance::store(manager, &spec.blobs())?;
            }
            let vm = manager.start(&id, &spec)?;
            Ok(wire::Started { needs_patch: vm.needs_patch(), tap: vm.slot.tap().to_owned() })
        })
        .await
    }

    async fn patch_memory(&self, request: Request<wire::VmId>) -> RpcResult<Empty> {
        let vm = self.0.vm(&id_in(&request)?)?;
        self.blocking(move |manager| vm.patch_memory(manager.platform.vmm).map(|()| Empty {})).await
    }

    async fn take_slot(&self, request: Request<wire::VmId>) -> RpcResult<Empty> {
        let vm = self.0.vm(&id_in(&request)?)?;
        blocking(move || vm.slot.take().map(|()| Empty {})).await
    }

    async fn wait_vm(&self, request: Request<wire::VmId>) -> RpcResult<wire::Console> {
        let vm = self.0.vm(&id_in(&request)?)?;
        vm.ended().await;
        Ok(Response::new(vm.exit_report()))
    }

    async fn destroy_vm(&self, request: Request<wire::VmId>) -> RpcResult<wire::Console> {
        let id = id_in(&request)?;
        self.blocking(move |manager| manager.destroy(&id)).await
    }

    async fn list_vms(&self, _: Request<Empty>) -> RpcResult<wire::VmList> {
        Ok(Response::new(wire::VmList { ids: self.0.ids() }))
    }

    async fn measure_vms(&self, _: Request<Empty>) -> RpcResult<wire::Loads> {
        let load = |vm: &Arc<Vm>| Some((vm.id.to_string(), vm.domain.cgroup.load()?));
        self.blocking(move |manager| Ok(wire::Loads { vms: manager.vms().iter().filter_map(load).collect() })).await
    }

    async fn prepare_capture(&self, request: Request<wire::VmId>) -> RpcResult<wire::PreparedCapture> {
        let vm = self.0.vm(&id_in(&request)?)?;
        self.blocking(move |manager| vm.prepare_capture(&manager.context, manager.platform.vmm)).await
    }

    async fn measure_capture_space(&self, _: Request<Empty>) -> RpcResult<wire::Size> {
        self.blocking(|manager| Ok(wire::Size { bytes: capture_space(&manager.context, manager.platform.vmm)? })).await
    }

    async fn discard_saved_pages(&self, request: Request<wire::VmId>) -> RpcResult<Empty> {
        let vm = self.0.vm(&id_in(&request)?)?;
        blocking(move || vm.discard_saved_pages().map(|()| Empty {})).await
    }

    async fn capture(&self, request: Request<wire::CaptureRequest>) -> RpcResult<wire::Captured> {
        let wire::CaptureRequest { id, memory } = request.into_inner();
        let vm = self.0.vm(&VmId::parse(&id)?)?;
        self.blocking(move |manager| vm.capture(&manager.context, &manager.platform, memory)).await
    }

    async fn collect_state(&self, request: Request<wire::VmId>) -> RpcResult<wire::Blob> {
        let vm = self.0.vm(&id_in(&request)?)?;
        self.blocking(move |manager| vm.collect_state(&manager.context)).await
    }

    async fn store_blobs(&self, request: Request<wire::Blobs>) -> RpcResult<Empty> {
        let blobs = BlobId::parse_all(request.into_inner().ids)?;
        self.blocking(move |manager| maintenance::store(manager, &blobs).map(|()| Empty {})).await
    }

    async fn evict_blobs(&self, request: Request<wire::Blobs>) -> RpcResult<Empty> {
        let blobs = BlobId::parse_all(request.into_inner().ids)?;
        self.blocking(move |manager| maintenance::evict(manager, &blobs).map(|()| Empty {})).await
    }

    async fn merge_layers(&self, request: Request<wire::Blobs>) -> RpcResult<wire::Blob> {
        let layers = BlobId::parse_all(request.into_inner().ids)?;
        self.blocking(move |manager| maintenance::merge(manager, &layers)).await
    }

    async fn list_blobs(&self, _: Request<Empty>) -> RpcResult<wire::Inventory> {
        self.blocking(|manager| Ok(maintenance::inventory(manager))).await
    }

    async fn delete_blobs(&self, request: Request<wire::Blobs>) -> RpcResult<Empty> {
        let blobs = BlobId::parse_all(request.into_inner().ids)?;
        self.blocking(move |manager| maintenance::delete(manager, blobs).map(|()| Empty {})).await
    }

    async fn mark_remote(&self, request: Request<wire::SizedBlobs>) -> RpcResult<Empty> {
        let sized = |blob: wire::Blob| Ok((blob.id.try_into()?, blob.bytes));
        let blobs = request.into_inner().blobs.into_iter().map(sized).collect::<Result<Vec<_>>>()?;
        self.blocking(move |manager| manager.context.store.mark_remote(&blobs).map(|()| Empty {})).await
    }

    async fn read_blob(&self, request: Request<wire::BlobRange>) -> RpcResult<wire::BlobData> {
        let wire::BlobRange { id, offset, length } = request.into_inner();
        self.blocking(move |manager| manager.context.store.read_range(&id.try_into()?, offset, length)).await
    }

    async fn measure_stack(&self, request: Request<wire::Blobs>) -> RpcResult<wire::Size> {
        let layers = stack(request.into_inner().ids)?;
        self.blocking(move |manager| Ok(wire::Size { bytes: manager.context.store.stack(&layers)?.size() })).await
    }

    async fn get_trace(&self, request: Request<wire::VmId>) -> RpcResult<wire::Chunks> {
        let trace = self.0.vm(&id_in(&request)?)?.trace.clone();
        let untraced = Error::Invalid { what: "a VM whose trace is asked for", rule: "one started with `trace`" };
        Ok(Response::new(trace.ok_or(untraced)?.chunks()))
    }
}
