//! A control group that holds all of a step's processes, however they detach themselves.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crate::system::random_id;

const EXIT_POLL: Duration = Duration::from_millis(5);
/// A process stuck in the kernel outlives SIGKILL, and the step should still end.
const EXIT_WAIT: Duration = Duration::from_secs(30);

pub struct Cgroup(PathBuf);

impl Cgroup {
    /// Also returns the `cgroup.procs` file, through which a process joins the cgroup.
    pub fn create() -> io::Result<(Self, File)> {
        let group = Self(format!("/sys/fs/cgroup/step-{}", random_id().map_err(io::Error::other)?).into());
        fs::create_dir(&group.0)?;
        let members = File::options().write(true).open(group.0.join("cgroup.procs"))?;
        Ok((group, members))
    }

    /// Waits for the processes to be gone, so that none writes to the disk after its step.
    pub async fn kill(self) -> io::Result<()> {
        fs::write(self.0.join("cgroup.kill"), "1")?;
        let emptied = async {
            while fs::read_to_string(self.0.join("cgroup.events"))?.contains("populated 1") {
                tokio::time::sleep(EXIT_POLL).await;
            }
            Ok(())
        };
        tokio::time::timeout(EXIT_WAIT, emptied).await?
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
