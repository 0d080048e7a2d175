//! Decides which of the tests that need a node run where. The machine runs all of them, and the slow lab fewer.

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// The Python SDKs and the CLI against one node.
    Python,
    Cluster,
    /// Several nodes on one S3 store.
    Store,
    TypeScript,
    /// The Rust tests that run as root on the node's host.
    Host,
    /// A sample of the Python tests, for a node that has a warm pool.
    Pool,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Part::Python => "python",
            Part::Cluster => "cluster",
            Part::Store => "store",
            Part::TypeScript => "typescript",
            Part::Host => "host",
            Part::Pool => "pool",
        }
    }
}

/// Reads the arguments of `suite.sh`.
pub fn parts(names: &[&str]) -> Result<Vec<Part>> {
    use Part::*;
    let mut parts = Vec::new();
    for &name in if names.is_empty() { &["python", "cluster", "rest"][..] } else { names } {
        match [Python, Cluster, Store, TypeScript, Host, Pool].into_iter().find(|part| part.name() == name) {
            Some(part) => parts.push(part),
            None if name == "rest" => parts.extend([Store, TypeScript, Host]),
            None => return Err("usage: suite.sh [python] [cluster] [rest | store typescript host] [pool]".into()),
        }
    }
    Ok(parts)
}

/// How much of the suite runs. In the lab, `AENV_LAB_TESTS` sets it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Level {
    Few,
    Some,
    Most,
    All,
}

/// The following lists hold parts of the names of host tests. These tests cover what the machine lacks.
const ALWAYS_IN_LAB: &[&str] = &[
    "each_vmm_has",
    "direct_io",
    "a_vmm_has_limits",
    "loses_no_write",
    "a_stop_leaves",
    "a_damaged_disk",
    "siblings_map",
    "reads_nothing",
    "forced_huge_pages",
];
/// The subject of these tests is the same on every VMM.
const MACHINE_ONLY: &[&str] = &[
    "a_damaged_snapshot",
    "a_damaged_chunk",
    "what_the_catalog_refuses",
    "a_full_node",
    "outlive_the_node",
    "any_step_of_any",
    "fsck_finds",
    "runs_wild",
    "a_drain_takes",
    "short_of_memory",
    "freed_memory",
    "a_failure_is_listed",
    "cancelled_calls",
];
const SLOW_IN_LAB: &[&str] = &[
    "dies_in_a_capture",
    "an_image_becomes",
    "keep_to_their_rates",
    "are_compacted",
    "pools_follow",
    "an_idle_sandbox",
    "large_guests::",
    "waits_for_a_store",
    "take_prepared_vms",
];
/// With QEMU, the lab would only repeat what the machine has tested.
const FIRECRACKER_ONLY: &[&str] = &["on_a_full_disk"];

impl Level {
    pub fn parse(text: &str) -> Result<Self> {
        match text {
            "" | "few" => Ok(Level::Few),
            "some" => Ok(Level::Some),
            "most" => Ok(Level::Most),
            "all" => Ok(Level::All),
            _ => Err("AENV_LAB_TESTS must be few, some, most or all".into()),
        }
    }

    pub fn runs(self, part: Part) -> bool {
        match part {
            Part::Python | Part::Host | Part::Pool => true,
            Part::TypeScript => self >= Level::Most,
            Part::Cluster | Part::Store => self == Level::All,
        }
    }

    /// The expression for pytest's `-m`, if it differs from the one in `pytest.ini`.
    pub fn pytest_markers(self) -> Option<&'static str> {
        match self {
            Level::Few => Some("always_in_lab"),
            Level::Some => Some("not full and not soak and not machine_only and not slow_in_lab"),
            Level::Most => Some("not full and not soak and not machine_only"),
            Level::All => None,
        }
    }

    pub fn runs_host_test(self, name: &str, has_firecracker: bool) -> bool {
        let is_in = |list: &[&str]| list.iter().any(|part| name.contains(part));
        match self {
            Level::Few => is_in(ALWAYS_IN_LAB),
            Level::Some => !is_in(MACHINE_ONLY) && !is_in(SLOW_IN_LAB) && !is_in(FIRECRACKER_ONLY),
            Level::Most => !is_in(MACHINE_ONLY) && (has_firecracker || !is_in(FIRECRACKER_ONLY)),
            Level::All => true,
        }
    }
}

/// The entries of the lists above that match none of `tests`, as happens when a test is renamed.
pub fn stale_entries(tests: &[&str]) -> Vec<&'static str> {
    let mut entries = [ALWAYS_IN_LAB, MACHINE_ONLY, SLOW_IN_LAB, FIRECRACKER_ONLY].concat();
    entries.retain(|entry| !tests.iter().any(|name| name.contains(entry)));
    entries
}

#[cfg(test)]
mod tests {
    use super::Part::*;
    use super::*;

    const LEVELS: [Level; 4] = [Level::Few, Level::Some, Level::Most, Level::All];

    #[test]
    fn the_arguments_name_parts() {
        assert_eq!(parts(&[]).unwrap(), [Python, Cluster, Store, TypeScript, Host]);
        assert_eq!(parts(&["pool", "rest"]).unwrap(), [Pool, Store, TypeScript, Host]);
        assert!(parts(&["python", "pyton"]).is_err());
    }

    #[test]
    fn the_lab_runs_few_tests_unless_it_is_asked_for_more() {
        assert_eq!(["", "some", "most", "all"].map(|text| Level::parse(text).unwrap()), LEVELS);
        assert!(Level::parse("many").is_err());
        assert_eq!(LEVELS.map(|level| level.runs(TypeScript)), [false, false, true, true]);
        assert_eq!(LEVELS.map(|level| level.runs(Cluster)), [false, false, false, true]);
    }

    #[test]
    fn each_level_adds_host_tests() {
        let runs = |name, has_firecracker| LEVELS.map(|level| level.runs_host_test(name, has_firecracker));
        assert_eq!(runs("disks::direct_io_gives", false), [true; 4]);
        assert_eq!(runs("a_new_test", false), [false, true, true, true]);
        assert_eq!(runs("pools::pools_follow_demand", false), [false, false, true, true]);
        assert_eq!(runs("storage::fsck_finds_damage", true), [false, false, false, true]);
        assert_eq!(runs("on_a_full_disk", true), [false, false, true, true]);
        assert_eq!(runs("on_a_full_disk", false), [false, false, false, true]);
    }

    #[test]
    fn a_renamed_host_test_is_noticed() {
        let mut tests = [ALWAYS_IN_LAB, MACHINE_ONLY, SLOW_IN_LAB, FIRECRACKER_ONLY].concat();
        assert_eq!(stale_entries(&tests), [""; 0]);
        tests.retain(|name| *name != "direct_io");
        assert_eq!(stale_entries(&tests), ["direct_io"]);
    }
}
