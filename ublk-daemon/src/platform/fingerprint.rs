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

/// Describes all that a restore depends on. Snapshots store the result, so a change to these bytes makes them unusable.
/// Even an emulated guest depends on the model of the host's CPU, for the rate of its clock.
pub fn fingerprint(vmm: Vmm, version: Version, cpuinfo: &str, features: &[u32]) -> String {
    let model = ["vendor_id", "cpu family", "model\t", "model name"].map(|key| line(cpuinfo, key));
    aenv_proto::fingerprint::new(&hash(vmm, version, &model)[..32], features)
}

/// The first release hashed the flags of the host's CPU, to which a kernel update may add one. This returns its hash for
/// this host as it is, and for this host without any one of its flags.
pub fn released_fingerprints(vmm: Vmm, version: Version, cpuinfo: &str) -> Vec<String> {
    let (model, flags) = (line(cpuinfo, "model name"), Vec::from_iter(line(cpuinfo, "flags").split(' ')));
    let without = |index| [&flags[..index], flags.get(index + 1..).unwrap_or_default()].concat().join(" ");
    (1..=flags.len()).map(|index| hash(vmm, version, &[model, &without(index)])).collect()
}

fn line<'a>(cpuinfo: &'a str, key: &str) -> &'a str {
    cpuinfo.lines().find(|line| line.starts_with(key)).unwrap_or_default()
}

/// The patch version is left out, because a VMM's bug-fix releases restore each other's snapshots.
fn hash(vmm: Vmm, Version(major, minor, _): Version, cpu: &[&str]) -> String {
    let name = match vmm {
        Vmm::Unspecified => "Unspecified",
        Vmm::Firecracker => "Firecracker",
        Vmm::QemuKvm => "QemuKvm",
        Vmm::QemuEmulated => "QemuEmulated",
    };
    hex::encode(Sha256::digest(format!("{DEVICE_MODEL} {name} {major}.{minor}\n{}", cpu.concat())))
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
    use aenv_proto::daemon::Host;

    use super::*;

    const CPUINFO: &str = "processor\t: 0\nvendor_id\t: Maker\ncpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Example\n\
        flags\t\t: fpu sse\n\nmodel name\t: Second\n";

    fn host(vmm: Vmm, patch: u32, cpuinfo: &str) -> Host {
        let version = Version(1, 16, patch);
        let released_fingerprints = released_fingerprints(vmm, version, cpuinfo);
        Host { fingerprint: fingerprint(vmm, version, cpuinfo, &[5]), released_fingerprints, ..Host::default() }
    }

    #[test]
    fn the_fingerprint_that_snapshots_store_does_not_change_with_a_patch_or_a_kernel() {
        for (patch, cpuinfo) in [(0, CPUINFO), (7, &CPUINFO.replace("fpu", "fpu ibpb_exit_to_user"))] {
            assert_eq!(host(Vmm::Firecracker, patch, cpuinfo).fingerprint, "41da2e7e9cb4ac7f3d990ddc112c1bbe+00000005");
        }
    }

    #[test]
    fn the_first_releases_snapshots_restore_on_their_host_also_after_it_has_gained_a_flag() {
        for (vmm, released) in [
            (Vmm::Firecracker, "e7c640a0818a2ec191c9aadc7c147948bf38d92400d2e836bc42cafdd5cddf19"),
            (Vmm::QemuKvm, "e802749a10cb96656ea8e3a3b319aad7f53d8bc550d8b1bcf996d7cf7adcfb05"),
            (Vmm::QemuEmulated, "22449ec2e94058faf2f12657524f3bd4fdcbc78335b6c15e5b1f471a23d8603c"),
        ] {
            for (from, to, expected) in [
                ("fpu", "fpu", true),
                ("fpu", "fpu ibpb_exit_to_user", true),
                ("sse", "sse vmscape", true),
                (" sse", "", false),
                ("Example", "Other", false),
            ] {
                assert_eq!(host(vmm, 7, &CPUINFO.replace(from, to)).can_restore(released), expected, "{to}");
            }
        }
    }
}
