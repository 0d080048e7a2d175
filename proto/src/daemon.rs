//! The daemon's sockets, and the names that a VMM sees in its jail.
//!
//! [`GRPC_SOCKET`] and [`SUPPLY_SOCKET`] serve `daemon.proto`. gRPC cannot carry descriptors, so [`DIAL_SOCKET`] hands
//! those out: a caller connects, sends one of the `DIAL_` bytes followed by an id, and shuts down its sending side. The
//! answer is one byte with a descriptor attached, or the reason as text.

tonic::include_proto!("aenv.daemon.v1");

pub const GRPC_SOCKET: &str = "daemon.sock";
pub const DIAL_SOCKET: &str = "dial.sock";
pub const SUPPLY_SOCKET: &str = "supply.sock";

/// The unit in which remote blobs are fetched and cached.
pub const CHUNK_BYTES: u64 = 64 << 10;
/// The most that one `ReadBlob` gives.
pub const MAX_READ_BYTES: u32 = 4 << 20;
/// How many blobs are written to the disk at once while nobody waits for them. One alone cannot keep a fast disk busy.
pub const BLOBS_STORED_AT_ONCE: usize = 8;
/// The most drives that a VM has besides its root disk.
pub const MAX_DRIVES: usize = 8;

/// The tun device that has a network slot's default route.
pub const TUN: &str = "tun0";

/// Asks for an unconnected, non-blocking TCP socket that lives in the VM's network namespace.
pub const DIAL_GUEST: u8 = b'g';
/// Asks for the slot's [`TUN`] device, non-blocking and with a `virtio_net_hdr` before each packet.
pub const DIAL_EGRESS: u8 = b'o';
/// Asks for a connection to the VMM's API.
pub const DIAL_VMM: u8 = b'v';
/// Asks for a stored blob's file, open for reading, to make a reflink from.
pub const DIAL_BLOB: u8 = b'b';

impl Host {
    /// Whether this host can restore memory that was saved with that [fingerprint](crate::fingerprint).
    pub fn can_restore(&self, saved: &str) -> bool {
        let is_known = || self.released_fingerprints.iter().any(|known| known == saved);
        crate::fingerprint::can_restore(&self.fingerprint, saved).unwrap_or_else(is_known)
    }
}

/// Names inside a jail, relative to its root, which is also the VMM's working directory.
pub mod jail {
    pub const API_SOCKET: &str = "api.sock";
    pub const KERNEL: &str = "vmlinux";
    pub const INITRD: &str = "initrd";
    pub const DISK: &str = "disk";
    /// The memory image to restore from, or the memory of a VM that QEMU booted.
    pub const MEMORY: &str = "memory";
    /// The device state to restore from.
    pub const STATE: &str = "state";
    /// Where Firecracker adds the pages that changed. The file goes only once they are in a layer.
    pub const SAVED_PAGES: &str = "saved-pages";
    pub const SAVED_STATE: &str = "saved-state";
    /// QEMU inherits the device state to restore from on this descriptor.
    pub const STATE_FD: i32 = 3;
    pub const TAP: &str = "tap0";
    /// A VM that joins a slot takes the tap that its predecessor does not have.
    pub const SECOND_TAP: &str = "tap1";

    /// The root disk has number 0.
    pub fn disk(number: usize) -> String {
        if number == 0 { DISK.to_owned() } else { format!("{DISK}{number}") }
    }
}
