//! The contract between a node and the agent in its guests.
//!
//! The agent serves HTTP/1.1 on [`CONTROL_PORT`], to [`HOST_ADDRESS`] only. Success is 204; a failure carries its
//! reason as plain text.
//!
//! | Route | Body | Guest | Effect |
//! |---|---|---|---|
//! | `GET /health` | | any | Answers once every port is listening |
//! | `POST /wake` | [`Wake`] | standby | Closes the port, which opens again once the guest has its role |
//! | `POST /prepare` | [`ImageSettings`] | sandbox | Warms the guest up for its template's snapshot |
//! | `POST /image` | [`ImageSettings`] | sandbox | Takes the image's settings, with no warm-up |
//! | `POST /identity` | [`Identity`] | sandbox | Turns a restored snapshot into one particular sandbox |
//! | `POST /resume` | [`Clock`] | sandbox | Sets the wall clock of a restored guest that stays the same sandbox |
//! | `POST /clock` | [`Clock`] | sandbox | Sets the wall clock |
//! | `POST /catch-up` | [`Lag`] | sandbox | Moves the wall clock forward |
//! | `POST /hang-up` | | sandbox | Resets the established TCP connections to the outside, whose peers are gone. Answers whether volumes are mounted, as `true` or `false` |
//! | `POST /trust` | [`Trust`] | sandbox | Makes the guest's programs trust a certificate authority |
//! | `POST /volumes` | a list of [`VolumeMount`] | sandbox | Makes these the mounted volumes, and unmounts others |
//! | `GET /usage` | | sandbox | Answers 200 with [`Usage`] |
//! | `GET /log` | | sandbox | Answers 200 with the newest [`LogLine`]s as a list, oldest first |
//! | `POST /sync` | | sandbox | Writes the guest's caches to its disk |
//! | `POST /trim` | | sandbox | Frees the page cache, if that has grown much since `/prepare` or the last time |
//! | `POST /exercise` | | sandbox | Does what sandboxes do first, so that the host sees what that reads |
//! | `GET /programs` | | sandbox | Answers 200 with the number of processes, not counting the agent's own |
//! | `POST /rehearse` | | sandbox | Runs a command that leaves no trace, so that the pages of the next one are mapped |
//! | `POST /run` | [`Run`] | sandbox | Answers 200 with a line of JSON for each [`RunEvent`] |
//! | `POST /account` | a name, as JSON | sandbox | Adds an account with a home, unless the image has one of that name |
//! | `POST /freeze` | | sandbox | Leaves the root disk clean and unchanging until the next of the two above |
//! | `POST /format` | | builder | Makes an empty file system on the root disk |
//! | `POST /layer` | an uncompressed OCI layer | builder | Applies it, and leaves the disk unmounted and flushed. Answers 200 with [`LayerOutcome`] |
//! | `POST /edit` | a line with an [`Edit`], then any tar that it copies from | builder | Makes that change, and leaves the disk unmounted and flushed |
//!
//! `/identity` and `/resume` also end the connections that are older than their own, whose peers are gone.
//!
//! An agent lives on in the snapshots of its guest, so a node must go on speaking to the agents of earlier releases.
//! Those ignore fields that they do not know, so each answer gives the agent's [`Protocol`].
//!
//! [`TUNNEL_PORT`] reaches servers that listen on the guest's loopback only. The host sends a port as two big-endian
//! bytes. The agent answers [`TUNNEL_OPEN`] and copies bytes both ways, or closes the connection.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};

