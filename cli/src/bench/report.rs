//! Prints a run's results beside the targets and AgentENV's published claims.

use std::io::{self, Write};

use serde::Serialize;

use super::create::Creates;
use super::restore::Restore;
use super::stages::{Breakdown, Breakdowns};
use super::{Sizes, States, Summary};
use crate::table;

const START_CLAIM: Option<u32> = Some(50);
const CAPTURE_CLAIM: Option<u32> = Some(100);

/// A measure's name, its times, and the milliseconds that AgentENV claims to stay under.
pub type Row = (String, Summary, Option<u32>);

#[derive(Serialize)]
pub struct Report {
    pub node: aenv_api_types::Node,
    pub template: String,
    #[serde(flatten)]
    pub creates: Option<Creates>,
    pub sizes: Sizes,
    #[serde(flatten)]
    pub states: States,
    pub ratios: Vec<Ratio>,
}

#[derive(Serialize)]
pub struct Ratio {
    measure: String,
    value: f64,
    target: Option<String>,
    met: Option<bool>,
}

impl Ratio {
    pub fn new(measure: impl Into<String>, value: f64) -> Self {
        Self { measure: measure.into(), value, target: None, met: None }
    }

    pub fn of_medians(measure: impl Into<String>, above: Summary, below: Summary) -> Self {
        Self::new(measure, above.p50_ms / below.p50_ms)
    }

    pub fn at_most(self, limit: f64) -> Self {
        Self { target: Some(format!("at most {limit}")), met: Some(self.value <= limit), ..self }
    }

    pub(super) fn row(&self) -> [String; 3] {
        let target = self.target.as_ref().zip(self.met).map(|(target, met)| format!("{target}: {}", verdict(met)));
        [self.measure.clone(), format!("{:.2}", self.value), target.unwrap_or_default()]
    }

    pub fn at_least(self, limit: f64) -> Self {
        Self { target: Some(format!("at least {limit}")), met: Some(self.value >= limit), ..self }
    }
}

impl Restore {
    fn rows(&self, name: &str, claim: Option<u32>) -> [Row; 2] {
        [(name.to_owned(), self.answer, claim), (format!("{name} to first result"), self.first_result, None)]
    }
}

impl States {
    pub fn rows(&self, sizes: Sizes) -> Vec<Row> {
        let Sizes { children, chain: length, write_mib, .. } = sizes;
        let mut rows = Vec::new();
        if let Some(capture) = &self.capture {
            rows.push(("snapshot".to_owned(), capture.snapshot, CAPTURE_CLAIM));
            rows.push(("next snapshot".to_owned(), capture.next_snapshot, CAPTURE_CLAIM));
            rows.push(("snapshot, waiting for the disk".to_owned(), capture.durable_snapshot, None));
            rows.push(("pause".to_owned(), capture.pause, CAPTURE_CLAIM));
        }
        if let Some(restore) = &self.restore {
            rows.extend(restore.resume.rows("resume", START_CLAIM));
            rows.extend(restore.rollback.rows("rollback", None));
            rows.extend(restore.rollback_again.rows("repeated rollback", None));
        }
        if let Some(fork) = &self.fork {
            let name = format!("fork of {children}");
            rows.push((name.clone(), fork.answer, None));
            rows.push((format!("{name}, per child"), fork.answer_per_child, None));
            rows.push((format!("{name} to a child's first result"), fork.first_result, None));
            rows.push((format!("{name} to all first results, per child"), fork.first_result_per_child, None));
        }
        for (link, point) in self.chain.iter().flat_map(|chain| [(1, &chain.start), (length, &chain.end)]) {
            rows.push((format!("chain of {link}: snapshot"), point.snapshot, CAPTURE_CLAIM));
            rows.extend(point.resume.rows(&format!("chain of {link}: resume"), START_CLAIM));
            rows.extend(point.rollback.rows(&format!("chain of {link}: rollback"), None));
        }
        if let Some(writes) = &self.writes {
            rows.push(("snapshot with no writes".to_owned(), writes.idle, CAPTURE_CLAIM));
            rows.push((format!("snapshot after writing {write_mib} MiB"), writes.after, CAPTURE_CLAIM));
            rows.push(("snapshot during writes".to_owned(), writes.during, CAPTURE_CLAIM));
        }
        rows
    }

