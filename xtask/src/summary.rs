//! The end of a run: how long each group took, what did not run, what failed, and the verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use crate::expected;
use crate::results::{Outcome, Record};

pub struct Summary<'a> {
    records: &'a [Record],
}

impl<'a> Summary<'a> {
    pub fn new(records: &'a [Record]) -> Self {
        Self { records }
    }

    pub fn is_success(&self) -> bool {
        self.failures().is_empty() && self.unexpected_skips().is_empty()
    }

    fn with(&self, outcomes: &[Outcome]) -> Vec<&'a Record> {
        self.records.iter().filter(|record| outcomes.contains(&record.outcome)).collect()
    }

    /// The tests that failed, and the groups whose failure nothing inside them explains.
    fn failures(&self) -> Vec<&'a Record> {
        let all = self.with(&[Outcome::Failed, Outcome::GroupFailed]);
        let explains = |inner: &Record, group: &Record| {
            inner.is_within(&group.group) && (inner.outcome == Outcome::Failed || inner.group != group.group)
        };
        let is_listed = |one: &&Record| one.outcome == Outcome::Failed || !all.iter().any(|inner| explains(inner, one));
        all.iter().copied().filter(is_listed).collect()
    }

    fn unexpected_skips(&self) -> Vec<&'a Record> {
        let mut skips = self.with(&[Outcome::Skipped]);
        skips.retain(|skip| !expected::is_expected(skip, self.records));
        skips
    }

    fn write_durations(&self, f: &mut Formatter) -> fmt::Result {
        let mut groups = self.with(&[Outcome::GroupPassed, Outcome::GroupFailed]);
        groups.sort_by_key(|record| record.group.split('/').collect::<Vec<_>>());
        let row = |record: &&Record| {
            let seconds: u64 = record.name.parse().unwrap_or_default();
            let note = if record.outcome == Outcome::GroupFailed { "  FAILED" } else { "" };
            format!("{:>3}:{:02}  {}{note}", seconds / 60, seconds % 60, record.group)
        };
        section(f, "Time of each group, in minutes and seconds", groups.iter().map(row))
    }

    /// Lists what did not run, and returns its count. Tests that ran in another group get one line for each reason.
    fn write_omissions(&self, f: &mut Formatter) -> Result<usize, fmt::Error> {
        let ran: BTreeSet<_> = self.with(&[Outcome::Passed, Outcome::Failed]).iter().map(|one| &one.name).collect();
        let mut elsewhere = BTreeMap::<_, usize>::new();
        let mut nowhere = BTreeMap::<_, BTreeSet<_>>::new();
        for one in self.with(&[Outcome::Skipped, Outcome::Deselected, Outcome::ExpectedFailure]) {
            let kind = match one.outcome {
                Outcome::Skipped => "Skipped",
                Outcome::Deselected => "Deselected",
                _ => "Failed as expected",
            };
            if ran.contains(&one.name) {
                *elsewhere.entry(format!("{kind} in {}: {}", one.group, one.detail)).or_default() += 1;
            } else {
                nowhere.entry(format!("{kind}: {}", one.detail)).or_default().insert(one.name.as_str());
            }
        }
        let missing: BTreeSet<_> =
            self.with(&[Outcome::Missing]).iter().map(|tool| format!("{}: {}", tool.name, tool.detail)).collect();
        let count = nowhere.values().flatten().collect::<BTreeSet<_>>().len() + missing.len();

        let counted = elsewhere.iter().map(|(reason, count)| format!("{count:>4}  {reason}"));
        section(f, "Left out of one group, but run in another", counted)?;
        let named = nowhere
            .iter()
            .map(|(reason, names)| names.iter().fold(reason.clone(), |text, name| text + "\n      " + name));
        section(f, "Not tested in this run", named)?;
        section(f, "NOT TESTED, because a program is missing", missing)?;
        Ok(count)
    }
}

