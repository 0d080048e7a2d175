//! Checks whether KVM can run guests. `/dev/kvm` can open even on a host where it cannot.

use std::fs;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit};

use crate::{UnmetRequirement, Version, kernel, unmet};

const REMEDY: &str = "use bare metal or a VM with nested virtualization, and load kvm_intel or kvm_amd";
/// The limit is generous, because the host may be loaded and its own CPU may be emulated.
const TRIAL_LIMIT: Duration = Duration::from_secs(10);

/// Checks KVM by running a guest of one instruction.
pub fn kvm() -> Result<(), UnmetRequirement> {
    // PVM would pass the trial, and then fail a stock kernel some seconds into its boot.
    if Path::new("/sys/module/kvm_pvm").exists() {
        return Err(unmet("/dev/kvm is backed by PVM, which cannot run a stock guest kernel", REMEDY));
    }
    let (done, outcome) = mpsc::channel();
    std::thread::spawn(move || done.send(trial()));
    match outcome.recv_timeout(TRIAL_LIMIT) {
        Ok(Ok(true)) => Ok(()),
        Ok(Ok(false)) => Err(unmet("KVM failed to run a trial guest", REMEDY)),
        Ok(Err(error)) if error.errno() == rustix::io::Errno::ACCESS.raw_os_error() => {
            Err(unmet("this user may not open /dev/kvm", "run as root"))
        }
        Ok(Err(error)) => Err(unmet(format!("/dev/kvm does not work: {error}"), REMEDY)),
        Err(_) => Err(unmet("a trial guest on KVM never finished", REMEDY)),
    }
}

/// Returns the CPUID registers whose bits say which features KVM offers to guests. Snapshots store them in this order,
/// so a further register goes at the end.
pub fn kvm_features() -> Result<Vec<u32>, UnmetRequirement> {
    let offered = Kvm::new().and_then(|kvm| kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES));
    let offered = offered.map_err(|error| unmet(format!("KVM does not tell its CPU features: {error}"), REMEDY))?;
    let leaf = |function, index| {
        let found = offered.as_slice().iter().find(|entry| (entry.function, entry.index) == (function, index));
        found.copied().unwrap_or_default()
    };
    let (basic, structured, more) = (leaf(1, 0), leaf(7, 0), leaf(7, 1));
    let (saved_state, saving, extended) = (leaf(0xd, 0), leaf(0xd, 1), leaf(0x8000_0001, 0));
    Ok([
        &[basic.ecx, basic.edx][..],
        &[structured.ebx, structured.ecx, structured.edx, more.eax, more.edx],
        &[saved_state.eax, saved_state.edx, saving.eax],
        &[extended.ecx, extended.edx, leaf(0x8000_0008, 0).ebx],
    ]
    .concat())
}

/// Before Linux 6.13, KVM moves a worker thread into the cgroup of each new VM, which takes some milliseconds unless
/// cgroups are tuned for that. A host that has turned the worker off needs no tuning.
pub fn kvm_start_speed() -> Result<(), UnmetRequirement> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    if kernel()? >= Version(6, 13, 0)
        || read("/proc/self/mounts").contains("favordynmods")
        || read("/sys/module/kvm/parameters/nx_huge_pages").starts_with("never")
    {
        return Ok(());
    }
    let remedy = match read("/sys/devices/system/cpu/vulnerabilities/itlb_multihit").starts_with("Not affected") {
        true => "boot with kvm.nx_huge_pages=never, or run `mount -o remount,favordynmods /sys/fs/cgroup`",
        false => "run `mount -o remount,favordynmods /sys/fs/cgroup`",
    };
    Err(unmet("each start of a VM waits for KVM to move a thread between cgroups", remedy))
}

fn trial() -> Result<bool, kvm_ioctls::Error> {
    const HLT: u8 = 0xf4;
    #[repr(align(4096))]
    struct Page([u8; 4096]);
    let mut page = Box::new(Page([HLT; 4096]));

    let vm = Kvm::new()?.create_vm()?;
    // Intel CPUs without unrestricted guests need this for real mode.
    vm.set_tss_address(0xfffb_d000)?;
    let region = kvm_userspace_memory_region {
        memory_size: 4096,
        userspace_addr: page.0.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: the page is aligned, is the only region, and is dropped after the VM, which is declared later.
    unsafe { vm.set_user_memory_region(region)? };
    let mut cpu = vm.create_vcpu(0)?;
    let mut segments = cpu.get_sregs()?;
    (segments.cs.base, segments.cs.selector) = (0, 0);
    cpu.set_sregs(&segments)?;
    cpu.set_regs(&kvm_bindings::kvm_regs { rflags: 2, ..Default::default() })?;
    Ok(matches!(cpu.run()?, VcpuExit::Hlt))
}
