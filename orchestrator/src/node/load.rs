//! What running sandboxes take of the host. Measuring it wakes no guest.

use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon::Empty;

use super::Node;
use crate::capacity::host_memory;
use crate::model::{RecordedState, Result, SandboxInfo, Team};
use crate::sandbox::{Label, Sandbox};

pub struct SandboxLoad {
    pub info: Arc<SandboxInfo>,
    /// Of its present VMM, so it starts again after a resume, a rollback or a move.
    pub cpu_time: Duration,
    /// What it shares with no other.
    pub private_bytes: u64,
    pub is_held: bool,
}

pub struct NodeLoad {
    pub cpu_count: usize,
    pub memory_mib: u64,
    pub paused: usize,
    pub running: Vec<SandboxLoad>,
}

impl Node {
    /// With the sandboxes that the team may see.
    pub async fn load(&self, team: &Team) -> Result<NodeLoad> {
        let loads = self.context.daemon.rpc().measure_vms(Empty {}).await?.into_inner().machines;
        let of = |sandbox: &Arc<Sandbox>| {
            let info = Some(sandbox.info()).filter(|info| team.sees(&info.team))?;
            let RecordedState::Running { vm } = &info.state else { return None };
            let load = loads.get(vm).copied().unwrap_or_default();
            let (cpu_time, is_held) = (Duration::from_micros(load.cpu_micros), sandbox.is_held());
            Some(SandboxLoad { info, cpu_time, private_bytes: load.private_bytes, is_held })
        };
        let paused = if team.is_operator() { Label::Paused(true) } else { Label::PausedOf(team.clone()) };
        Ok(NodeLoad {
            cpu_count: std::thread::available_parallelism().map_or(1, usize::from),
            memory_mib: host_memory().0,
            paused: self.index.count(&paused),
            running: self.index.with(&Label::Paused(false)).iter().filter_map(of).collect(),
        })
    }
}
