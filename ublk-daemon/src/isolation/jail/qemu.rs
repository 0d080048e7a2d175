//! What QEMU needs in its jail, and its command line.

use std::fs;
use std::io;
use std::path::Path;

use aenv_host::Version;
use aenv_proto::daemon::Vmm;
use aenv_proto::daemon::jail::{self, API_SOCKET, INITRD, KERNEL, MEMORY};
use aenv_proto::guest::{GUEST_MAC, STANDBY_FLAG};

use super::launch::Bind;
use super::{DiskFile, Jail, Source, VmmConfig};
use crate::platform::Platform;

/// This CPU is x86-64-v2, which current Python wheels need. Emulated AVX is slower than the SSE code that programs fall
/// back to. Without `arat` the guest distrusts its timer, and ticks 250 times a second even when it is idle.
const EMULATED_CPU: &str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+pclmulqdq,+rdrand,+arat,-svm";

/// Older versions cannot map a file privately without opening it for writing.
pub fn opens_memory_for_writing(platform: &Platform) -> bool {
    platform.program.version < Version(8, 2, 0)
}

/// QEMU is linked dynamically and loads firmware, so it gets the host's `/usr`, read-only.
pub fn populate(jail: &Jail, platform: &Platform) -> io::Result<Bind> {
    for folder in ["usr", "dev", "dev/net"] {
        fs::create_dir(jail.root.join(folder))?;
        jail.chown_to_vmm(&jail.root.join(folder))?;
    }
    for name in ["lib", "lib64"] {
        std::os::unix::fs::symlink(Path::new("usr").join(name), jail.root.join(name))?;
    }
    let kvm = (platform.vmm == Vmm::QemuKvm).then_some("dev/kvm");
    for name in ["dev/null", "dev/urandom", "dev/net/tun"].into_iter().chain(kvm) {
        jail.copy_device(&Path::new("/").join(name), name)?;
    }
    Ok(Bind { source: "/usr".into(), name: "usr".to_owned(), writable: false })
}

fn disk_arguments(number: usize, file: &DiskFile, read_only: bool) -> String {
    let driver = match file {
        DiskFile::Device(_) => "host_device,cache.direct=on",
        DiskFile::View(_) => "file",
    };
    let (name, access) = (jail::disk(number), if read_only { "read-only=on" } else { "discard=unmap" });
    format!(
        "-blockdev node-name=disk{number},driver={driver},filename={name},locking=off,{access} \
         -device virtio-blk-device,id={name},drive=disk{number},werror=report,rerror=report"
    )
}

/// Devices take the 24 virtio-mmio transports in the order given, and the guest finds them in that order.
pub fn arguments(
    platform: &Platform,
    config: &VmmConfig,
    source: &Source,
    files: &[DiskFile],
    tap: &str,
) -> Vec<String> {
    let (accelerator, cpu) = match platform.vmm {
        Vmm::QemuKvm => ("kvm", "host,-svm,-vmx"),
        // With a thread per vCPU, one can run a stale translation of kernel code that another has patched.
        _ => ("tcg,thread=single,tb-size=128", EMULATED_CPU),
    };
    let sharing = match source {
        // A booted VM's memory is a file in the jail, which is then its saved image too.
        Source::Kernel => "share=on",
        _ if opens_memory_for_writing(platform) => "share=off",
        Source::Snapshot(_) | Source::Later => "share=off,readonly=on,rom=off",
    };
    let disk = |number: usize| disk_arguments(number, &files[number], config.read_only_disks[number]);
    let (root, drives) = (disk(0), (1..files.len()).map(disk).collect::<Vec<_>>().join(" "));
    // QEMU frees no page of a file that it cannot write to.
    let reporting = if opens_memory_for_writing(platform) { "on" } else { "off" };
    let &VmmConfig { cpu_count, memory_mib, standby, .. } = config;
    let common = format!(
        "-nodefaults -no-user-config -display none -no-reboot -S \
         -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny \
         -machine microvm,acpi=on,pcie=off,usb=off,rtc=on,memory-backend=ram,suppress-vmdesc=on \
         -global migration.send-configuration=off -global virtio-mmio.force-legacy=false \
         -accel {accelerator} -cpu {cpu} -smp {cpu_count} -m {memory_mib} \
         -object memory-backend-file,id=ram,size={memory_mib}M,mem-path={MEMORY},{sharing} \
         {root} \
         -netdev tap,id=net,ifname={tap},script=no,downscript=no \
         -device virtio-net-device,netdev=net,mac={GUEST_MAC} \
         -device virtio-balloon-device,deflate-on-oom=on,page-poison=off,free-page-reporting={reporting} \
         {drives} \
         -chardev stdio,id=console,signal=off -serial chardev:console \
         -qmp unix:{API_SOCKET},server=on,wait=off"
    );
    let mut arguments: Vec<String> = common.split_whitespace().map(str::to_owned).collect();
    match source {
        Source::Kernel => {
            let command_line =
                format!("{} {}", platform.description.boot_args, if standby { STANDBY_FLAG } else { "" });
            arguments.extend(["-kernel", KERNEL, "-initrd", INITRD, "-append", &command_line].map(str::to_owned));
        }
        Source::Snapshot(_) | Source::Later => arguments.extend(["-incoming", "defer"].map(str::to_owned)),
    }
    arguments
}