    /// Returns the ratios that need no baseline.
    pub fn ratios(&self) -> Vec<Ratio> {
        let mut ratios = Vec::new();
        if let Some(chain) = &self.chain {
            let (start, end) = (&chain.start, &chain.end);
            ratios.push(Ratio::of_medians("snapshot, chain's end / start", end.snapshot, start.snapshot).at_most(1.2));
            for (name, end, start) in
                [("resume", &end.resume, &start.resume), ("rollback", &end.rollback, &start.rollback)]
            {
                let name = format!("{name} to first result, chain's end / start");
                ratios.push(Ratio::of_medians(name, end.first_result, start.first_result).at_most(1.0));
            }
        }
        if let Some(steps) = &self.steps {
            let [last, second] = [steps.last_bytes, steps.second_bytes].map(table::bytes);
            let name = format!("stored for step {} ({last}) / step 2 ({second})", steps.added_bytes.len());
            ratios.push(Ratio::new(name, steps.last_bytes as f64 / steps.second_bytes as f64).at_most(1.2));
        }
        if let Some(writes) = &self.writes {
            for (when, times) in [("after", writes.after), ("during", writes.during)] {
                ratios
                    .push(Ratio::of_medians(format!("snapshot {when} writes / idle"), times, writes.idle).at_most(1.2));
            }
        }
        ratios
    }
}

impl Report {
    pub fn print(&self) -> io::Result<()> {
        let Self { node, template, .. } = self;
        let emulated = if node.emulated { " (EMULATED CPU)" } else { "" };
        writeln!(io::stdout(), "{template} on {} {}{emulated} with {} disks", node.vmm, node.vmm_version, node.disks)?;
        if let Some(creates) = &self.creates {
            writeln!(io::stdout(), "{} creates, {} at a time", creates.count, creates.concurrency)?;
        }
        print_times(self.rows())?;
        self.states.stages.print()?;
        print_ratios(&self.ratios)
    }

    pub(super) fn rows(&self) -> Vec<Row> {
        let mut rows = Vec::new();
        if let Some(creates) = &self.creates {
            rows.push(("create".to_owned(), creates.create, START_CLAIM));
            rows.push(("create to first result".to_owned(), creates.create_to_first_result, None));
            rows.push(("next command".to_owned(), creates.next_command, None));
            rows.push(("kill".to_owned(), creates.kill, None));
        }
        rows.extend(self.states.rows(self.sizes));
        rows
    }
}

impl Breakdowns {
    pub fn print(&self) -> io::Result<()> {
        section(["GROUP", "OPERATION", "MEAN MS", "STAGES"], self.rows())
    }

    pub(super) fn rows(&self) -> Vec<[String; 4]> {
        let row = |one: &Breakdown| {
            let stages = Vec::from_iter(one.stages.iter().map(|stage| format!("{} {:.1}", stage.name, stage.mean_ms)));
            [one.group.name(), one.operation.to_owned(), format!("{:.1}", one.mean_ms), stages.join(", ")]
        };
        self.0.iter().map(row).collect()
    }
}

pub fn print_times(rows: Vec<Row>) -> io::Result<()> {
    let row = |(name, times, claim): Row| {
        let [p50, p99, min, max] =
            [times.p50_ms, times.p99_ms, times.min_ms, times.max_ms].map(|ms| format!("{ms:.1}"));
        let verdict = |limit| format!("under {limit}: {}", verdict(times.p50_ms < f64::from(limit)));
        [name, p50, p99, min, max, claim.map(verdict).unwrap_or_default()]
    };
    section(["MILLISECONDS", "P50", "P99", "MIN", "MAX", "AGENTENV'S CLAIM"], rows.into_iter().map(row).collect())
}

pub fn print_ratios(ratios: &[Ratio]) -> io::Result<()> {
    section(["RATIO", "VALUE", "TARGET"], ratios.iter().map(Ratio::row).collect())
}

pub(super) fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "missed" }
}

fn section<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(io::stdout())?;
    table::print(header, rows)
}
