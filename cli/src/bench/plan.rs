//! Which measures a run takes, and at what sizes.

use clap::{Args, ValueEnum, value_parser};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Group {
    /// Create, until the first command's result.
    Create,
    /// Snapshot and pause after a short command.
    Capture,
    /// Resume and rollback.
    Restore,
    /// Fork, for each child.
    Fork,
    /// Resume and rollback at the end of a chain of snapshots.
    Chain,
    /// The bytes stored for each of many steps.
    Steps,
    /// Snapshot after and during direct disk writes.
    Writes,
}

impl Group {
    pub fn name(self) -> String {
        self.to_possible_value().expect("no group is hidden").get_name().to_owned()
    }

    /// The operations that it times, as the node's metrics name them.
    pub(super) fn operations(self) -> &'static [&'static str] {
        match self {
            Self::Create => &["create", "kill"],
            Self::Capture => &["snapshot", "pause"],
            Self::Restore => &["resume", "rollback"],
            Self::Fork => &["fork"],
            Self::Chain => &["snapshot", "resume", "rollback"],
            Self::Steps | Self::Writes => &["snapshot"],
        }
    }
}

#[derive(Clone, Copy, Args, Serialize)]
pub struct Sizes {
    /// Samples of each measure in capture, restore and chain.
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// Samples of each measure in fork and writes.
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    pub heavy_rounds: u32,
    /// Children of each fork.
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=256))]
    pub children: u32,
    /// Snapshots in the chain.
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..))]
    pub chain: u32,
    /// Steps, each followed by a snapshot.
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(2..))]
    pub steps: u32,
    /// New memory that each step dirties. All steps together must fit in half of the guest's.
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(1..))]
    pub step_mib: u32,
    /// Direct disk writes before a snapshot.
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(2..=32_768))]
    pub write_mib: u32,
    /// Seconds before each sandbox starts or resumes, in all groups but create. A node with one or two CPUs needs
    /// several to refill its pool.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..=60))]
    pub rest: u64,
}

pub struct Plan<'a> {
    pub groups: &'a [Group],
    pub template: &'a str,
    pub fork_template: &'a str,
    pub sizes: Sizes,
}

impl Plan<'_> {
    /// Returns whether `group` is selected. If it is, this also prints its name, because measuring may take minutes.
    pub fn begin(&self, group: Group) -> bool {
        let wanted = self.groups.contains(&group);
        if wanted {
            eprintln!("Measuring: {}", group.name());
        }
        wanted
    }
}
