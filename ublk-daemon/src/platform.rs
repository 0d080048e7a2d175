//! Chooses the VMM and the disk front end, and remembers why.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use aenv_host::Program;
use aenv_proto::daemon::{Host, Vmm, jail};
use sha2::{Digest as _, Sha256};

use crate::error::{Context, Error, Result};
use crate::names::Digest;
use crate::settings::{DiskChoice, Settings, VmmChoice};

/// Raise this with any change to the devices that a VMM is given, here or in the server's drivers: it makes old
/// snapshots unfit.
const DEVICE_MODEL: u32 = 1;

pub struct Platform {
    pub vmm: Vmm,
    pub program: Program,
    pub ublk: bool,
    pub guest_dir: PathBuf,
    pub description: Host,
}

impl Platform {
    pub fn probe(settings: &Settings) -> Result<Self> {
        aenv_host::kernel()?;
        aenv_host::fuse()?;
        aenv_host::tun()?;
        let (vmm, program, vmm_reason) = choose_vmm(settings)?;
        let (ublk, disks_reason) = match (settings.disks, aenv_host::ublk()) {
            (DiskChoice::Fuse, _) => (false, "it was asked for".to_owned()),
            (_, Ok(())) => (true, "the kernel has it".to_owned()),
            (DiskChoice::Auto, Err(lack)) => (false, format!("there is no ublk: {}", lack.found)),
            (DiskChoice::Ublk, Err(lack)) => return Err(lack.into()),
        };
        let boot_args = boot_args(vmm);
        let description = Host {
            vmm: vmm.into(),
            vmm_version: program.version.to_string(),
            vmm_reason,
            disks: if ublk { "ublk" } else { "fuse" }.to_owned(),
            disks_reason,
            fingerprint: fingerprint(settings, vmm, &program, &boot_args)?.to_string(),
            boot_args,
        };
        Ok(Self { vmm, program, ublk, guest_dir: settings.guest_dir.clone(), description })
    }
}

fn choose_vmm(settings: &Settings) -> Result<(Vmm, Program, String)> {
    if let Err(lack) = aenv_host::kvm() {
        return match settings.vmm {
            VmmChoice::Firecracker => Err(lack.into()),
            _ if settings.allow_emulation => Ok((Vmm::QemuEmulated, aenv_host::qemu()?, lack.found)),
            _ => Err(Error::NoKvm(lack)),
        };
    }
    let not_firecracker = match (settings.vmm, aenv_host::firecracker(&settings.firecracker_dir)) {
        (VmmChoice::Qemu, _) => "KVM works, and QEMU was asked for".to_owned(),
        (_, Ok(program)) => return Ok((Vmm::Firecracker, program, "KVM works".to_owned())),
        (VmmChoice::Auto, Err(lack)) => format!("KVM works, but there is no Firecracker: {}", lack.found),
        (VmmChoice::Firecracker, Err(lack)) => return Err(lack.into()),
    };
    Ok((Vmm::QemuKvm, aenv_host::qemu()?, not_firecracker))
}

/// A guest that panics or reboots ends its VMM. The rest leaves out probing for hardware that is not there.
fn boot_args(vmm: Vmm) -> String {
    let particular = match vmm {
        Vmm::Firecracker => "reboot=k i8042.noaux i8042.nomux i8042.dumbkbd",
        // Emulation does not speculate, and its time stamp counter is the host's.
        Vmm::QemuEmulated => "reboot=t mitigations=off tsc=reliable",
        _ => "reboot=t",
    };
    format!("console=ttyS0 quiet panic=-1 pci=off no_timer_check swiotlb=noforce cryptomgr.notests {particular}")
}

fn fingerprint(settings: &Settings, vmm: Vmm, program: &Program, boot_args: &str) -> Result<Digest> {
    let mut hash = Sha256::new_with_prefix(format!("{DEVICE_MODEL} {vmm:?} {} {boot_args}\n", program.version));
    // Even an emulated guest measures the host's clock rate once, at boot.
    let cpus = fs::read_to_string("/proc/cpuinfo").context(|| "read /proc/cpuinfo")?;
    for key in ["model name", "flags"] {
        hash.update(cpus.lines().find(|line| line.starts_with(key)).unwrap_or_default());
    }
    for name in [jail::KERNEL, jail::INITRD] {
        let path = settings.guest_dir.join(name);
        File::open(&path)
            .and_then(|mut file| io::copy(&mut file, &mut hash))
            .map_err(|source| Error::GuestFiles { path, source })?;
    }
    Ok(hash.into())
}
