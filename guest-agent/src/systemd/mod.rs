//! Boots the image's systemd, if it has one, and with it the units that the image has enabled.

mod overrides;

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::mount::{MountFlags, mount_move};

use crate::error::{Context, OsError};
use crate::init::BUSYBOX;
use crate::sandbox::{Variables, lock};
use crate::system::run_tool;
use crate::workload::{Handover, IMAGE_INIT};

const SWITCH: &str = "AENV_SYSTEMD";
/// This is longer than the 90 seconds after which systemd gives up on a unit.
const BOOT_WAIT: Duration = Duration::from_secs(120);
const BOOT_POLL: Duration = Duration::from_millis(20);
/// The agent's cgroup. systemd takes over all processes in the root cgroup, and leaves other cgroups alone.
const AGENT_GROUP: &str = "/sys/fs/cgroup/aenv";
/// Where the new `/run` is filled.
const DRAFT: &str = "/dev/.run";

pub struct Systemd(Mutex<Option<Handover>>);

/// A guest whose files are ready for systemd.
pub struct Boot(Handover);

impl Systemd {
    pub fn new(handover: Handover) -> Self {
        Self(Mutex::new(Some(handover)))
    }

    /// Returns `None` unless systemd is still to be started. It replaces `/run`, so drives are mounted after it.
    pub fn prepare(&self, image_variables: &Variables) -> Result<Option<Boot>, OsError> {
        if !is_wanted(image_variables)? || !is_image_init() {
            return Ok(None);
        }
        let Some(handover) = lock(&self.0).take() else { return Ok(None) };
        move_run_to_memory()?;
        overrides::write().context("write systemd's settings to /run")?;
        give_machine_id().context("write /etc/machine-id")?;
        leave_root_group().context("give the agent a control group")?;
        Ok(Some(Boot(handover)))
    }
}

impl Boot {
    /// A unit that fails or never gets ready is the image's problem, and commands run all the same.
    pub fn run(self) -> Result<(), OsError> {
        self.0.request()?;
        let started = Instant::now();
        while fs::remove_file(overrides::BOOTED).is_err() {
            if started.elapsed() > BOOT_WAIT {
                eprintln!("aenv-guest-agent: systemd is still starting units after {BOOT_WAIT:?}");
                break;
            }
            std::thread::sleep(BOOT_POLL);
        }
        Ok(())
    }
}

fn is_wanted(image_variables: &Variables) -> Result<bool, OsError> {
    match image_variables.get(SWITCH).map(String::as_str) {
        None | Some("" | "1" | "true") => Ok(true),
        Some("0" | "false") => Ok(false),
        Some(_) => Err(io::Error::new(ErrorKind::InvalidData, "it must be 0, false, 1 or true"))
            .context(format_args!("follow the image's {SWITCH}")),
    }
}

/// Many packages install systemd as a dependency. Only an image that is meant to boot also links its init to systemd.
fn is_image_init() -> bool {
    fs::canonicalize(IMAGE_INIT).is_ok_and(|program| program.ends_with("systemd"))
}

/// Moves `/run` to a tmpfs, because on the disk one boot's sockets and pid files would mislead the next. The folders
/// are kept, since packages need them.
fn move_run_to_memory() -> Result<(), OsError> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    fs::create_dir(DRAFT)
        .and_then(|()| Ok(rustix::mount::mount("tmpfs", DRAFT, "tmpfs", flags, c"mode=755")?))
        .context("make a /run in memory")?;
    run_tool(BUSYBOX, &["cp", "-a", "/run/.", DRAFT])?;
    mount_move(DRAFT, "/run").context("mount /run")?;
    fs::remove_dir(DRAFT).context(format_args!("remove {DRAFT}"))
}

fn give_machine_id() -> io::Result<()> {
    // Without an id systemd sees a first boot, and enables every unit. It fills an empty file in.
    let id = Path::new("/etc/machine-id");
    if !id.is_symlink() && !fs::read(id).is_ok_and(|id| !id.starts_with(b"uninitialized")) {
        fs::write(id, "")?;
        fs::set_permissions(id, fs::Permissions::from_mode(0o444))?;
    }
    Ok(())
}

fn leave_root_group() -> io::Result<()> {
    fs::create_dir_all(AGENT_GROUP)?;
    fs::write(format!("{AGENT_GROUP}/cgroup.procs"), "0")
}
