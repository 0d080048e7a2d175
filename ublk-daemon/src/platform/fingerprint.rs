//! The hashes that say whether a snapshot, or a booted guest, still fits this host.

use std::fs::File;
use std::io;

use aenv_host::Version;
use aenv_proto::daemon::{Vmm, jail};
use sha2::{Digest as _, Sha256};

use crate::error::{Error, Result};
use crate::settings::Settings;

/// Raise this with any change to the devices that a VMM is given, here or in the server's drivers: it invalidates old
/// snapshots.
const DEVICE_MODEL: u32 = 3;

/// Hashes all that a restore depends on. Snapshots store the result, so a change to these bytes makes them unusable.
/// The patch version is left out, because a VMM's bug-fix releases restore each other's snapshots.
pub fn fingerprint(vmm: Vmm, Version(major, minor, _): Version, cpuinfo: &str) -> String {
    let name = match vmm {
        Vmm::Unspecified => "Unspecified",
        Vmm::Firecracker => "Firecracker",
        Vmm::QemuKvm => "QemuKvm",
        Vmm::QemuEmulated => "QemuEmulated",
    };
    let mut hash = Sha256::new_with_prefix(format!("{DEVICE_MODEL} {name} {major}.{minor}\n"));
    // Even an emulated guest depends on the host's CPU, for the rate of its clock.
    for key in ["model name", "flags"] {
        hash.update(cpuinfo.lines().find(|line| line.starts_with(key)).unwrap_or_default());
    }
    hex::encode(hash.finalize())
}

/// Hashes all that a boot depends on. A restore needs none of it, as a snapshot has its kernel and agent in its memory.
pub fn guest_fingerprint(settings: &Settings, boot_args: &str) -> Result<String> {
    let mut hash = Sha256::new_with_prefix(boot_args);
    for name in [jail::KERNEL, jail::INITRD] {
        let path = settings.guest_dir.join(name);
        File::open(&path)
            .and_then(|mut file| io::copy(&mut file, &mut hash))
            .map_err(|source| Error::GuestFiles { path, source })?;
    }
    Ok(hex::encode(hash.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprints_that_snapshots_store_do_not_change() {
        let cpuinfo = "processor\t: 0\nmodel name\t: Example\nflags\t\t: fpu sse\n\nmodel name\t: Second\n";
        for (vmm, expected) in [
            (Vmm::Firecracker, "e7c640a0818a2ec191c9aadc7c147948bf38d92400d2e836bc42cafdd5cddf19"),
            (Vmm::QemuKvm, "e802749a10cb96656ea8e3a3b319aad7f53d8bc550d8b1bcf996d7cf7adcfb05"),
            (Vmm::QemuEmulated, "22449ec2e94058faf2f12657524f3bd4fdcbc78335b6c15e5b1f471a23d8603c"),
        ] {
            for patch in [0, 7] {
                assert_eq!(fingerprint(vmm, Version(1, 16, patch), cpuinfo), expected);
            }
        }
    }
}