/// Every guest has this address, in a network namespace of its own, so a snapshot restores anywhere.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 2);
/// The agent's own address, in a namespace that the workload's firewall, routes and links have no part in. The node
/// reaches the [`AGENT_PORTS`] there, and volumes and reports come from it.
pub const AGENT_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 6);
/// The other end of the guest's link. It exists only inside the guest's network slot.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 1);
/// The guests' name server. Like all outside addresses, it is reached by a default route through [`HOST_ADDRESS`].
pub const DNS_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 53);
/// Serves [`crate::volume`] on TCP port [`VOLUMES_PORT`], and on the same port NFS 3 for the first release's agents.
pub const VOLUMES_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 49);
pub const VOLUMES_PORT: u16 = 2049;
/// When its kernel kills a process for lack of memory, the agent sends a datagram here that says so in words.
pub const OUT_OF_MEMORY_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 19, 255, 50), 49986);
pub const PREFIX_LENGTH: u8 = 30;
pub const GUEST_MAC: &str = "06:00:c6:13:ff:02";
pub const AGENT_MAC: &str = "06:00:c6:13:ff:06";
pub const HOST_MAC: &str = "06:00:c6:13:ff:01";

/// E2B's process and file protocols.
pub const ENVD_PORT: u16 = 49983;
pub const CONTROL_PORT: u16 = 49984;
pub const TUNNEL_PORT: u16 = 49985;
pub const INTERPRETER_PORT: u16 = 49999;
/// The agent's ports. The envd and interpreter ports also listen in the workload's network namespace.
pub const AGENT_PORTS: [u16; 4] = [ENVD_PORT, CONTROL_PORT, TUNNEL_PORT, INTERPRETER_PORT];

pub const TUNNEL_OPEN: u8 = 1;

/// Every guest has a static bash here, whatever its image.
pub const OWN_BASH: &str = "/.aenv/bash";

/// The version of E2B's envd whose behaviour the agent has. SDKs switch features on by it.
pub const ENVD_VERSION: &str = "0.6.13";

/// The header in which each answer of a sandbox's control port gives the agent's [`Protocol`].
pub const PROTOCOL_HEADER: &str = "aenv-protocol";

/// The level of this contract that an agent speaks.
///
/// | Level | Adds |
/// |---|---|
/// | 2 | The workload's PID namespace, [`AGENT_ADDRESS`], volumes through FUSE, [`OFFSET_HEADER`], the interpreter's token, and reports of kills for memory |
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Protocol(pub u32);

impl Protocol {
    /// The level of the first release, whose agents and records name no level.
    pub const RELEASED: Self = Self(1);
    pub const CURRENT: Self = Self(2);

    /// Where the node reaches `port` of a guest whose agent has this level.
    pub fn address_of(self, port: u16) -> SocketAddrV4 {
        let is_agents = self > Self::RELEASED && AGENT_PORTS.contains(&port);
        SocketAddrV4::new(if is_agents { AGENT_ADDRESS } else { GUEST_ADDRESS }, port)
    }
}

impl Default for Protocol {
    fn default() -> Self {
        Self::RELEASED
    }
}

/// On [`ENVD_PORT`], how many bytes of a command's output the client already has, or of its input the client has
/// already sent. An agent that honours it on a stream repeats it in its answer.
pub const OFFSET_HEADER: &str = "aenv-offset";

/// On the kernel command line of a guest that waits for a [`Wake`] before it touches a disk. A snapshot of it can be
/// restored over any disks of the same sizes, so that no image needs a boot of its own.
pub const STANDBY_FLAG: &str = "aenv.standby";

#[derive(Clone, Serialize, Deserialize)]
pub struct Wake {
    pub role: Role,
    pub clock: Clock,
    pub entropy: [u8; 32],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Sandbox,
    /// It changes an image's files instead of running it, and so adds none of what a running guest needs.
    Builder,
}

/// What a template's image says about its commands.
///
/// Manifests store it, and the cache keys of builds hash it. So a new field must be left out when it has its default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageSettings {
    pub env: BTreeMap<String, String>,
    /// A name or uid, with an optional `:group`. `None` means `user`.
    pub user: Option<String>,
    /// `None` means the acting user's home.
    pub workdir: Option<String>,
    /// Start the default Python context, and answer only once it is warm.
    pub interpreter: bool,
    /// Where `/dev/vdb` and on are mounted, if they are. One that the host made read-only is mounted so.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Option<String>>,
    /// The folders that the image declares as volumes. As in a container, they exist even if no layer has them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub volumes: BTreeSet<String>,
}

