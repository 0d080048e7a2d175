//! The reasons for which a test may skip itself. A skip for any other reason fails the run.

use crate::results::{Outcome, Record};

/// A program without which a run goes on, and says what it did not test.
#[derive(Clone, Copy)]
pub struct Tool {
    pub name: &'static str,
    pub remedy: &'static str,
}

pub const FIRECRACKER: Tool =
    Tool { name: "Firecracker", remedy: "the lab used QEMU; name a folder with Firecracker in AENV_FIRECRACKER_DIR" };
pub const S3: Tool = Tool { name: "S3", remedy: "put micromamba on PATH, or name SeaweedFS's weed in AENV_WEED" };
pub const GRPCURL: Tool =
    Tool { name: "gRPC", remedy: "put grpcurl or micromamba on PATH, or name grpcurl in AENV_GRPCURL" };
pub const KUBERNETES: Tool = Tool { name: "Kubernetes", remedy: "put micromamba on PATH, or set AENV_KUBERNETES" };
pub const FRAMEWORKS: Tool = Tool { name: "The acceptance scenarios", remedy: "put micromamba or python3.12 on PATH" };
pub const SHELLCHECK: Tool = Tool { name: "The shell scripts", remedy: "put shellcheck on PATH" };

enum When {
    Always,
    InLab,
    OutsideLab,
    /// The run has recorded that this tool is missing.
    Without(Tool),
}

/// Each row has a part of a reason, and the condition under which that reason is accepted.
const REASONS: &[(&str, When)] = &[
    // `cargo test` ignores these tests, and other groups run them.
    ("needs a node", When::Always),
    ("needs root", When::Always),
    ("needs SeaweedFS", When::Always),
    // These tests need a program or files that the machine may lack.
    ("there is no SeaweedFS", When::Without(S3)),
    ("no Kubernetes", When::Without(KUBERNETES)),
    ("there is no grpcurl", When::Without(GRPCURL)),
    ("put chromium on PATH", When::Always),
    ("set AENV_VECTORS_DIR", When::Always),
    // These tests depend on the node's kernel or VMM.
    ("only the lab's power can be cut", When::OutsideLab),
    ("needs Firecracker in the lab", When::OutsideLab),
    ("needs Firecracker in the lab", When::Without(FIRECRACKER)),
    ("no cgroup limits", When::OutsideLab),
    ("needs Linux 6.9", When::OutsideLab),
    ("has no cachestat", When::OutsideLab),
    ("partition scans and udev concern ublk", When::Always),
    ("this QEMU cannot free a guest's pages", When::Always),
    ("the same on every VMM", When::InLab),
];

/// Whether `skip` is expected in the run that has these `records`.
pub fn is_expected(skip: &Record, records: &[Record]) -> bool {
    REASONS.iter().filter(|(reason, _)| skip.detail.contains(reason)).any(|(_, when)| match when {
        When::Always => true,
        When::InLab => skip.is_within("lab"),
        When::OutsideLab => !skip.is_within("lab"),
        When::Without(tool) => records.iter().any(|one| one.outcome == Outcome::Missing && one.name == tool.name),
    })
}
