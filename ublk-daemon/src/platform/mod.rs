//! Chooses the VMM and the disk front end, and records the reasons.

mod fingerprint;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use aenv_host::{Program, Version};
use aenv_proto::daemon::{Host, Vmm};

use self::fingerprint::{fingerprint, guest_fingerprint, released_fingerprints};
use crate::error::{Context, Error, Result};
use crate::settings::{DiskChoice, Settings, VmmChoice};

pub struct Platform {
    pub vmm: Vmm,
    pub program: Program,
    pub ublk: bool,
    pub zero_copy: bool,
    pub guest_dir: PathBuf,
    pub description: Host,
}

impl Platform {
    pub fn probe(settings: &Settings, has_zero_copy: impl FnOnce() -> bool) -> Result<Self> {
        aenv_host::kernel()?;
        aenv_host::fuse()?;
        aenv_host::tun()?;
        let (vmm, program, vmm_reason) = choose_vmm(settings)?;
        let zero_copy = settings.zero_copy && has_zero_copy();
        let is_safe = if settings.disks == DiskChoice::Ublk { Ok(()) } else { aenv_host::ublk_is_safe() };
        let (ublk, disks_reason) = match (settings.disks, aenv_host::ublk().and(is_safe)) {
            (DiskChoice::Fuse, _) => (false, "it was asked for".to_owned()),
            (_, Ok(())) => (true, format!("the kernel has it; zero copy is {}", if zero_copy { "on" } else { "off" })),
            (DiskChoice::Auto, Err(lack)) => (false, format!("there is no ublk: {}", lack.found)),
            (DiskChoice::Ublk, Err(lack)) => return Err(lack.into()),
        };
        let mut boot_args = boot_args(vmm);
        // Before QEMU 8, CMPXCHG16B can leave garbage in the flags, which panics the kernel if an interrupt follows.
        if vmm == Vmm::QemuEmulated && program.version < Version(8, 0, 0) {
            boot_args += " clearcpuid=cx16";
        }
        let guest_fingerprint = guest_fingerprint(settings, &boot_args)?;
        if vmm == Vmm::QemuEmulated {
            boot_args += &format!(" tsc_early_khz={}", tsc_khz());
        }
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").context(|| "read /proc/cpuinfo")?;
        let features = if vmm == Vmm::QemuEmulated { Vec::new() } else { aenv_host::kvm_features()? };
        let description = Host {
            vmm: vmm.into(),
            vmm_version: program.version.to_string(),
            vmm_reason,
            disks: if ublk { "ublk" } else { "fuse" }.to_owned(),
            disks_reason,
            fingerprint: fingerprint(vmm, program.version, &cpuinfo, &features),
            released_fingerprints: released_fingerprints(vmm, program.version, &cpuinfo),
            guest_fingerprint,
            boot_args,
        };
        Ok(Self { vmm, program, ublk, zero_copy, guest_dir: settings.guest_dir.clone(), description })
    }

    /// Whether a guest's memory may still be patched once the VMM has mapped it. Firecracker has loaded its devices by
    /// then, and this version is known not to have looked at their queues.
    pub fn allows_patches(&self) -> bool {
        self.vmm != Vmm::Firecracker || matches!(self.program.version, Version(1, 16, _))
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
        // Emulation does not speculate, and its time stamp counter is the host's. It caches translated code by address,
        // so with randomised addresses each command would be translated anew, and take more than twice as long.
        Vmm::QemuEmulated => "reboot=t mitigations=off tsc=reliable norandmaps",
        _ => "reboot=t",
    };
    format!("console=ttyS0 loglevel=3 panic=-1 pci=off no_timer_check swiotlb=noforce cryptomgr.notests {particular}")
}

/// Measures the rate of the host's time stamp counter, which an emulated guest reads as its own. Left to measure it
/// against an emulated timer, a guest on a busy host gets a clock that drifts, or fails and hangs.
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // The shortest of many tries is the one that was not interrupted between its two clocks.
    let reading = || {
        let tries = (0..100).map(|_| (ticks(), Instant::now(), ticks()));
        tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("there are tries")
    };
    let (first, began, _) = reading();
    std::thread::sleep(Duration::from_millis(100));
    let (last, ended, _) = reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (ended - began).as_nanos()
}