/// A command, with the variables, user and working directory of the last `/image` or `/prepare`. It may hold secrets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub command: Command,
    /// The user to run as. `None` means the default user.
    pub user: Option<String>,
    pub kind: RunKind,
    /// Further variables, which override the image's.
    pub variables: BTreeMap<String, String>,
    /// These are mounted in order for as long as a step runs, and leave nothing on the root disk.
    pub mounts: Vec<StepMount>,
}

impl Run {
    pub fn new(command: Command, kind: RunKind) -> Self {
        Self { command, user: None, kind, variables: BTreeMap::new(), mounts: Vec::new() }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Command {
    /// Text that runs as an SDK's command does.
    Script(String),
    /// A program and its arguments, which run as under Docker: with no shell and no login files.
    Program(Vec<String>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StepMount {
    /// Relative to the working directory.
    pub target: String,
    pub source: MountSource,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum MountSource {
    /// A path on the next drive that no earlier mount has taken. With `create`, a missing one is made as a folder.
    Drive {
        path: String,
        is_writable: bool,
        create: Option<Ownership>,
    },
    Tmpfs {
        bytes: Option<u64>,
    },
    /// A read-only file that is only ever in memory.
    File {
        text: String,
        ownership: Ownership,
    },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunKind {
    /// All processes that it leaves behind are killed when it exits.
    Step,
    /// It lives on when the host hangs up, and its output is then thrown away.
    Start,
    /// It finds the tools that E2B's stock ready commands call even if the image lacks them.
    Ready,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum RunEvent {
    /// Standard output and error as one, in whole lines where those are at most 16 KiB.
    Output(String),
    /// The last event. A signal counts as 128 plus its number.
    Exit(i32),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Edit {
    /// The user and the working directory, as in [`ImageSettings`].
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// These accounts are added first, each with a home, unless the image has one of that name.
    pub accounts: Vec<String>,
    pub action: Option<EditAction>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum EditAction {
    /// Makes the working directory, for the user, if it is missing.
    MakeWorkdir,
    /// Copies files as a Dockerfile's COPY does.
    Copy(CopyFiles),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum CopySource {
    /// A path or a pattern among the tar's entries.
    Tar(String),
    /// Paths or patterns on the first drive. A pattern may match nothing.
    Drive(Vec<String>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CopyFiles {
    pub source: CopySource,
    /// Relative to the working directory.
    pub destination: String,
    /// A name or uid, with an optional `:group`. `None` means root.
    pub owner: Option<String>,
    /// Whether the files keep their sources' numeric owners when `owner` is `None`.
    pub keep_owners: bool,
    pub mode: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum LayerOutcome {
    Applied {
        inodes_used: u32,
        inodes: u32,
    },
    /// The file system ran out of blocks or inodes, as the text explains. The disk is unusable now.
    DiskFull(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub clock: Clock,
    /// Mixed into the kernel's random pool, which then reseeds.
    pub entropy: [u8; 32],
    pub hostname: String,
    /// From now on the envd port wants this in `X-Access-Token`. `None` leaves it open.
    pub access_token: Option<String>,
    /// Whether the interpreter runs code without that token.
    pub open_interpreter: bool,
    /// The sandbox's variables, which override the image's.
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Clock {
    pub unix_nanos: u64,
}

/// How long a guest's clock has stood still.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Lag {
    pub nanos: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Trust {
    /// The certificate in PEM. It replaces the one that an earlier call gave.
    pub certificate: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeMount {
    pub id: String,
    pub name: String,
    pub path: String,
    /// The node enforces it, whatever the guest makes of it.
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// The busy time since the boot, summed over the CPUs.
    pub cpu_busy_ticks: u64,
    pub cpu_total_ticks: u64,
    pub memory_total_bytes: u64,
    pub memory_used_bytes: u64,
    pub memory_cache_bytes: u64,
    pub disk_total_bytes: u64,
    pub disk_used_bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogLine {
    pub unix_nanos: u64,
    pub is_warning: bool,
    pub message: String,
    pub fields: BTreeMap<String, String>,
}
