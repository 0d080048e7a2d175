//! The daemon's flags, and where things are in its folders.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use sha2::{Digest, Sha256};

use crate::ids::VmId;

#[derive(Args, Debug, Clone)]
pub struct Folders {
    /// Layers and writable disks. Only root may enter it.
    #[arg(long, env = "AENV_DAEMON_STATE_DIR", default_value = "/var/lib/aenv/daemon", value_parser = absolute)]
    pub state_dir: PathBuf,
    /// Sockets, jails and the FUSE mount.
    #[arg(long, env = "AENV_RUN_DIR", default_value = "/run/aenv", value_parser = absolute)]
    pub run_dir: PathBuf,
}

#[derive(Args, Debug)]
pub struct Settings {
    #[command(flatten)]
    pub folders: Folders,
    /// Holds the guests' kernel (vmlinux) and initramfs (initrd).
    #[arg(long, env = "AENV_GUEST_DIR", default_value = "/var/lib/aenv/guest", value_parser = absolute)]
    pub guest_dir: PathBuf,
    /// Holds firecracker and jailer.
    #[arg(long, env = "AENV_FIRECRACKER_DIR", default_value = aenv_host::FIRECRACKER_DIR, value_parser = absolute)]
    pub firecracker_dir: PathBuf,
    /// The account that aenv-server runs as. No other, root aside, may use the sockets.
    #[arg(long, env = "AENV_USER", default_value = "aenv")]
    pub server_user: String,
    #[arg(long, env = "AENV_VMM", value_enum, default_value_t = VmmChoice::Auto)]
    pub vmm: VmmChoice,
    /// Let QEMU emulate the CPU where KVM does not work. That is slow, and no security boundary.
    #[arg(long, env = "AENV_ALLOW_EMULATION")]
    pub allow_emulation: bool,
    #[arg(long, env = "AENV_DISKS", value_enum, default_value_t = DiskChoice::Auto)]
    pub disks: DiskChoice,
    /// Use ublk's zero copy where the kernel has it, which is from Linux 6.16 on.
    #[arg(long, env = "AENV_ZERO_COPY", default_value_t = true, action = clap::ArgAction::Set)]
    pub zero_copy: bool,
    /// The first of 65,536 user and group ids for VMMs. No account may use them.
    #[arg(long, env = "AENV_FIRST_UID", default_value_t = 0x7000_0000,
          value_parser = clap::value_parser!(u32).range(0x1_0000..=0x7ffe_0000))]
    pub first_uid: u32,
    /// The most disk space, in MiB, that chunks of remote layers and memory images may take.
    #[arg(long, env = "AENV_CACHE_MB", default_value_t = 51_200, value_parser = clap::value_parser!(u64).range(1..=1 << 24))]
    pub cache_mb: u64,
    /// How many seconds a read waits for a chunk. After that its sandbox ends.
    #[arg(long, env = "AENV_FETCH_TIMEOUT", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub fetch_timeout: u64,
    /// A folder that gets the last output of each VM that has printed anything or ended unasked. Nothing empties it.
    #[arg(long, env = "AENV_CONSOLE_DIR", value_parser = absolute)]
    pub console_dir: Option<PathBuf>,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum VmmChoice {
    /// Firecracker if it is installed and KVM works, else QEMU.
    Auto,
    Firecracker,
    Qemu,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskChoice {
    /// ublk if the kernel has it and is not known to crash with it, else FUSE.
    Auto,
    Ublk,
    Fuse,
}

fn absolute(path: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(path)
}

impl Folders {
    /// The folder of layers and device states.
    pub fn store(&self) -> PathBuf {
        self.state_dir.join("store")
    }

    /// The folder of cached chunks of remote blobs.
    pub fn cache(&self) -> PathBuf {
        self.state_dir.join("cache")
    }

    /// The folder with a subfolder per VM, which holds the writable top layers of its disks.
    pub fn tops(&self) -> PathBuf {
        self.state_dir.join("tops")
    }

    /// A disk has a new writable top after each capture, in the folder with the next number.
    pub fn top(&self, id: &VmId, disk: usize, number: u64) -> PathBuf {
        self.tops().join(id.as_str()).join(format!("{disk}-{number}"))
    }

    /// The folder that only root may enter, because the views below it are open to whoever reaches them.
    pub fn private(&self) -> PathBuf {
        self.run_dir.join("private")
    }

    /// The FUSE mount.
    pub fn views(&self) -> PathBuf {
        self.private().join("views")
    }

    /// A tmpfs with a folder per VM. It is a mount of our own, as `/run` forbids device nodes and programs.
    pub fn vms(&self) -> PathBuf {
        self.private().join("machines")
    }

    /// The folder with a file for each of this node's ublk devices, which holds the id of the device's VM.
    pub fn devices(&self) -> PathBuf {
        self.private().join("devices")
    }

    /// The name that distinguishes this node's cgroup and udev rule from those of another node on the same host.
    pub fn node_name(&self) -> String {
        format!("aenv-{}", hex::encode(&Sha256::digest(self.run_dir.as_os_str().as_encoded_bytes())[..4]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An upgraded daemon finds the data and the running guests of the previous one by these names.
    #[test]
    fn the_names_on_disk_do_not_change() {
        let folders = Folders { state_dir: "/state".into(), run_dir: "/run/aenv".into() };
        for (path, expected) in [
            (folders.store(), "/state/store"),
            (folders.cache(), "/state/cache"),
            (folders.top(&VmId::parse("abc").unwrap(), 1, 2), "/state/tops/abc/1-2"),
            (folders.views(), "/run/aenv/private/views"),
            (folders.vms(), "/run/aenv/private/machines"),
            (folders.devices(), "/run/aenv/private/devices"),
        ] {
            assert_eq!(path, PathBuf::from(expected));
        }
        assert_eq!(folders.node_name(), "aenv-db8ac991");
    }
}