impl Display for Summary<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.write_durations(f)?;
        let omitted = self.write_omissions(f)?;
        let (failures, unexpected) = (self.failures(), self.unexpected_skips());
        let title = "UNEXPECTED SKIPS (xtask/src/expected.rs lists the accepted reasons)";
        section(f, title, unexpected.iter().copied().map(describe))?;
        section(f, "FAILED", failures.iter().copied().map(describe))?;

        let passed = self.with(&[Outcome::Passed]).len();
        writeln!(f, "\n{passed} passed, {} failed, {omitted} skipped", failures.len())?;
        let left_out = [Outcome::Skipped, Outcome::Deselected, Outcome::ExpectedFailure, Outcome::Missing];
        let verdict = if !self.is_success() {
            "The run FAILED."
        } else if self.with(&left_out).is_empty() {
            "All passed."
        } else {
            "Nothing failed, but some tests did not run. They are listed above."
        };
        writeln!(f, "{verdict}")
    }
}

fn describe(record: &Record) -> String {
    let name = if record.outcome == Outcome::GroupFailed { "" } else { &record.name };
    [&record.group, name, &record.detail].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

/// Writes nothing if there are no rows.
fn section(f: &mut Formatter, title: &str, rows: impl IntoIterator<Item = String>) -> fmt::Result {
    for (index, row) in rows.into_iter().enumerate() {
        if index == 0 {
            writeln!(f, "\n{title}:")?;
        }
        writeln!(f, "  {row}")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Outcome::*;
    use super::*;

    fn summarize(rows: &[(Outcome, &str, &str, &str)]) -> (bool, String) {
        let records: Vec<_> = rows.iter().map(|row| Record::new(row.0, row.1, row.2, row.3)).collect();
        let summary = Summary::new(&records);
        (summary.is_success(), summary.to_string())
    }

    #[test]
    fn a_run_that_left_nothing_out_has_all_passed() {
        let (is_success, text) = summarize(&[(Passed, "unit", "a", ""), (GroupPassed, "unit", "65", "")]);
        assert!(is_success);
        assert!(text.ends_with("1:05  unit\n\n1 passed, 0 failed, 0 skipped\nAll passed.\n"), "{text}");
    }

    #[test]
    fn whatever_is_left_out_is_named_with_its_reason() {
        for outcome in [Skipped, Deselected, ExpectedFailure, Missing] {
            let (is_success, text) = summarize(&[(Passed, "unit", "a", ""), (outcome, "unit", "xfs", "needs root")]);
            assert!(is_success && !text.contains("All passed"), "{text}");
            assert!(text.contains("xfs") && text.contains("needs root") && text.contains("1 skipped"), "{text}");
        }
    }

    #[test]
    fn a_test_that_ran_in_another_group_is_only_counted() {
        let (_, text) = summarize(&[(Deselected, "lab", "xfs", "slow"), (Passed, "machine", "xfs", "")]);
        assert!(text.contains("1  Deselected in lab: slow") && !text.contains("xfs"), "{text}");
        assert!(!text.contains("All passed"), "{text}");
    }

    #[test]
    fn an_unexpected_skip_fails_the_run() {
        let (is_success, text) = summarize(&[(Skipped, "unit", "a", "flaky")]);
        assert!(!is_success && text.contains("UNEXPECTED SKIPS") && text.contains("unit: a: flaky"), "{text}");
    }

    #[test]
    fn a_reason_is_accepted_only_where_it_can_be_true() {
        let no_s3 = (Skipped, "machine/store", "a", "there is no SeaweedFS");
        assert!(!summarize(&[no_s3]).0);
        assert!(summarize(&[no_s3, (Missing, "machine/store", expected::S3.name, "")]).0);
        let no_power_cut = |group| summarize(&[(Skipped, group, "a", "only the lab's power can be cut")]).0;
        assert_eq!(["machine/python", "lab/python"].map(no_power_cut), [true, false]);
    }

    #[test]
    fn each_failure_is_listed_once_at_its_source() {
        let (is_success, text) = summarize(&[
            (Failed, "lab/python", "a", "assert 1 == 2"),
            (GroupFailed, "lab/python", "1", "status 1"),
            (GroupFailed, "lab/host", "1", "signal 9"),
            (GroupFailed, "lab", "2", "status 1"),
            (GroupFailed, "setup", "3", "status 2"),
        ]);
        let list = "FAILED:\n  lab/python: a: assert 1 == 2\n  lab/host: signal 9\n  setup: status 2\n";
        assert!(!is_success);
        assert!(text.ends_with(&format!("{list}\n0 passed, 3 failed, 0 skipped\nThe run FAILED.\n")), "{text}");
    }
}
